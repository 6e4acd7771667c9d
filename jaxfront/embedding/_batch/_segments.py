"""Spreading rows over ids, and its transpose: adding up by row in a fixed order.

XLA's own transpose of a gather is a scatter-add. A GPU does that with floating-point atomics, whose order
changes from run to run. Here each is the other's gradient, and neither adds in a scatter.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._scatter import set_distinct
from jaxfront.embedding._types import Array

_Run = tuple[jax.Array, jax.Array]
"""Whether some neighbouring values hold the start of a position, and their sum since the last start."""


def take(rows: jax.Array, positions: jax.Array) -> jax.Array:
    """`rows[positions]`, with zeros for a position past the end."""
    return jnp.take(rows, positions, axis=0, mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="size")
def _add_in_order(values: jax.Array, positions: jax.Array, size: int) -> jax.Array:
    """Sorts the values by position, and scans them with a tree that restarts at each new position."""
    if not len(positions):
        return jnp.zeros((size, *values.shape[1:]), values.dtype)
    numbers = jnp.arange(len(positions), dtype=jnp.int32)
    ordered, order = lax.sort_key_val(positions, numbers, is_stable=True)
    changes = ordered[1:] != ordered[:-1]
    edge = jnp.ones(1, bool)

    def join(left: _Run, right: _Run) -> _Run:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1] + right[1])

    starts = jnp.concatenate([edge, changes]).reshape(-1, *[1] * (values.ndim - 1))
    _, running = lax.associative_scan(join, (starts, values[order]))
    ends = jnp.where(jnp.concatenate([changes, edge]), ordered, size)
    return take(running, set_distinct(jnp.full(size, len(positions), jnp.int32), (ends,), numbers))


def spread(rows: jax.Array, positions: jax.Array) -> jax.Array:
    """`take`, for positions in one row, whose gradient is `add_up`."""
    return _spread(len(rows), rows, positions)


def spread_over(rows: jax.Array, parts: Sequence[Array], sorts_to_add: bool) -> list[jax.Array]:
    """The rows at several arrays of positions, all at once, so that the gradient is added up in one array."""
    positions = jnp.concatenate([jnp.zeros(0, jnp.int32), *map(jnp.ravel, parts)])
    vectors = (spread if sorts_to_add else take)(rows, positions)
    pieces = jnp.split(vectors, list(itertools.accumulate(part.size for part in parts)))
    return [piece.reshape(at.shape + rows.shape[1:]) for at, piece in zip(parts, pieces, strict=False)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _spread(size: int, rows: jax.Array, positions: jax.Array) -> jax.Array:
    return take(rows, positions)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def add_up(size: int, values: jax.Array, positions: jax.Array) -> jax.Array:
    """`size` rows, each the sum of the values at its position. Those past the end are dropped."""
    return _add_in_order(values, positions, size)


_spread.defvjp(
    lambda size, rows, positions: (_spread(size, rows, positions), positions),
    lambda size, positions, grads: (add_up(size, grads, positions), None),
)
add_up.defvjp(
    lambda size, values, positions: (add_up(size, values, positions), positions),
    lambda size, positions, grads: (_spread(size, grads, positions), None),
)
