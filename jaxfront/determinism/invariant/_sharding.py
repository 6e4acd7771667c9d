"""The invariant ops on arrays whose types carry a sharding."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxfront._core._types import PyTree
from jaxfront.determinism._types import Function


def on_each_device(
    fn: Function, batch: Sequence[PyTree], shared: Sequence[PyTree] = (), *, split: bool = True
) -> PyTree:
    """Returns `fn(*batch, *shared)`. On a mesh with explicit axes, each device takes its part of the batch.

    If `split`, the leading axes of `batch`, unless they are 1, are split as its first array's is. All else is
    gathered, since a sum that is split between devices has other bits.
    """
    arguments = (*batch, *shared)
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(arguments)]
    mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return fn(*arguments)
    whole = PartitionSpec()
    part = PartitionSpec(*tuple(shardings[0].spec)[:1]) if split else whole
    specs = (
        *jax.tree.map(lambda x: part if split and len(x) != 1 else whole, batch),
        *jax.tree.map(lambda _: whole, shared),
    )
    arguments = jax.tree.map(lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec)), arguments, specs)
    axes = set(mesh.explicit_axes)
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=part, axis_names=axes))(*arguments)


def unsharded(x: jax.Array) -> jax.Array:
    """Keeps `x` whole on the automatic axes of its mesh, over which XLA would split a tile or a sum."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty:
        return _UNSHARDED.bind(x)
    if mesh.explicit_axes or all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
        return x
    return _replicated(x, mesh)


def _replicated(x: jax.Array, mesh: AbstractMesh) -> jax.Array:
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))


def _lower_unsharded(context: mlir.LoweringRuleContext, x: mlir.ir.Value) -> Sequence[mlir.ir.Value]:
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    if devices == 1:
        return [x]
    mesh = AbstractMesh((devices,), ("devices",))
    return mlir.lower_fun(lambda x: _replicated(x, mesh), multiple_results=False)(context, x)


# A mesh that only `jit`'s in_shardings or out_shardings name is in no type. Only lowering sees its devices.
_UNSHARDED = core.Primitive("jaxfront_unsharded")
_UNSHARDED.def_impl(lambda x: x)
_UNSHARDED.def_abstract_eval(lambda x: x)
mlir.register_lowering(_UNSHARDED, _lower_unsharded)
ad.deflinear2(_UNSHARDED, lambda cotangent, _: [cotangent])
batching.defvectorized(_UNSHARDED)


def varying_like(x: jax.Array, other: PyTree) -> jax.Array:
    """Types `x` as varying over the axes of a `shard_map` that `other` varies over, as loop carries need."""

    def axes(array: jax.Array | jax.ShapeDtypeStruct) -> frozenset[str]:
        kind = (array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)).manual_axis_type
        return kind.varying if kind else frozenset()

    missing = frozenset().union(*map(axes, jax.tree.leaves(other))) - axes(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x
