"""The public function: checks its options, and runs the stages."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxfront._core._errors import InputError, positive_number, require_function, whole_number
from jaxfront.cost._collectives._network import Network, check_analytical
from jaxfront.cost._collectives._profile import Profile
from jaxfront.cost._mfu.peaks._lookup import DeviceSpec, device_spec
from jaxfront.cost._mfu.peaks._types import short_name
from jaxfront.cost._plan._cluster import Cluster
from jaxfront.cost._plan._estimate import estimate
from jaxfront.cost._plan._lower import as_mesh, lower
from jaxfront.cost._plan._partition import partition
from jaxfront.cost._plan._result import Plan
from jaxfront.cost._plan.hlo._collectives import Layout
from jaxfront.cost._plan.hlo._parse import read_module


def plan(
    fn: Callable[..., object],
    /,
    *args: object,
    mesh: Mapping[str, int] | AbstractMesh | Mesh,
    device: str | DeviceSpec,
    profile: Profile | None = None,
    analytical: Network | None = None,
    devices_per_node: int | None = None,
    efficiency: float = 1.0,
    model_flops: float | None = None,
) -> Plan:
    """Gives the collectives, memory, step time and MFU of `fn(*args)` on a cluster, without running it.

    With R the roofline time of one device's kernels and C the time of its collectives, the bounds are
    max(R, C) and R + C. They span only the overlap. Launches, stragglers and the input pipeline are left out,
    so at `efficiency=1` a real step is usually slower than both.

    A kernel takes the longer of its compute time and its memory time. Elementwise operations, slices and
    gathers are taken to fuse into their consumers. A loop counts times its trips if a counter goes in fixed
    steps between fixed ends, and otherwise once. A callback with no result, such as `jax.debug.print`, is
    left out, and so is a product whose result is unused.

    The collectives are those of XLA's partitioner. An accelerator's compiler may go on to merge small ones,
    add sums before reducing them, or move an all-reduce out of a loop.

    `mesh` is the current mesh while `fn` is traced. What else is needed depends on what `fn` uses:

    - Bare `PartitionSpec` objects, or arguments with a `NamedSharding`: nothing. Arguments keep their specs
      and move to the plan's mesh, so arrays from a small run can stand in a large plan.
    - Explicit axes: give an `AbstractMesh`, or arguments on such a mesh. A dictionary has automatic axes.
    - A mesh that it holds: build it with an `AbstractMesh` of the planned shape, and give that as `mesh`.
    - Flax NNX modules with sharding annotations: make them with `nnx.eval_shape` inside
      `jax.sharding.use_abstract_mesh(mesh)`, and give the `nnx.jit` step.
    - Pallas kernels, FFI calls and callbacks: nothing. Outside `shard_map`, every device runs the whole call.
    - `custom_partitioning`, as cuDNN attention does: call it inside `shard_map`. Outside, it is refused.

    Args:
        fn: The step. If it is jitted, give that function itself, since a wrapper would lose its donation.
        *args: As `fn` takes them. Arrays may be `jax.ShapeDtypeStruct` objects.
        mesh: Each axis's size, such as `{"data": 64, "model": 8}`, or a mesh. The last axis varies fastest,
            so it is the one that lies within a node.
        device: One of `DEVICE_KINDS`, or a device's figures.
        profile: The measured collectives.
        analytical: The links for groups that `profile` lacks. Without it, such a group is an error.
        devices_per_node: By default, the most that `profile` measured on one node.
        efficiency: The share of the peak that products reach. MFU stays a share of the whole peak.
        model_flops: The numerator of MFU over all devices, in place of `count_flops(...).matmul`.

    Raises:
        InputError: If `fn` cannot be lowered or partitioned, or a figure that it needs is missing.
        ChildProcessError: If the compiler's process crashes.
    """
    require_function("fn", fn)
    if not isinstance(profile, Profile | None):
        raise InputError(f"profile is {profile!r}; give the result of fit_profile or Profile.load.")
    check_analytical(analytical)
    if positive_number("efficiency", efficiency) > 1:
        raise InputError(f"efficiency is {efficiency!r}; give a share of the peak, above 0 and at most 1.")
    if model_flops is not None:
        model_flops = positive_number("model_flops", model_flops)
    mesh = as_mesh(mesh, args)
    cluster = Cluster(
        layout=Layout(dict(mesh.shape), _node_size(devices_per_node, profile, mesh.size)),
        device=_checked(device) if isinstance(device, DeviceSpec) else _published(device),
        device_source="given" if isinstance(device, DeviceSpec) else "published",
        efficiency=float(efficiency),
        profile=profile,
        analytical=analytical,
    )
    lowered = lower(fn, args, mesh, cluster.device.kind)
    module = read_module(partition(lowered.stablehlo, mesh.size))
    return estimate(lowered, module, cluster, model_flops)


def _node_size(given: int | None, profile: Profile | None, devices: int) -> int:
    if given is not None:
        return whole_number("devices_per_node", given, minimum=1)
    if profile is not None:
        return max(curve.devices_per_node for curve in profile.curves)
    if devices > 1:
        raise InputError("devices_per_node is missing, and there is no profile to take it from; give it.")
    return 1


def _published(kind: str) -> DeviceSpec:
    try:
        return device_spec(kind)
    except InputError as error:
        if not isinstance(kind, str):
            raise InputError(f"device is {kind!r}; give a device's name or a DeviceSpec.") from error
        raise InputError(
            f"{str(error).partition('; give')[0]}; give its figures as a DeviceSpec (--peak_flops, "
            "--memory_bandwidth and --memory_size to the command)."
        ) from error


def _checked(device: DeviceSpec) -> DeviceSpec:
    """With Python's own numbers, and with the types named as a `FlopCount` names them."""
    if not isinstance(device.flops, Mapping):
        raise InputError(f"flops is {device.flops!r}; give FLOP/s by type, such as {{'bfloat16': 1e15}}.")
    return DeviceSpec(
        kind=str(device.kind),
        flops={
            _type_name(dtype): positive_number(f"The {dtype} peak", peak)
            for dtype, peak in device.flops.items()
        },
        memory_bytes_per_second=positive_number("memory_bytes_per_second", device.memory_bytes_per_second),
        memory_nbytes=int(positive_number("memory_nbytes", device.memory_nbytes)),
    )


def _type_name(dtype: jax.typing.DTypeLike) -> str:
    """Also of types that no published table has, such as int32."""
    return short_name(dtype if isinstance(dtype, str) else np.dtype(dtype).name)
