"""Adds weighted rows to the clusters' integer sums."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront.kmeans._engines.xla._chunk import DeviceChunk
from jaxfront.kmeans._engines.xla._points import points


class Additions(NamedTuple):
    """Rows to add, as arrays [tiles, rows] of int64, int32 and float64.

    A row leaves a cluster by being added with its weight negated. Padding has a weight of zero.
    """

    entries: np.ndarray | jax.Array
    clusters: np.ndarray | jax.Array
    weights: np.ndarray | jax.Array


@functools.partial(jax.jit, static_argnames="cosine", donate_argnames="sums")
def add_rows(
    sums: jax.Array,
    chunk: DeviceChunk,
    additions: Additions,
    tiles: int,
    scales: jax.Array,
    base: float,
    cosine: bool,
) -> jax.Array:
    """Adds the first `tiles` of `additions` to `sums` [k, limbs, d], in the format of a `FixedPoint`."""
    # A digit is the whole part at its place, less that at the place before. All steps are exact.
    powers = lax.cumprod(jnp.full((sums.shape[1], 1), base)) / base
    earlier_powers = jnp.pad(powers[:-1], [(1, 0), (0, 0)])

    def add_tile(tile: jax.Array, sums: jax.Array) -> jax.Array:
        entries, clusters, weights = (jnp.asarray(part)[tile] for part in additions)
        values = (points(chunk.rows(entries), cosine) * scales[None] * weights[:, None])[:, None]
        digits = jnp.trunc(values * powers[None]) - base * jnp.trunc(values * earlier_powers[None])
        # Clusters repeat, but XLA knows that sums of integers ignore their order, and adds them in place.
        return sums.at[clusters].add(digits.astype(jnp.int32).astype(jnp.int64))

    return lax.fori_loop(0, tiles, add_tile, sums)
