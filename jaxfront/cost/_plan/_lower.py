"""Traces a function for a mesh that is not there, and lowers it for the planned device's platform."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding

from jaxfront._core._errors import InputError, whole_number
from jaxfront.cost._mfu.flops._arrays import is_array
from jaxfront.cost._mfu.flops._count import FlopCount
from jaxfront.cost._mfu.flops._jaxpr import count_device_kernels, count_jaxpr
from jaxfront.cost._plan._partition import one_line

_CALLBACKS = ("debug_print", "debug_callback", "pure_callback", "io_callback", "buffer_callback")
_PLATFORMS = {"TPU": "tpu", "AMD": "rocm", "NVIDIA": "cuda", "Tesla": "cuda", "A100": "cuda"}


class Lowered(NamedTuple):
    """A whole program, with what only its jaxpr shows."""

    stablehlo: str
    flops: FlopCount  # Over all devices.
    pallas_flops: FlopCount  # One device's, in Pallas kernels.
    uses_host: bool  # Whether some arrays lie in host memory.


def as_mesh(
    mesh: Mapping[str, int] | AbstractMesh | Mesh, args: Sequence[object] = ()
) -> AbstractMesh | Mesh:
    """Returns the mesh that `plan` takes `mesh` for, which needs no devices.

    Args:
        mesh: Each axis's size, or a mesh, which is returned as it is.
        args: The planned function's arguments. If they lie on a mesh of these sizes, that is returned.
            Otherwise each axis has the type that it has in their meshes, and by default is automatic.

    Example:
        >>> from jaxfront import cost
        >>> cost.as_mesh({"data": 64, "model": 8}).size
        512
    """
    if isinstance(mesh, AbstractMesh | Mesh) and not mesh.empty:
        return mesh
    if not isinstance(mesh, Mapping) or not mesh or not all(isinstance(axis, str) for axis in mesh):
        raise InputError(
            f"mesh is {mesh!r}; give each axis's size, such as {{'data': 64, 'model': 8}}, or a mesh."
        )
    sizes = tuple(whole_number(f"The size of axis {axis!r}", mesh[axis], minimum=1) for axis in mesh)
    types = dict.fromkeys(mesh, AxisType.Auto)
    for leaf in jax.tree.leaves(args):
        if isinstance(sharding := getattr(leaf, "sharding", None), NamedSharding):
            theirs = sharding.mesh
            if (tuple(theirs.axis_names), tuple(theirs.axis_sizes)) == (tuple(mesh), sizes):
                return theirs
            types.update(zip(theirs.axis_names, theirs.axis_types, strict=True))
    return AbstractMesh(sizes, tuple(mesh), axis_types=tuple(types[axis] for axis in mesh))


def lower(
    fn: Callable[..., object], args: Sequence[object], mesh: AbstractMesh | Mesh, device_kind: str
) -> Lowered:
    platform = next((name for maker, name in _PLATFORMS.items() if device_kind.startswith(maker)), "cpu")
    meshes = [mesh]
    if isinstance(mesh, AbstractMesh) and mesh.abstract_device is None and platform != "cpu":
        # Pallas asks the mesh for its device. A function that holds the mesh itself refuses this copy.
        device = AbstractDevice(device_kind, None, "tpu" if platform == "tpu" else "gpu")
        meshes.insert(
            0, AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
        )
    for attempt in meshes:
        try:
            lowered = _lower_on(attempt, platform, fn, args)
            break
        except Exception as error:
            if attempt is mesh or "mesh" not in str(error).lower():
                raise InputError(_refusal(fn, mesh, error)) from error
    if "@CustomSPMDPartitioning" in lowered.stablehlo:
        raise InputError(
            "The function uses custom_partitioning, as cuDNN attention does, whose Python rules cannot "
            "follow it to the compiler's process; call that operation inside jax.shard_map."
        )
    return lowered


def _lower_on(
    mesh: AbstractMesh | Mesh, platform: str, fn: Callable[..., object], args: Sequence[object]
) -> Lowered:
    with _current(mesh):
        jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
        traced = jitted.trace(*jax.tree.map(lambda leaf: _abstract(leaf, mesh), tuple(args)))
        traced = getattr(traced, "traced", traced)  # Flax's nnx.jit wraps it.
        jaxpr = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
        rules: Any = tuple((primitive, _as_custom_call) for primitive in set(_callbacks(jaxpr)))
        options = (
            {"_private_parameters": mlir.LoweringParameters(override_lowering_rules=rules)} if rules else {}
        )
        text = traced.lower(lowering_platforms=(platform,), **options).as_text(debug_info=True)
        # A product whose result nothing uses would count as the model's work and take no time.
        used, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return Lowered(text, count_jaxpr(used), count_device_kernels(used), uses_host="pinned_host" in text)


def _callbacks(jaxpr: core.Jaxpr) -> Iterator[core.Primitive]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in _CALLBACKS:
            yield equation.primitive
        for inner in core.jaxprs_in_params(equation.params):
            yield from _callbacks(inner)


def _as_custom_call(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **_: object
) -> Sequence[object]:
    """JAX lowers a callback only for a backend that is here. One with no result costs the device nothing."""
    context.set_tokens_out(context.tokens_in)
    return jax.ffi.ffi_lowering("callback")(context, *operands) if context.avals_out else []


@contextlib.contextmanager
def _current(mesh: AbstractMesh | Mesh) -> Iterator[None]:
    """Makes `mesh` the one that a bare `PartitionSpec` refers to.

    `jit` resolves its own specs only against a mesh of devices. Tracing and lowering merely count those, so
    where there are too few, one stands for all.
    """
    concrete = mesh
    if isinstance(mesh, AbstractMesh):
        present = jax.devices()
        devices = present[: mesh.size] if len(present) >= mesh.size else present[:1] * mesh.size
        concrete = Mesh(np.reshape(np.array(devices), mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
    assert isinstance(concrete, Mesh)
    with jax.set_mesh(concrete), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield


def _abstract(leaf: object, mesh: AbstractMesh | Mesh) -> object:
    """Keeps an array's shape, type, `PartitionSpec` and place in host memory, and moves it to `mesh`."""
    if not is_array(leaf) or isinstance(leaf, np.generic):  # A NumPy scalar may be a static argument.
        return leaf
    old = getattr(leaf, "sharding", None)
    sharding = None
    if isinstance(old, NamedSharding):
        memory_kind = old.memory_kind if old.memory_kind == "pinned_host" else None
        sharding = NamedSharding(mesh, old.spec, memory_kind=memory_kind)
    weak_type = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak_type)


def _refusal(fn: Callable[..., object], mesh: AbstractMesh | Mesh, error: Exception) -> str:
    cause = f"{type(error).__name__}: {one_line(str(error))}"
    message = f"{getattr(fn, '__name__', 'fn')} cannot be lowered for the mesh {dict(mesh.shape)}. {cause}"
    if any(sign in cause for sign in ("incompatible devices", "context mesh", "device_assignment")):
        message += (
            " If the function holds a mesh of its own, give that as mesh=, or write its shardings as bare "
            "PartitionSpecs, which follow the plan's mesh."
        )
    return message
