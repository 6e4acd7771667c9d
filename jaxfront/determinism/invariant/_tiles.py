"""The loop that shows XLA one fixed shape, however many rows there are.

XLA picks kernels, orders sums, contracts products into FMAs and drops roundings by looking at shapes and at
neighbouring operations. Here the arithmetic is the body of a while loop, which is compiled by itself:

- The trip count comes through a barrier, so the loop is never unrolled or inlined into its caller. So do the
  shared arrays, so that constant weights are not folded into the arithmetic.
- A turn computes on a tile that the turn before fetched, and leaves its result for the turn after to store.
  So no arithmetic is fused with a slice of an array whose size depends on the batch. Barriers would not do:
  the CPU backend of jax 0.10 drops them before it fuses.
- Tiles are carried as flat arrays of bits, which have one layout and no excess precision.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.determinism.invariant._devices import undivided, varying_like
from jaxfront.determinism.invariant._types import from_bits, one_nan, to_bits

Arrays = Sequence[jax.Array]
TileFunction = Callable[[Arrays, Any], Arrays]


def map_tiles(fn: TileFunction, tile: int, rows: Arrays, shared: Any) -> Arrays:
    """Returns the rows of `fn(a tile of each of rows, shared)`, which must treat each row by itself."""
    return scan_tiles(lambda _, *arguments: (None, fn(*arguments)), None, tile, rows, shared)[1]


def scan_tiles(
    fn: Callable[[Any, Arrays, Any], tuple[Any, Arrays]], carry: Any, tile: int, rows: Arrays, shared: Any
) -> tuple[Any, Arrays]:
    """`map_tiles` with a carry, which `fn` takes first and returns first."""
    length = rows[0].shape[0]
    inputs = [example_tile(x, tile) for x in rows]
    _, outputs = jax.eval_shape(fn, carry, inputs, shared)
    if length == 0:
        return carry, [jnp.zeros((0, *y.shape[1:]), y.dtype) for y in outputs]
    count = -(-length // tile)
    sources = [split(to_bits(x), tile).reshape(count, a.size) for x, a in zip(rows, inputs, strict=True)]
    sources, shared = jax.tree.map(undivided, (sources, shared))
    trips, shared = jax.tree.map(lax.optimization_barrier, (jnp.int32(count), shared))

    def fetch(i: Any) -> Arrays:
        return [lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False) for x in sources]

    def store(stored: Arrays, results: Arrays, i: Any) -> Arrays:
        return [
            lax.dynamic_update_index_in_dim(table, y, i, 0, allow_negative_indices=False)
            for table, y in zip(stored, results, strict=True)
        ]

    def turn(i: jax.Array, state: tuple) -> tuple:
        carry, fetched, previous, stored = state
        tiles = [from_bits(x, a.dtype).reshape(a.shape) for x, a in zip(fetched, inputs, strict=True)]
        carry, results = fn(carry, list(map(undivided, tiles)), shared)
        # Indices are clamped: the second store overwrites the first, and the last fetch goes unused.
        return (
            jax.tree.map(undivided, carry),
            fetch(i + 1),
            [to_bits(one_nan(undivided(y))).ravel() for y in results],
            store(stored, previous, i - 1),
        )

    last = [varying_like(to_bits(jnp.zeros(y.size, y.dtype)), y) for y in outputs]
    stored = [jnp.broadcast_to(y, (count, y.size)) for y in last]
    carry, _, last, stored = loop(jnp.int32(0), trips, turn, (carry, fetch(0), last, stored))
    return carry, [
        from_bits(x, y.dtype).reshape(count * tile, *y.shape[1:])[:length]
        for x, y in zip(store(stored, last, count - 1), outputs, strict=True)
    ]


def loop(begin: jax.Array, end: jax.Array, turn: Callable[[jax.Array, Any], Any], state: Any) -> Any:
    """`lax.fori_loop`, whose body goes through the same code generator whatever the sizes of its arrays.

    The CPU backend gives a loop that touches few bytes to another generator, unless it holds an operation
    that this one lacks. So the counter is kept twice, and sorted.
    """

    def body(carried: tuple) -> tuple:
        counter, state = carried
        following = lax.platform_dependent(
            counter + 1, cpu=lambda x: lax.sort(x, is_stable=False), default=lambda x: x
        )
        return following, turn(counter[0], state)

    return lax.while_loop(lambda carried: carried[0][0] < end, body, (jnp.stack([begin, begin]), state))[1]


def example_tile(x: jax.Array, tile: int) -> jax.Array:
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
    def _(size: int, mapped: Any, rows: Arrays, shared: Any) -> tuple[Arrays, list[bool]]:
        if any(jax.tree.leaves(mapped[1])):

            def one(i: jax.Array) -> Arrays:
                return wrapped(*jax.tree.map(lambda m, x: x[i] if m else x, list(mapped), [rows, shared]))

            results = lax.map(one, jnp.arange(size))
        else:
            rows = [
                x if m else jnp.broadcast_to(x, (size, *x.shape))
                for x, m in zip(rows, mapped[0], strict=True)
            ]
            results = wrapped([lax.collapse(x, 0, 2) for x in rows], shared)
            results = [y.reshape(size, rows[0].shape[1], *y.shape[1:]) for y in results]
        return results, [True] * len(results)

    return wrapped
