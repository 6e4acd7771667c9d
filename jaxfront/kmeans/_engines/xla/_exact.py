"""What is measured in float64: the labels that the screen leaves in doubt, and every row's distance."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxfront._core._scatter import set_distinct
from jaxfront.kmeans._engines.xla._chunk import TILE_ROWS, DeviceChunk, by_tile, entries_where, take
from jaxfront.kmeans._engines.xla._points import points, quick_points, square_norms
from jaxfront.kmeans._engines.xla._screen import (
    FLOAT64_SLACK,
    LONGEST_ROW,
    UNDERFLOW_SLACK,
    Labelling,
    Screen,
    lower_bounds,
)


@functools.partial(jax.jit, static_argnames="cosine")
def settle(chunk: DeviceChunk, screen: Screen, likely: Labelling, cosine: bool) -> jax.Array:
    """The `likely` labels, with those in doubt made exact."""
    tiles = entries_where(likely.doubtful, TILE_ROWS)

    def settle_tile(tile: jax.Array, labels: jax.Array) -> jax.Array:
        return set_distinct(labels, (tiles[tile],), exact_labels(chunk, screen, tiles[tile], cosine))

    count = (jnp.count_nonzero(likely.doubtful) + TILE_ROWS - 1) // TILE_ROWS
    return lax.fori_loop(0, count, settle_tile, likely.labels)


@functools.partial(jax.jit, static_argnames="cosine")
def exact_labels(chunk: DeviceChunk, screen: Screen, entries: jax.Array, cosine: bool) -> jax.Array:
    """The labels of a few rows. A row that is no point gets label 0."""
    rows = points(chunk.rows(entries), cosine)
    rows = jnp.where(jnp.isfinite(rows).all(1, keepdims=True), rows, screen.points[:1])
    x = (rows - screen.centre) * screen.scale
    squares = (x * x).sum(1)
    in_range = squares < LONGEST_ROW**2  # A row too far out for float32 rules nothing out.
    norms = (jnp.where(in_range, jnp.sqrt(squares), 0) + UNDERFLOW_SLACK).astype(jnp.float32)
    (bounds,) = lower_bounds(screen, jnp.where(in_range[:, None], x, 0).astype(jnp.float32), norms)

    def threshold(distances: jax.Array) -> jax.Array:
        """The largest bound of a centroid that may be within each distance."""
        gap = distances * screen.scale * screen.scale - squares
        gap += 2.0**-22 * jnp.abs(gap) + FLOAT64_SLACK * squares
        return jnp.where(in_range, jnp.minimum(gap, 1e38), 1e38).astype(jnp.float32)

    return _nearest_of_candidates(rows, screen.points, bounds.T, threshold)


@functools.partial(jax.jit, static_argnames=("cosine", "dtype"))
def distances(
    chunk: DeviceChunk, screen: Screen, labels: jax.Array, cosine: bool, dtype: DTypeLike = np.float64
) -> jax.Array:
    """Each row's float64 squared distance to its centroid, as exact as `dtype`, or NaN if it is no point."""

    def measured(as_points: Callable[[jax.Array, bool], jax.Array]) -> jax.Array:
        def measure(entries: jax.Array) -> jax.Array:
            return square_norms(as_points(chunk.rows(entries), cosine) - take(screen.points, labels[entries]))

        return by_tile(chunk, TILE_ROWS, measure)

    if cosine:
        quick = measured(quick_points)
        is_short = jnp.isnan(quick)
        squares = lax.cond(
            is_short.any(), lambda: jnp.where(is_short, measured(points), quick), lambda: quick
        )
    else:
        squares = measured(quick_points if dtype == np.float32 else points)
    return jnp.where(squares < jnp.inf, squares, jnp.nan)


class _SearchState(NamedTuple):
    """Each point's search after `step` candidates.

    `last` was measured last, `next_bound` is that of the one to come, and `labels` is the nearest so far.
    """

    step: jax.Array
    next_bound: jax.Array
    last: jax.Array
    last_bound: jax.Array
    labels: jax.Array
    distances: jax.Array


def _nearest_of_candidates(
    x: jax.Array, centroids: jax.Array, bounds: jax.Array, threshold: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Measures each point's candidates, the most promising first, until the bounds rule out the rest.

    Finding the next candidate reads all k bounds. Once that has cost as much as measuring every centroid
    would, it does that instead.
    """
    k, d = centroids.shape
    steps_by_bound = min(k, d + 4)
    index = lax.broadcasted_iota(jnp.int32, bounds.shape, 1)

    def next_by_bound(state: _SearchState) -> tuple[jax.Array, jax.Array]:
        # Two minima are several times faster than an argmin on a CPU.
        bound = state.next_bound
        unmeasured = (bound > state.last_bound)[:, None] | (index > state.last[:, None])
        candidate = jnp.where((bounds == bound[:, None]) & unmeasured, index, k - 1).min(1)
        later = (bounds > bound[:, None]) | ((bounds == bound[:, None]) & (index > candidate[:, None]))
        return jnp.where(later, bounds, jnp.inf).min(1), candidate

    def next_by_index(state: _SearchState) -> tuple[jax.Array, jax.Array]:
        return state.next_bound, jnp.full_like(state.last, state.step - steps_by_bound)

    def unsettled(state: _SearchState) -> jax.Array:
        return (state.step < steps_by_bound + k) & (state.next_bound <= threshold(state.distances)).any()

    def measure(state: _SearchState) -> _SearchState:
        next_bound, candidate = lax.cond(state.step < steps_by_bound, next_by_bound, next_by_index, state)
        found = square_norms(x - centroids[candidate])
        better = (found < state.distances) | ((found == state.distances) & (candidate < state.labels))
        labels = jnp.where(better, candidate, state.labels)
        distances = jnp.where(better, found, state.distances)
        return _SearchState(state.step + 1, next_bound, candidate, state.next_bound, labels, distances)

    least = bounds.min(1)
    zeros = jnp.zeros_like(least, jnp.int32)
    start = _SearchState(
        step=jnp.int32(0),
        next_bound=least,
        last=zeros - 1,
        last_bound=least,
        labels=zeros,
        distances=jnp.full_like(least, jnp.inf, jnp.float64),
    )
    return lax.while_loop(unsettled, measure, start).labels
