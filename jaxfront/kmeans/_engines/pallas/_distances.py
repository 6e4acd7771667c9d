"""Float64 distances with the same bits in any chunk, in tiles that are large enough for a GPU."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.kmeans._engines.xla._chunk import DeviceChunk, by_tile
from jaxfront.kmeans._engines.xla._points import inverse_lengths
from jaxfront.kmeans._engines.xla._screen import Screen


@functools.partial(jax.jit, static_argnames=("cosine", "tile_rows"))
def distances(
    chunk: DeviceChunk, screen: Screen, labels: jax.Array, cosine: bool, tile_rows: int
) -> jax.Array:
    """As the reference's, which is repeatable by taking 256 rows at a time. Here any number will do."""

    def measure(entries: jax.Array) -> jax.Array:
        x = chunk.rows(entries).astype(jnp.float64)
        if cosine:
            x = _unfused(x * inverse_lengths(_repeatable_square_norms(x))[:, None])
        return _repeatable_square_norms(x - screen.points[labels[entries]])

    squares = by_tile(chunk, tile_rows, measure)
    return jnp.where(squares < jnp.inf, squares, jnp.nan)


def _unfused(x: jax.Array) -> jax.Array:
    """A float64 product less its last bit, so that no compiler can merge it into the next addition."""
    return lax.reduce_precision(x, exponent_bits=11, mantissa_bits=51)


def _repeatable_square_norms(x: jax.Array) -> jax.Array:
    """`sum(x**2, 1)` with the same bits for any number of rows, however XLA fuses it.

    Each pass adds sixteen slices of the columns, so that neighbouring threads read neighbouring values.
    """
    x = _unfused(x * x)
    while (d := x.shape[1]) > 1:
        width = -(-d // 16)
        x = jnp.pad(x, [(0, 0), (0, -d % width)])
        x = lax.optimization_barrier(functools.reduce(jnp.add, jnp.split(x, x.shape[1] // width, 1)))
    return x[:, 0]
