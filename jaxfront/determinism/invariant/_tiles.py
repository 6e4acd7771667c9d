"""The loop that shows XLA one fixed shape, however many rows there are.

XLA picks kernels, orders sums, contracts products into FMAs and drops roundings by looking at shapes and at
neighbouring operations. Here the arithmetic is the body of a while loop, which is compiled by itself. Each
thing that could still vary has its guard:

- A short loop is inlined and fused with its caller, or constant weights are folded in. So the trip count and
  the shared arrays come through a barrier.
- Arithmetic is fused with a slice of the whole batch. So one iteration fetches a tile, the next computes, and
  the one after stores. Barriers would not do: the CPU backend of jax 0.10 drops them before it fuses.
- bfloat16 stays in float32 across the op's edge. So tiles are carried as flat arrays of bits, which have one
  layout and no excess precision.
- The CPU backend gives a loop over few bytes to another code generator: see `fori_loop`.
- `vmap` adds an axis to every tile: see `vmap_as_rows`.
- The partitioner deals a tile's rows out over a mesh's automatic axes. So tiles are constrained to stay
  whole.
- A row falls in a vector loop's scalar tail. So default tiles are a whole number of vectors.

`make test FLAGS="-m large tests/determinism/invariant"` tries many more shapes than the default tests do.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._types import PyTree
from jaxfront.determinism.invariant._dtypes import canonical_nan, from_bits, to_bits
from jaxfront.determinism.invariant._sharding import unsharded, varying_like

Arrays: TypeAlias = Sequence[jax.Array]
# Takes a tile of each array of rows, and the arrays that all rows share. Treats each row by itself.
TileFunction: TypeAlias = Callable[[Arrays, PyTree], Arrays]

_State = TypeVar("_State")


class _Pipeline(NamedTuple, Generic[_State]):
    """What iteration `i` is handed. All but `carry` hold flat bits."""

    carry: _State
    fetched: Arrays  # The inputs of tile i.
    computed: Arrays  # The results of tile i - 1.
    stored: Arrays  # A row for each tile, filled up to tile i - 2.


def map_tiles(fn: TileFunction, tile: int, rows: Arrays, shared: PyTree) -> Arrays:
    """Returns the rows of `fn(a tile of each of rows, shared)`."""
    _, results = scan_tiles(lambda _, tiles, shared: (None, fn(tiles, shared)), None, tile, rows, shared)
    return results


def scan_tiles(
    fn: Callable[[_State, Arrays, PyTree], tuple[_State, Arrays]],
    carry: _State,
    tile: int,
    rows: Arrays,
    shared: PyTree,
) -> tuple[_State, Arrays]:
    """`map_tiles` with a carry, which `fn` takes first and returns first."""
    length = rows[0].shape[0]
    inputs = [example_tile(x, tile) for x in rows]
    _, outputs = jax.eval_shape(fn, carry, inputs, shared)
    if length == 0:
        return carry, [jnp.zeros((0, *y.shape[1:]), y.dtype) for y in outputs]
    count = -(-length // tile)
    sources = [split(to_bits(x), tile).reshape(count, a.size) for x, a in zip(rows, inputs, strict=True)]
    sources, shared = jax.tree.map(unsharded, (sources, shared))
    trips, shared = jax.tree.map(lax.optimization_barrier, (jnp.int32(count), shared))

    def step(i: jax.Array, state: _Pipeline[_State]) -> _Pipeline[_State]:
        tiles = [from_bits(x, a.dtype).reshape(a.shape) for x, a in zip(state.fetched, inputs, strict=True)]
        carry, results = fn(state.carry, [unsharded(x) for x in tiles], shared)
        # Indices are clamped: the second store overwrites the first, and the last fetch goes unused.
        return _Pipeline(
            carry=jax.tree.map(unsharded, carry),
            fetched=_fetch(sources, i + 1),
            computed=[to_bits(canonical_nan(unsharded(y))).ravel() for y in results],
            stored=_store(state.stored, state.computed, i - 1),
        )

    zeros = [varying_like(to_bits(jnp.zeros(y.size, y.dtype)), y) for y in outputs]
    empty = [jnp.broadcast_to(y, (count, y.size)) for y in zeros]
    final = fori_loop(jnp.int32(0), trips, step, _Pipeline(carry, _fetch(sources, 0), zeros, empty))
    stored = _store(final.stored, final.computed, count - 1)
    return final.carry, [
        from_bits(x, y.dtype).reshape(count * tile, *y.shape[1:])[:length]
        for x, y in zip(stored, outputs, strict=True)
    ]


def _fetch(tables: Arrays, index: jax.Array | int) -> Arrays:
    return [lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False) for x in tables]


def _store(tables: Arrays, results: Arrays, index: jax.Array | int) -> Arrays:
    return [
        lax.dynamic_update_index_in_dim(table, y, index, 0, allow_negative_indices=False)
        for table, y in zip(tables, results, strict=True)
    ]


def fori_loop(
    begin: jax.Array, end: jax.Array, step: Callable[[jax.Array, _State], _State], state: _State
) -> _State:
    """`lax.fori_loop`, whose body goes through the same code generator whatever the sizes of its arrays.

    The CPU backend gives a loop that touches few bytes to another generator, unless it holds an operation
    that this one lacks. So the counter is kept twice, and sorted.
    """

    def body(carried: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
        counter, state = carried
        following = lax.platform_dependent(
            counter + 1, cpu=lambda x: lax.sort(x, is_stable=False), default=lambda x: x
        )
        return following, step(counter[0], state)

    _, state = lax.while_loop(lambda carried: carried[0][0] < end, body, (jnp.stack([begin, begin]), state))
    return state


def example_tile(x: jax.Array, tile: int) -> jax.Array:
    """Zeros of the type that a tile of `x` has."""
    return varying_like(jnp.zeros((tile, *x.shape[1:]), x.dtype), x)


def split(x: jax.Array, tile: int, mode: str = "constant") -> jax.Array:
    """Pads `(rows, ...)` and reshapes it to `(tiles, tile, ...)`."""
    count = -(-x.shape[0] // tile)
    padding = [(0, count * tile - x.shape[0])] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, mode).reshape(count, tile, *x.shape[1:])


def vmap_as_rows(fn: TileFunction) -> TileFunction:
    """Makes `vmap` hand `fn(rows, shared)` more rows. By default it would add an axis to every tile."""
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def _(size: int, is_mapped: list[PyTree], rows: Arrays, shared: PyTree) -> tuple[Arrays, list[bool]]:
        rows_are_mapped, shared_are_mapped = is_mapped

        def one_index(i: jax.Array) -> Arrays:
            return wrapped(*jax.tree.map(lambda m, x: x[i] if m else x, list(is_mapped), [rows, shared]))

        if any(jax.tree.leaves(shared_are_mapped)):
            results = lax.map(one_index, jnp.arange(size))
        else:
            stacks = [
                x if m else jnp.broadcast_to(x, (size, *x.shape))
                for x, m in zip(rows, rows_are_mapped, strict=True)
            ]
            results = wrapped([lax.collapse(x, 0, 2) for x in stacks], shared)
            results = [y.reshape(size, stacks[0].shape[1], *y.shape[1:]) for y in results]
        return results, [True] * len(results)

    return wrapped
