"""Rows on the device, and the loop over their tiles."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._scatter import set_distinct

_Arrays = TypeVar("_Arrays")

TILE_ROWS = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceChunk:
    """The rows `array[start : start + count]`, of any real type. Results have `capacity` rows."""

    array: jax.Array
    start: int
    count: int
    capacity: int = dataclasses.field(metadata={"static": True})

    def rows(self, entries: jax.Array) -> jax.Array:
        """The chunk's rows `entries`. Those beyond it repeat its last."""
        return take(self.array, self.start + jnp.minimum(entries.astype(jnp.int64), self.count - 1))


fetch = jax.jit(DeviceChunk.rows)


def take(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[rows]`. Without the barrier, a CPU works each row's number out again for every column."""
    return table[lax.optimization_barrier(rows)]


def capacity_for(rows: int) -> int:
    """Whole tiles. XLA would inline a loop over one, and might then round differently, so at least two."""
    return max(2, -(-rows // TILE_ROWS)) * TILE_ROWS


def by_tile(chunk: DeviceChunk, tile_rows: int, work: Callable[[jax.Array], _Arrays]) -> _Arrays:
    """Joins the arrays `work(entries)` of the tiles that hold rows, leaving zeros for the other tiles."""
    tiles = -(-chunk.capacity // tile_rows)
    entries = jnp.arange(tile_rows)
    shapes = jax.eval_shape(work, entries)
    # Like the rows, since under `shard_map` a loop's state must vary between devices from the start.
    blanks = jax.tree.map(lambda a: lax.full_like(chunk.array, 0, a.dtype, (tiles, *a.shape)), shapes)

    def step(tile: jax.Array, results: _Arrays) -> _Arrays:
        found = work(tile * tile_rows + entries)
        return jax.tree.map(lambda whole, part: whole.at[tile].set(part), results, found)

    results = lax.fori_loop(0, (chunk.count + tile_rows - 1) // tile_rows, step, blanks)
    return jax.tree.map(lambda a: a.reshape(-1)[: chunk.capacity], results)


def entries_where(chosen: jax.Array, tile_rows: int) -> jax.Array:
    """Where `chosen` is true, in tiles of `tile_rows` entries, filled up with one that is out of range."""
    # Not jnp.nonzero, whose types are decided at lowering, when 64 bits may be off again.
    size = len(chosen) + -len(chosen) % tile_rows
    ranks = jnp.where(chosen, lax.cumsum(chosen.astype(jnp.int32)) - 1, size)
    entries = jnp.arange(len(chosen), dtype=jnp.int32)
    return set_distinct(jnp.full(size, size, jnp.int32), (ranks,), entries).reshape(-1, tile_rows)
