"""Times JAX's collectives on the devices at hand."""

import collections
import platform
import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._memory import require_memory
from jaxfront.cost._collectives._group import OPS, op_name
from jaxfront.cost._collectives._measurement import Measurement

_AXIS = "devices"
_ITEM_NBYTES = 4
_SAMPLE_SECONDS = 0.005
_MOST_CALLS = 1000
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# How each operation is written. JAX has no reduce, and a broadcast only on GPUs.
_PRIMITIVES = {
    "all_reduce": "psum",
    "all_gather": "all_gather",
    "reduce_scatter": "psum_scatter",
    "all_to_all": "all_to_all",
    "pbroadcast": "pbroadcast",
    "broadcast": "psum of the root's buffer and zeros",
    "reduce": "psum that only the root keeps",
    "send_recv": "ppermute round a ring",
}


def _collective(op: str, x: jax.Array) -> jax.Array:
    """One device's part in `op`, inside a `shard_map`."""
    count = lax.axis_size(_AXIS)
    is_root = lax.axis_index(_AXIS) == 0
    ways: dict[str, Callable[[], jax.Array]] = {
        "all_reduce": lambda: lax.psum(x, _AXIS),
        "all_gather": lambda: lax.all_gather(x, _AXIS, tiled=True),
        "reduce_scatter": lambda: lax.psum_scatter(x, _AXIS, tiled=True),
        "all_to_all": lambda: lax.all_to_all(x, _AXIS, 0, 0, tiled=True),
        "pbroadcast": lambda: lax.pbroadcast(x, (_AXIS,), 0),
        "broadcast": lambda: lax.psum(jnp.where(is_root, x, 0), _AXIS),
        "reduce": lambda: jnp.where(is_root, lax.psum(x, _AXIS), x),
        "send_recv": lambda: lax.ppermute(x, _AXIS, [(i, (i + 1) % count) for i in range(count)]),
    }
    return ways[op]()


def _variant(op: str, mesh: Mesh) -> str:
    """The key of `_PRIMITIVES` by which these devices run `op`."""
    return "pbroadcast" if op == "broadcast" and mesh.devices.flat[0].platform == "gpu" else op


def repeated(op: str, mesh: Mesh) -> jax.stages.Wrapped:
    """A program of (x, calls) that runs `op` 1 + `calls` times. Each needs the last, so XLA can drop none."""
    op = _variant(op, mesh)

    def call(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, y = state
        x = lax.dynamic_update_slice(x, y[:1], (0,))
        return x, _collective(op, x)

    def program(x: jax.Array, calls: jax.Array) -> jax.Array:
        y = _collective(op, x)
        if y.shape == x.shape:
            return lax.fori_loop(0, calls, lambda _, y: _collective(op, y), y)
        return lax.fori_loop(0, calls, call, (x, y))[1]

    split = PartitionSpec(_AXIS)
    return jax.jit(
        jax.shard_map(program, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split, check_vma=False)
    )


def measure_collectives(
    nbytes: Iterable[int],
    *,
    ops: Iterable[str] = OPS,
    devices: Sequence[jax.Device] | None = None,
    repeats: int = 5,
) -> list[Measurement]:
    """Times float32 collectives on one group of devices, by default all of them.

    A sample is a compiled loop of about 5 ms, so it holds no compilation and little dispatch. Under
    `jax.distributed`, every process calls this alike with all devices, and gets the slowest one's times.

    Each operation is timed as a JAX program has to write it. `broadcast` is a `pbroadcast` on GPUs. Elsewhere
    it is a masked `psum`, as `reduce` is everywhere. `send_recv` is a `ppermute` in which every device sends
    to the next.

    Args:
        nbytes: The full buffers' sizes, which are rounded up to whole elements on each device.
        ops: The operations.
        devices: The group, of at least 2.
        repeats: The samples of each time, whose median is kept.
    """
    if not isinstance(nbytes, Iterable) or isinstance(nbytes, str):
        raise InputError(f"nbytes is {nbytes!r}; give a list of sizes, such as [1024, 2048].")
    group = _checked_group(jax.devices() if devices is None else devices)
    unit = _ITEM_NBYTES * len(group)
    sizes = sorted({-(-whole_number("nbytes", size, minimum=1) // unit) * unit for size in nbytes})
    names = list(dict.fromkeys(map(op_name, [ops] if isinstance(ops, str) else ops)))
    repeats = whole_number("repeats", repeats, minimum=1)
    mesh = Mesh(np.array(group), (_AXIS,))
    machines = _machines()
    per_node = max(collections.Counter(machines[device.process_index] for device in group).values())
    kind = "simulated CPU devices" if group[0].platform == "cpu" else group[0].device_kind
    # The host makes one device's buffer. Simulated devices all keep their results there too.
    buffers = per_node if group[0].platform == "cpu" else 1
    require_memory(buffers * max(sizes, default=0), "The largest payload", "give a smaller nbytes")
    measurements = []
    for op in names:
        program = repeated(op, mesh)
        origin = f"{_PRIMITIVES[_variant(op, mesh)]}, JAX {jax.__version__}, {kind}"
        for size in sizes:
            elements = size // _ITEM_NBYTES * (1 if op == "all_gather" else len(group))
            seconds = _seconds(program, _zeros(elements, mesh), repeats)
            measurements.append(Measurement(op, size, len(group), per_node, seconds, "float32", origin))
    return measurements


def _checked_group(devices: object) -> list[jax.Device]:
    group: list[jax.Device] = list(devices) if isinstance(devices, Iterable) else [devices]
    if not all(isinstance(device, jax.Device) for device in group) or len(set(group)) < len(group):
        raise InputError(
            f"devices is {devices!r:.60}; give a list of distinct ones, as in jax.devices()[:4]."
        )
    if len(group) < 2:
        raise InputError(
            f"A collective needs 2 devices or more, and there is {len(group)}. To try it on a CPU, simulate "
            "some with --simulated_devices=4 or JAX_NUM_CPU_DEVICES=4."
        )
    if len({device.process_index for device in group}) < jax.process_count():
        raise InputError("devices leaves out a process. Give a group with devices of every process.")
    return group


def _machines() -> list[int]:
    """A number for each process's machine. Its kernel's boot tells it, as containers' host names do not."""
    if jax.process_count() == 1:
        return [0]
    from jax.experimental import multihost_utils

    name = _BOOT_ID.read_bytes() if _BOOT_ID.exists() else platform.node().encode()
    return list(multihost_utils.process_allgather(np.uint32(zlib.crc32(name))).tolist())


def _zeros(elements: int, mesh: Mesh) -> jax.Array:
    shard = np.zeros(elements // mesh.size, np.float32)
    return jax.make_array_from_callback(
        (elements,), NamedSharding(mesh, PartitionSpec(_AXIS)), lambda _: shard
    )


def _seconds(program: Callable[..., jax.Array], x: jax.Array, repeats: int) -> float:
    def sample(calls: int) -> float:
        start = time.perf_counter()
        program(x, np.int32(calls - 1)).block_until_ready()
        return (time.perf_counter() - start) / calls

    sample(1)  # Compiles, and connects the devices.
    calls = 2
    for _ in range(2):  # The first estimate is mostly dispatch.
        calls = int(np.clip(_SAMPLE_SECONDS / _slowest(sample(calls)), 2, _MOST_CALLS))
    return _slowest(statistics.median(sample(calls) for _ in range(repeats)))


def _slowest(seconds: float) -> float:
    """One time for all processes, since loops of different lengths would wait for ever."""
    if jax.process_count() == 1:
        return seconds
    from jax.experimental import multihost_utils

    return float(multihost_utils.process_allgather(np.float32(seconds)).max())
