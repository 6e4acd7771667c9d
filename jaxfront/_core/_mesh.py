"""A user's mesh as a row of shards, and what the processes that hold them must tell each other."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json

_AXIS = "shards"
_FIRST_NBYTES = 1024  # A message that fits takes one collective, and a longer one two.
_ROUND_NBYTES = 1 << 26  # About the most that an all-to-all puts on a device at once
_SIZE_NBYTES = 8


@dataclasses.dataclass
class Barrier:
    """What a process brings to the end of `Processes.together`, and what it learns there.

    Attributes:
        purpose: The call that the process is in. All must be in the same.
        settings: What must have the same `repr` on all.
        note: JSON for the others.
        notes: Afterwards, each process's `note`.
    """

    purpose: str
    settings: dict[str, object] = dataclasses.field(default_factory=dict)
    note: dict[str, Json] = dataclasses.field(default_factory=dict)
    notes: list[dict[str, Json]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Processes:
    """Those that take part in a call. All must call these methods in the same order, from one thread."""

    index: int = 0
    count: int = 1

    def gather(self, *values: ArrayLike) -> list[tuple[np.ndarray, ...]]:
        """Each process's `values` as NumPy arrays, whose number, shapes and types may differ.

        They travel as bytes, so 64-bit types need no `jax_enable_x64`.
        """
        if self.count == 1:
            return [tuple(map(np.asarray, values))]
        return [tuple(unpacked(message)) for message in _all_gather(packed(*values))]

    def joined(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each of `arrays`, with every process's one after another along the first axis."""
        if self.count == 1:
            return arrays
        return tuple(map(np.concatenate, zip(*self.gather(*arrays), strict=True)))

    def total(self, *values: ArrayLike) -> tuple[np.ndarray, ...]:
        """Each of `values`, added up in the processes' order and in its own type. Booleans give "any"."""
        return tuple(functools.reduce(np.add, parts) for parts in zip(*self.gather(*values), strict=True))

    def first(self, *values: ArrayLike) -> tuple[np.ndarray, ...]:
        """Process 0's `values`."""
        return self.gather(*(() if self.index else values))[0]

    def agree(self, what: Mapping[str, object]) -> None:
        """Refuses settings whose `repr` differs between processes, which would then fall out of step."""
        if self.count == 1:
            return
        shown = _all_gather_json({name: repr(value) for name, value in what.items()})
        for process, texts in enumerate(shown):
            for name in shown[0] | texts:
                first, other = shown[0].get(name, "missing"), texts.get(name, "missing")
                if other != first:
                    raise InputError(
                        f"{name} is {first} on process 0 and {other} on process {process}; give all the same."
                    )

    @contextlib.contextmanager
    def together(self, purpose: str = "another call") -> Iterator[Barrier]:
        """Waits for all to end the block, and raises everywhere if it raised anywhere.

        So nobody is left waiting in the next collective. The block itself must hold none.
        """
        barrier = Barrier(purpose)
        try:
            yield barrier
        except Exception as error:
            self._wait(barrier, error)
            raise
        self._wait(barrier, None)

    def _wait(self, barrier: Barrier, error: Exception | None) -> None:
        """Raises the failure of the first process that failed, unless that is this one."""
        if self.count == 1:
            barrier.notes = [barrier.note]
            return
        report = None if error is None else (isinstance(error, ValueError), type(error).__name__, str(error))
        checksum = hashlib.sha256(repr(barrier.settings).encode()).hexdigest()[:16]
        reports, purposes, checksums, notes = zip(
            *_all_gather_json([report, barrier.purpose, checksum, barrier.note]), strict=True
        )
        barrier.notes = list(notes)
        for process, failure in enumerate(reports):
            if failure and process == self.index:
                return
            if failure:
                is_input, kind, message = failure
                if is_input:
                    raise InputError(f"On process {process}: {message}") from error
                raise RuntimeError(f"Process {process} failed with {kind}: {message}") from error
        for process, purpose in enumerate(purposes):
            if purpose != purposes[0]:
                raise InputError(
                    f"Process 0 is at {purposes[0]} and process {process} at {purpose}; have all make the "
                    "same calls in the same order."
                )
        if len(set(checksums)) > 1:
            self.agree(barrier.settings)

    def all_to_all(self, messages: Sequence[bytes], longest: int) -> list[bytes]:
        """Sends each process its message, and returns the message of each.

        `longest` is the same on all, and no message between two of them is longer.
        """
        framed = [_framed(b"" if to == self.index else message) for to, message in enumerate(messages)]
        total = max(longest + _SIZE_NBYTES, _FIRST_NBYTES)
        nbytes = 1 << (min(total, max(_ROUND_NBYTES // self.count, _FIRST_NBYTES)) - 1).bit_length()
        received = [bytearray() for _ in messages]
        for start in range(0, total, nbytes):
            sent = b"".join(message[start : start + nbytes].ljust(nbytes, b"\0") for message in framed)
            for message, piece in zip(received, _exchange(_swap, sent), strict=True):
                message += piece.data
        return [messages[to] if to == self.index else _unframed(each) for to, each in enumerate(received)]


@functools.cache
def _one_device_each() -> "Shards":
    return Shards(tuple(jax.local_devices(process)[0] for process in range(jax.process_count())))


def _swap(pieces: jax.Array) -> jax.Array:
    return jax.lax.all_to_all(pieces, _AXIS, 0, 0, tiled=True)


def _share(piece: jax.Array) -> jax.Array:
    return jax.lax.all_gather(piece, _AXIS, tiled=True)


def call_alike(jitted: Any, x: jax.Array) -> jax.Array:
    """`jitted(x)`, traced on a new thread, so that it records none of the caller's lines.

    Programs that differ even in those never meet under gloo, and a process that failed comes by other lines.
    """
    return _compiled(jitted, jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding))(x)


@functools.cache
def _compiled(jitted: Any, shape: jax.ShapeDtypeStruct) -> Callable[[jax.Array], jax.Array]:
    def compiled() -> Callable[[jax.Array], jax.Array]:
        with jax.enable_x64(shape.dtype.itemsize == 8):
            return jitted.lower(shape).compile()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compiled).result()


@functools.cache
def _between_processes(collective: Callable[[jax.Array], jax.Array]) -> jax.stages.Wrapped:
    mesh = _one_device_each().mesh
    spec = PartitionSpec(_AXIS)
    return jax.jit(jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec))


def _exchange(collective: Callable[[jax.Array], jax.Array], sent: bytes) -> np.ndarray:
    """A line of bytes from each process."""
    shards = _one_device_each()
    with jax.set_mesh(None):
        received = call_alike(_between_processes(collective), shards.joined([np.frombuffer(sent, np.uint8)]))
    return np.asarray(received.addressable_data(0)).reshape(len(shards), -1)


def _framed(message: bytes) -> bytes:
    return len(message).to_bytes(_SIZE_NBYTES, "little") + message


def _size(framed: bytes | bytearray) -> int:
    return _SIZE_NBYTES + int.from_bytes(framed[:_SIZE_NBYTES], "little")


def _unframed(framed: bytes | bytearray) -> bytes:
    return bytes(memoryview(framed)[_SIZE_NBYTES : _size(framed)])


def _all_gather(message: bytes) -> list[bytes]:
    def heads(nbytes: int) -> list[bytes]:
        return [line.tobytes() for line in _exchange(_share, _framed(message)[:nbytes].ljust(nbytes, b"\0"))]

    framed = heads(_FIRST_NBYTES)
    if (longest := max(map(_size, framed))) > _FIRST_NBYTES:  # Few sizes make few compilations.
        framed = heads(1 << (longest - 1).bit_length())
    return list(map(_unframed, framed))


def _all_gather_json(value: Json) -> list[Json]:
    return [json.loads(message) for message in _all_gather(json.dumps(value).encode())]


def is_spread(value: object) -> bool:
    """Whether it is a global array of which this process holds only a part."""
    return isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated)


def packed(*values: ArrayLike) -> bytes:
    """Arrays as one message."""
    file = io.BytesIO()
    for value in values:
        np.save(file, value, allow_pickle=False)
    return file.getvalue()


def unpacked(message: bytes) -> Iterator[np.ndarray]:
    file = io.BytesIO(message)
    while file.tell() < len(message):
        yield np.load(file, allow_pickle=False)


@dataclasses.dataclass(frozen=True)
class Shards:
    """One device for each shard, in the order of the user's mesh."""

    devices: tuple[jax.Device, ...]

    @classmethod
    def of(cls, mesh: object, axis_name: object = None) -> "Shards":
        """All of `mesh`'s devices, or those along `axis_name` at the start of its other axes."""
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise InputError(
                f"mesh is {mesh!r}; give a jax.sharding.Mesh of devices, such as "
                "jax.make_mesh((jax.device_count(),), ('data',))."
            )
        devices = mesh.devices
        if axis_name is not None:
            if axis_name not in mesh.axis_names:
                raise InputError(f"axis_name is {axis_name!r}; give one of {mesh.axis_names}, or None.")
            devices = devices[tuple(slice(None) if name == axis_name else 0 for name in mesh.axis_names)]
        shards = cls(tuple(devices.flat))
        holders = {device.process_index for device in shards.devices}
        if holders != {jax.process_index()} and len(holders) != jax.process_count():
            raise InputError(
                f"The mesh's devices{'' if axis_name is None else f' along {axis_name!r}'} belong to "
                f"processes {sorted(holders)} of {jax.process_count()}; give devices of every process, or of "
                "this one alone."
            )
        return shards

    def __len__(self) -> int:
        return len(self.devices)

    @functools.cached_property
    def local(self) -> tuple[int, ...]:
        """The numbers of this process's shards."""
        me = jax.process_index()
        return tuple(number for number, device in enumerate(self.devices) if device.process_index == me)

    @functools.cached_property
    def processes(self) -> Processes:
        alone = len(self.local) == len(self)
        return Processes() if alone else Processes(jax.process_index(), jax.process_count())

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The shards along one axis, `_AXIS`."""
        return Mesh(np.array(self.devices), (_AXIS,), axis_types=(AxisType.Auto,))

    def joined(self, parts: Sequence[np.ndarray | jax.Array]) -> jax.Array:
        """The global array whose leading axis holds each shard's part in turn, given the local shards'."""
        placed = [jax.device_put(p, self.devices[n]) for n, p in zip(self.local, parts, strict=True)]
        shape = (len(self) * placed[0].shape[0], *placed[0].shape[1:])
        sharding = NamedSharding(self.mesh, PartitionSpec(_AXIS))
        return jax.make_array_from_single_device_arrays(shape, sharding, placed)


def checked_shards(mesh: object, axis_name: object) -> Shards | None:
    """The shards of the options `mesh` and `axis_name`, or None without a mesh."""
    if mesh is None and axis_name is not None:
        raise InputError(f"axis_name is {axis_name!r}, but there is no mesh; give mesh= too.")
    return None if mesh is None else Shards.of(mesh, axis_name)
