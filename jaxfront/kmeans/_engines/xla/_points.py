"""Rows as float64 points, their lengths, and the ranges of their columns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront.kmeans._engines.xla._chunk import TILE_ROWS, DeviceChunk
from jaxfront.kmeans._points._rows import working_dtype


def square_norms(x: jax.Array) -> jax.Array:
    """`sum(x**2)` over the last axis, by halving, as if zeros filled it up to a power of two.

    Padding keeps a CPU from using vectors, so the first halvings add whole blocks, and leave out empty ones.
    """
    d = x.shape[-1]
    padded_d = 1 << (d - 1).bit_length()
    width = min(padded_d, max(d & -d, padded_d // 8, 32))
    blocks = [x[..., at : at + width] for at in range(0, d, width)]
    blocks[-1] = jnp.pad(blocks[-1], [(0, 0)] * (x.ndim - 1) + [(0, -d % width)])
    blocks = [block * block for block in blocks]
    while half := (1 << (len(blocks) - 1).bit_length()) // 2:
        blocks = [functools.reduce(jnp.add, blocks[at::half]) for at in range(half)]
    (x,) = blocks
    while half := x.shape[-1] // 2:
        x = x[..., :half] + x[..., half:]
    return x[..., 0]


def inverse_lengths(squares: jax.Array) -> jax.Array:
    """What brings rows of these squared lengths to length one, or NaN if nothing does."""
    return jnp.where((squares > 1e-290) & (squares < jnp.inf), 1 / jnp.sqrt(squares), jnp.nan)


@functools.partial(jax.jit, static_argnames="cosine")
def points(rows: jax.Array, cosine: bool) -> jax.Array:
    """`rows` in float64, and at length one under cosine, where a row with no direction becomes NaN."""
    x = _widened(rows)
    if not cosine:
        return x
    return x * inverse_lengths(square_norms(x)[:, None])


def quick_points(rows: jax.Array, cosine: bool) -> jax.Array:
    """`points`, but subnormals may count as zero. Under cosine, a row so short that this shows is NaN."""
    x = rows.astype(jnp.float64)
    if not cosine:
        return x
    squares = square_norms(x)[:, None]
    return x * inverse_lengths(jnp.where(squares > (2.0**66 * least_normal(rows)) ** 2, squares, 0))


def least_normal(rows: jax.Array) -> float:
    """The smallest magnitude that `quick_points` is sure to keep."""
    return float(np.finfo(working_dtype(rows.dtype)).tiny)


@functools.partial(jax.jit, static_argnames="cosine")
def ranges(chunk: DeviceChunk, cosine: bool) -> tuple[jax.Array, jax.Array]:
    """Each column's smallest nonzero magnitude and its largest."""

    def extend(tile: jax.Array, extremes: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        smallest, largest = extremes
        magnitudes = jnp.abs(points(chunk.rows(tile * TILE_ROWS + jnp.arange(TILE_ROWS)), cosine))
        smallest = jnp.minimum(smallest, jnp.where(magnitudes > 0, magnitudes, jnp.inf))
        largest = jnp.maximum(largest, jnp.where(magnitudes < jnp.inf, magnitudes, jnp.inf))
        return smallest, largest

    zeros = jnp.zeros((TILE_ROWS, chunk.array.shape[1]), jnp.float64)
    tiles = (chunk.count + TILE_ROWS - 1) // TILE_ROWS
    smallest, largest = lax.fori_loop(0, tiles, extend, (zeros + jnp.inf, zeros))
    return smallest.min(0), largest.max(0)


def _widened(rows: jax.Array) -> jax.Array:
    """`rows` in float64. XLA's CPU code reads a subnormal float32 as zero, so those go by their bits."""
    if rows.dtype not in (jnp.float32, jnp.bfloat16):
        return rows.astype(jnp.float64)
    bits = lax.bitcast_convert_type(rows.astype(jnp.float32), jnp.int32)
    magnitude = bits & (2**31 - 1)
    subnormal = jnp.where(bits < 0, -magnitude, magnitude).astype(jnp.float64) * 2.0**-149
    return jnp.where(magnitude < 2**23, subnormal, rows.astype(jnp.float64))
