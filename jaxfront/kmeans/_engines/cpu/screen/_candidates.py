"""Measures in float64 the centroids of a slab that its bounds do not rule out."""

import math

import numpy as np

from jaxfront._numba._jit import inline
from jaxfront._numba._pointers import Pointer, advance, load, named_rows
from jaxfront._numba._simd import absolute, at_most, if_less, lowest_bit, minimum, reduce_min, splat
from jaxfront.kmeans._engines.cpu._hamerly import Block
from jaxfront.kmeans._engines.cpu._points import LANES, SLACK, TINY, Assignment, Rows, squared_distance
from jaxfront.kmeans._engines.cpu._products import PANEL
from jaxfront.kmeans._engines.cpu.screen._bounds import BLOCK, BOUNDS_STRIDE, SLAB
from jaxfront.kmeans._engines.cpu.screen._packing import PackedCentroids
from jaxfront.kmeans._engines.cpu.screen._scratch import UNDECIDED, Scratch, Slab, State


@inline
def find_doubtful(
    block: Block, slab: Slab, centroids: PackedCentroids, out: Assignment, scratch: Scratch
) -> int:
    """Finds each row's least bound in the slab. Returns a bit for each row that it may not rule out."""
    state = named_rows(State, scratch.state, BLOCK)
    for r in range(block.size):  # A row's own centroid has been measured. Column SLAB is spare.
        hint = out.hints[block.entries[r]]
        place = centroids.ranking.places[hint] - slab.start if hint >= 0 else SLAB
        scratch.bounds[r * BOUNDS_STRIDE + (place if 0 <= place < slab.size else SLAB)] = math.inf
    for r in range(block.size):
        bounds = advance(scratch.bounds, r * BOUNDS_STRIDE)
        odd = load(bounds, 0, PANEL)  # Two minima, so that neither waits for the other.
        even = load(bounds, slab.size - PANEL, PANEL)
        for j in range(PANEL, slab.size - PANEL, 2 * PANEL):
            odd = minimum(odd, load(bounds, j, PANEL))
            even = minimum(even, load(bounds, j + PANEL, PANEL))
        state.slab_bound[r] = reduce_min(minimum(odd, even))
    doubtful = 0
    for r in range(0, block.size, LANES):  # It errs upward of `_threshold`.
        square = load(state.square, r, LANES)
        scaled = load(state.distance, r, LANES) * centroids.frame.scale * centroids.frame.scale
        threshold = scaled - square + (scaled + absolute(square)) * (2 * SLACK) + 2 * TINY * TINY
        doubtful |= at_most(load(state.slab_bound, r, LANES), minimum(threshold, math.inf)) << r
    return doubtful & ((1 << block.size) - 1)


@inline
def measure_candidates(
    rows: Rows,
    block: Block,
    r: int,
    slab: Slab,
    centroids: PackedCentroids,
    most_candidates: int,
    out: Assignment,
    scratch: Scratch,
) -> None:
    """Measures the block's row `r` against the slab's centroids that its bounds do not rule out."""
    state = named_rows(State, scratch.state, BLOCK)
    distance = state.distance[r]
    if distance == UNDECIDED:
        return
    i = block.entries[r]
    factor = block.factors[r]
    bounds = advance(scratch.bounds, r * BOUNDS_STRIDE)
    threshold = _threshold(distance, centroids.frame.scale, state.square[r])
    # The first round takes the most promising centroid, which makes the second round's threshold tight.
    limit = unmeasured = np.float32(state.slab_bound[r])
    while unmeasured <= threshold:
        count, unmeasured = _list_candidates(bounds, slab.size, limit, scratch.candidates)
        if count > most_candidates:
            state.distance[r] = UNDECIDED
            return
        for c in range(count):
            place = scratch.candidates[c]
            if bounds[place] > threshold:
                unmeasured = minimum(bounds[place], unmeasured)
                continue
            bounds[place] = math.inf
            centroid = centroids.ranking.order[slab.start + place]
            other = squared_distance(rows, i, factor, advance(centroids.points, centroid * rows.width))
            if other < distance or (other == distance and centroid < out.labels[i]):
                out.labels[i] = centroid
                distance, other = other, distance
                threshold = _threshold(distance, centroids.frame.scale, state.square[r])
            state.runner_up[r] = minimum(other, state.runner_up[r])
        limit = threshold
    state.distance[r] = distance
    state.slab_bound[r] = unmeasured


@inline
def _threshold(distance: float, scale: float, square: float) -> np.float32:
    """The largest bound of a centroid that may be within `distance`, rounded up and never infinite."""
    gap = distance * scale * scale - square
    gap += SLACK * (abs(gap) + SLACK * abs(square)) + TINY * TINY
    return np.float32(minimum(gap, 1e38))


@inline
def _list_candidates(
    bounds: Pointer[float], size: int, limit: np.float32, places: Pointer[int]
) -> tuple[int, np.float32]:
    """Lists the `places` of the bounds up to `limit`. Returns their number, and the least of the others."""
    count = 0
    least = splat(np.float32(math.inf), PANEL)
    for j in range(0, size, PANEL):
        values = load(bounds, j, PANEL)
        lanes = at_most(values, limit)
        if lanes:
            values = if_less(limit, values, values, math.inf)
            while lanes:
                places[count] = j + lowest_bit(lanes)
                count += 1
                lanes &= lanes - 1
        least = minimum(least, values)
    return count, np.float32(reduce_min(least))
