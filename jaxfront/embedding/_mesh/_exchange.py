"""The part of a sharded lookup that runs in the user's step: rows go out by all-to-all, and gradients back.

Each shard has the same number of slots for each other shard. An owner fills them with the rows that the other
requests, each once. After the all-to-all, an id's position is the slot in which its row arrived.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxfront.embedding._batch._bags import add_by_bag
from jaxfront.embedding._batch._segments import spread_over
from jaxfront.embedding._mesh._placement import Placement


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """Its methods do on a mesh what the functions of their names do on one device.

    Attributes:
        requested: For each slot of each owner, the position of a row among its own, or one past the end.
    """

    requested: jax.Array
    placement: Placement = dataclasses.field(metadata={"static": True})

    @property
    def slots(self) -> int:
        """How many one shard has. It is the position of a masked id."""
        return self.requested.shape[0] // self.placement.count

    def spread_over(self, rows: jax.Array, parts: Sequence[jax.Array], sorts_to_add: bool) -> list[jax.Array]:
        return _spread_over(self, rows, parts, sorts_to_add)

    def add_by_bag(
        self, values: jax.Array, numbers: jax.Array, shape: tuple[int, ...], sorts_to_add: bool
    ) -> jax.Array:
        return _add_by_bag(self.placement, values, numbers, shape, sorts_to_add)


@functools.partial(jax.jit, static_argnames="sorts_to_add")
def _spread_over(
    exchange: Exchange, rows: jax.Array, parts: Sequence[jax.Array], sorts_to_add: bool
) -> list[jax.Array]:
    placement = exchange.placement
    axes = placement.axes
    is_split = [placement.divides(part.shape) for part in parts]

    def own_share(whole: jax.Array) -> jax.Array:
        """This shard's equal run of positions that all shards hold."""
        flat = jnp.pad(whole.ravel(), (0, -whole.size % placement.count), constant_values=exchange.slots)
        return flat.reshape(placement.count, -1)[lax.axis_index(axes)]

    def replicated(share: jax.Array, whole: jax.Array) -> jax.Array:
        """The vectors of all shards' runs, in the shape of `whole`."""
        shares = jnp.zeros((placement.count, *share.shape), share.dtype).at[lax.axis_index(axes)].set(share)
        vectors = lax.psum(shares, axes).reshape(placement.count * len(share), *share.shape[1:])
        return vectors[: whole.size].reshape(whole.shape + share.shape[1:])

    def on_each(rows: jax.Array, requested: jax.Array, parts: Sequence[jax.Array]) -> list[jax.Array]:
        (sent,) = spread_over(rows, [requested], sorts_to_add)
        received = lax.all_to_all(sent, axes, 0, 0, tiled=True)
        own = [part if split else own_share(part) for part, split in zip(parts, is_split, strict=True)]
        return [
            vectors if split else replicated(vectors, part)
            for vectors, part, split in zip(
                spread_over(received, own, sorts_to_add), parts, is_split, strict=True
            )
        ]

    if not any(part.size for part in parts):
        return [jnp.zeros(part.shape + rows.shape[1:], rows.dtype) for part in parts]
    if explicit := tuple(axis for axis in axes if axis in placement.mesh.explicit_axes):
        rows = jax.sharding.reshard(rows, NamedSharding(placement.mesh, PartitionSpec(explicit)))
    specs = [placement.spec(part.shape) for part in parts]
    in_specs = PartitionSpec(axes), PartitionSpec(axes), specs
    return jax.shard_map(on_each, mesh=placement.mesh, in_specs=in_specs, out_specs=specs)(
        rows, exchange.requested, list(parts)
    )


@functools.partial(jax.jit, static_argnames=("placement", "shape", "sorts_to_add"))
def _add_by_bag(
    placement: Placement, values: jax.Array, numbers: jax.Array, shape: tuple[int, ...], sorts_to_add: bool
) -> jax.Array:
    """A bag's ids may be on several shards, so each adds up its own, and then the sums are added."""
    if not placement.divides(numbers.shape):
        return add_by_bag(values, numbers, shape, sorts_to_add)

    def on_each(values: jax.Array, numbers: jax.Array) -> jax.Array:
        sums = add_by_bag(values, numbers, shape, sorts_to_add)
        if placement.divides(shape):
            return lax.psum_scatter(sums, placement.axes, tiled=True)
        return lax.psum(sums, placement.axes)

    by_shard = PartitionSpec(placement.axes)
    spec = placement.spec(shape)
    return jax.shard_map(on_each, mesh=placement.mesh, in_specs=by_shard, out_specs=spec)(values, numbers)
