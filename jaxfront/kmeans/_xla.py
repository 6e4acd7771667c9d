"""The XLA reference: pure functions, to be called under `jax.enable_x64(True)`.

Work on rows runs on tiles of one fixed shape, and sums over columns are written out pairwise, because
XLA's own reductions change their order with the number of rows and of cores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

TILE = 256
_FARTHEST_CENTROID, _HUGE, _TINY = 2.0**40, 2.0**60, 2.0**-50


def _square_norms(x: jax.Array) -> jax.Array:
    """`sum(x**2)` over the last axis, by halving."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1])])
    x = x * x
    while half := x.shape[-1] // 2:
        x = x[..., :half] + x[..., half:]
    return x[..., 0]


@functools.partial(jax.jit, static_argnames="cosine")
def points(rows: jax.Array, cosine: bool) -> jax.Array:
    """`rows` in float64, and at length one under cosine, where a row with no direction becomes NaN."""
    x = rows.astype(jnp.float64)
    if not cosine:
        return x
    squares = _square_norms(x)[:, None]
    return x * jnp.where((squares > 1e-290) & (squares < jnp.inf), 1 / jnp.sqrt(squares), jnp.nan)


def _lower_bounds(centroids: jax.Array) -> Any:
    """A function from points [t, d] to (bounds [t, k], a function from distances [t] to thresholds [t]).

    A centroid within the distance has a bound no greater than the threshold. With a common centre taken
    from both and a common scale, |x - c|^2 - |x|^2 = |c|^2 - 2 x.c. In float32, rounding the inputs, d terms
    of a product and a few more steps lose less than (d + 16) * 2^-24 of |c|^2 + 2 |x| |c|, to first order.
    `slack` leaves room for the higher orders, and `_TINY` for what underflows.
    """
    k, d = centroids.shape
    slack = 1.25 * (d + 16) * 2.0**-24
    centre = jnp.median(centroids[:: -(-k // 16)], axis=0, keepdims=True)  # An outlier would drag a mean.
    scale = _FARTHEST_CENTROID / jnp.maximum(jnp.abs(centroids - centre).max() * d**0.5, 1e-130)
    c = (centroids - centre) * scale
    c_squares = (c * c).sum(1)[None]
    offsets = ((1 - slack) * c_squares).astype(jnp.float32)
    margins = (2 * slack * jnp.sqrt(c_squares) + _TINY).astype(jnp.float32)
    columns = (-2 * c).astype(jnp.float32).T

    def bound(x: jax.Array) -> Any:
        x = (x - centre) * scale
        squares = (x * x).sum(1)
        in_range = squares < _HUGE**2  # A row too far out for float32 rules nothing out.
        x = jnp.where(in_range[:, None], x, 0).astype(jnp.float32)
        norms = (jnp.where(in_range, jnp.sqrt(squares), 0) + _TINY).astype(jnp.float32)
        products = jnp.dot(x, columns, precision=lax.Precision.HIGHEST)

        def threshold(distances: jax.Array) -> jax.Array:
            gap = distances * scale * scale - squares
            gap += 2.0**-22 * jnp.abs(gap) + 2.0**-36 * squares
            return jnp.where(in_range, jnp.minimum(gap, 1e38), 1e38).astype(jnp.float32)

        return products + offsets - norms[:, None] * margins, threshold

    return bound


def _settle(
    x: jax.Array, centroids: jax.Array, bounds: jax.Array, threshold: Any
) -> tuple[jax.Array, jax.Array]:
    """Measures each point's candidates, the most promising first, until the bounds rule out the rest.

    Finding the next candidate reads all k bounds. Once that has cost as much as measuring every centroid
    would, it does that instead.
    """
    k, d = centroids.shape
    patience = min(k, d + 4)
    index = lax.broadcasted_iota(jnp.int32, bounds.shape, 1)

    def next_in_order(step: jax.Array, bound: jax.Array, last: jax.Array, level: jax.Array) -> Any:
        # Two minima are several times faster than an argmin on a CPU.
        fresh = (bound > level)[:, None] | (index > last[:, None])
        candidate = jnp.where((bounds == bound[:, None]) & fresh, index, k - 1).min(1)
        later = (bounds > bound[:, None]) | ((bounds == bound[:, None]) & (index > candidate[:, None]))
        return jnp.where(later, bounds, jnp.inf).min(1), candidate

    def next_in_index(step: jax.Array, bound: jax.Array, last: jax.Array, level: jax.Array) -> Any:
        return bound, jnp.full_like(last, step - patience)

    def unsettled(state: Any) -> jax.Array:
        step, bound, _, _, _, distances = state
        return (step < patience + k) & (bound <= threshold(distances)).any()

    def measure(state: Any) -> Any:
        step, bound, last, level, labels, distances = state
        following, candidate = lax.cond(
            step < patience, next_in_order, next_in_index, step, bound, last, level
        )
        found = _square_norms(x - centroids[candidate])
        better = (found < distances) | ((found == distances) & (candidate < labels))
        labels, distances = jnp.where(better, candidate, labels), jnp.where(better, found, distances)
        return step + 1, following, candidate, bound, labels, distances

    least = bounds.min(1)
    zeros = jnp.zeros_like(least, jnp.int32)
    start = (jnp.int32(0), least, zeros - 1, least, zeros, jnp.full_like(least, jnp.inf, jnp.float64))
    return lax.while_loop(unsettled, measure, start)[-2:]


@functools.partial(jax.jit, static_argnames="cosine")
def nearest(rows: jax.Array, centroids: jax.Array, cosine: bool) -> tuple[jax.Array, jax.Array]:
    """For `rows` [n, d], the nearest of the points `centroids` and the float64 squared distance to it.

    A row that is no point gets label 0 and a distance of NaN.
    """
    n, d = rows.shape
    bound = _lower_bounds(centroids)

    def label_tile(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = points(tile, cosine)
        finite = jnp.isfinite(x).all(1)
        x = jnp.where(finite[:, None], x, centroids[:1])
        labels, distances = _settle(x, centroids, *bound(x))
        return labels, jnp.where(finite, distances, jnp.nan)

    tiles = jnp.pad(rows, [(0, -n % TILE), (0, 0)], mode="edge").reshape(-1, TILE, d)
    labels, distances = lax.map(label_tile, tiles)
    return labels.reshape(-1)[:n], distances.reshape(-1)[:n]


@functools.partial(jax.jit, static_argnames="cosine")
def ranges(rows: jax.Array, cosine: bool) -> tuple[jax.Array, jax.Array]:
    """Each column's smallest nonzero magnitude and its largest, for whole tiles of rows."""

    def of_tile(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        sizes = jnp.abs(points(tile, cosine))
        return jnp.where(sizes > 0, sizes, jnp.inf).min(0), jnp.where(sizes < jnp.inf, sizes, jnp.inf).max(0)

    smallest, largest = lax.map(of_tile, rows.reshape(-1, TILE, rows.shape[1]))
    return smallest.min(0), largest.max(0)


@jax.jit
def distances_to_picks(sample: jax.Array, picks: jax.Array) -> jax.Array:
    """Squared distances [t, n] from the points `sample[picks]` to all of `sample`."""
    return lax.map(lambda pick: _square_norms(sample - sample[pick][None]), picks)


@functools.partial(jax.jit, static_argnames="cosine", donate_argnames="sums")
def move_rows(
    sums: jax.Array,
    rows: jax.Array,
    moves: tuple[jax.Array, jax.Array, jax.Array],
    tiles: int,
    scales: jax.Array,
    base: float,
    cosine: bool,
) -> jax.Array:
    """Adds the first `tiles` tiles of (entries, clusters, signs) to `sums` [k, limbs, d], as integers."""

    def add_tile(tile: jax.Array, sums: jax.Array) -> jax.Array:
        entries, clusters, signs = (part[tile] for part in moves)
        rest = points(rows[entries], cosine) * (signs[:, None] * scales[None])
        digits = []
        for _ in range(sums.shape[1]):
            digits.append(jnp.trunc(rest))
            rest = (rest - digits[-1]) * base
        return sums.at[clusters].add(jnp.stack(digits, 1).astype(jnp.int64))

    return lax.fori_loop(0, tiles, add_tile, sums)
