"""The nearest centroid of each row: bounds that rule most out, then float64 distances for the rest.

Only centroids that cannot win are skipped, so the answer is that of measuring them all, whichever coding ran
and whatever hints there were. The screen's bounds are on |x - c|^2 - |x|^2, in the frame's scale.
"""

import math

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._jit import inline, lean_kernel
from jaxfront._numba._pointers import (
    Pointer,
    advance,
    load,
    named_rows,
    pointers,
    prefetch_to_l2,
    retyped,
    store,
)
from jaxfront._numba._simd import Vector, convert, if_less, lowest_bit, maximum, minimum, no_unrolling, sqrt
from jaxfront.kmeans._engines.cpu._hamerly import (
    LEVELS,
    QUEUE_CAPACITY,
    Block,
    Queues,
    levels_of,
    pop_block,
    push,
)
from jaxfront.kmeans._engines.cpu._points import (
    LANES,
    SLACK,
    Assignment,
    Rows,
    centre_row,
    factor_of,
    squared_distance,
)
from jaxfront.kmeans._engines.cpu._products import HAS_INT8, PANEL, TILE
from jaxfront.kmeans._engines.cpu.screen._bounds import (
    BLOCK,
    BOUNDS_STRIDE,
    SLAB,
    TERMS,
    Terms,
    bound_tile,
    finish_terms,
    quantise,
)
from jaxfront.kmeans._engines.cpu.screen._candidates import find_doubtful, measure_candidates
from jaxfront.kmeans._engines.cpu.screen._packing import PackedCentroids
from jaxfront.kmeans._engines.cpu.screen._scratch import UNDECIDED, Scratch, Slab, State


@lean_kernel
def screen_rows(
    rows: Rows,
    entries: NDArray[np.intp],
    centroids: PackedCentroids,
    most_candidates: int,
    out: Assignment,
    scratch: Scratch,
) -> int:
    """Labels `rows[entries]`, and returns how many it left `UNDECIDED`. It stops early if most are.

    A row is left if over `most_candidates` of a slab survive its bounds. Each stage has a loop of its own
    over a block of rows, so that one row's latency hides behind the others.
    """
    no_unrolling()
    total = len(entries)
    rows = pointers(rows)
    entries = pointers(entries)
    centroids = pointers(centroids)
    out = pointers(out)
    scratch = pointers(scratch)
    queued = screened = undecided = 0
    while 2 * undecided <= screened + BLOCK:
        block = pop_block(scratch.queues, BLOCK if queued < total else 1, BLOCK)
        if not block.size:
            if queued == total:
                return undecided
            count = minimum(total - queued, BLOCK)
            _enqueue(rows, advance(entries, queued), count, centroids, out, scratch)
            queued += count
            continue
        _centre_block(rows, block, centroids, out, scratch)
        _encode_block(block.size, rows.width, centroids, scratch)
        ahead = entries[minimum(queued, total - 1)] * rows.columns
        end = ahead + BLOCK * rows.columns
        prefix = centroids.ranking.prefixes[block.level]
        for start in range(0, prefix, SLAB):
            slab = Slab(start, minimum(prefix - start, SLAB))
            ahead = _bound_slab(block.size, slab, centroids, scratch, rows.values, ahead, end)
            doubtful = find_doubtful(block, slab, centroids, out, scratch)
            while doubtful:
                measure_candidates(
                    rows, block, lowest_bit(doubtful), slab, centroids, most_candidates, out, scratch
                )
                doubtful &= doubtful - 1
            _finish_slab(block.size, scratch)
        undecided += _finish_block(block, centroids, out, scratch)
        screened += block.size
    _give_up(advance(entries, queued), total - queued, out, scratch.queues)
    return undecided


@inline
def _enqueue(
    rows: Rows,
    entries: Pointer[int],
    count: int,
    centroids: PackedCentroids,
    out: Assignment,
    scratch: Scratch,
) -> None:
    """Measures `count` rows against their previous centroids, and queues those that may have a nearer one."""
    state = named_rows(State, scratch.state, BLOCK)
    skipped_shifts = centroids.ranking.skipped_shifts
    for r in range(count):
        i = entries[r]
        hint = out.hints[i]
        factor = factor_of(rows, i)
        distance = math.inf
        if hint >= 0:
            distance = squared_distance(rows, i, factor, advance(centroids.points, hint * rows.width))
        out.labels[i] = maximum(hint, 0)
        out.distances[i] = state.distance[r] = distance
        state.lower_bound[r] = out.lower_bounds[i]
        state.factor[r] = factor
    for r in range(0, count, LANES):
        lower_bounds = load(state.lower_bound, r, LANES)
        levels, skipped = levels_of(load(state.distance, r, LANES), lower_bounds, skipped_shifts)
        store(scratch.levels, r, convert(levels, np.int32))
        store(state.lower_bound, r, if_less(levels, 1, _rounded_down(lower_bounds - skipped), lower_bounds))
    scratch.queues.lengths[0] = 0  # Pushing to the queue that nothing reads is quicker than a branch.
    for r in range(count):
        i = entries[r]
        out.lower_bounds[i] = state.lower_bound[r]
        push(scratch.queues, scratch.levels[r], i, state.factor[r])


@inline
def _centre_block(
    rows: Rows, block: Block, centroids: PackedCentroids, out: Assignment, scratch: Scratch
) -> None:
    """Writes the block's rows in the centroids' frame, and starts their state."""
    state = named_rows(State, scratch.state, BLOCK)
    for r in range(block.size):
        i = block.entries[r]
        x = advance(scratch.floats, r * rows.width)
        state.square[r] = centre_row(rows, i, block.factors[r], centroids.frame, x)
        state.distance[r] = out.distances[i]
        state.lower_bound[r] = out.lower_bounds[i]
        state.runner_up[r] = state.least_bound[r] = math.inf


@inline
def _encode_block(count: int, width: int, centroids: PackedCentroids, scratch: Scratch) -> None:
    """Writes the tiles and the terms of `count` centred rows."""
    coding = centroids.coding
    terms = named_rows(Terms, scratch.terms, BLOCK)
    words = retyped(scratch.floats, np.int32)
    stride = width
    if coding.int8:
        quantise(scratch.floats, count, width, coding, scratch.codes, terms)
        words = retyped(scratch.codes, np.int32)
        stride = width // 4
    finish_terms(named_rows(State, scratch.state, BLOCK).square, count, width, coding.int8, terms)
    for r in range(0, count, TILE):
        for j in range(coding.words):
            word = advance(words, r * stride + j)
            tile = advance(scratch.tiles, r * coding.words + j * TILE)
            tile[0], tile[1], tile[2] = word[0], word[stride], word[2 * stride]
            tile[3], tile[4], tile[5] = word[3 * stride], word[4 * stride], word[5 * stride]


@inline
def _bound_slab(
    count: int,
    slab: Slab,
    centroids: PackedCentroids,
    scratch: Scratch,
    values: Pointer[float],
    ahead: int,
    end: int,
) -> int:
    """Writes the bounds of `count` rows against a slab. This is the matrix product.

    Meanwhile it prefetches some of `values[ahead:end]`, the next rows, and returns how far it came.
    """
    coding = centroids.coding
    for first in range(0, slab.size, PANEL):
        panel = advance(centroids.panels, (slab.start + first) * centroids.panel_words)
        panel_terms = advance(centroids.terms, (slab.start + first) * TERMS)
        for r in range(0, count, TILE):
            if ahead < end:
                for line in range(4):
                    prefetch_to_l2(values, ahead + line * 16)
                ahead += 64
            tile = advance(scratch.tiles, r * coding.words)
            terms = advance(scratch.terms, r)
            bounds = advance(scratch.bounds, r * BOUNDS_STRIDE + first)
            if HAS_INT8 and coding.int8:
                bound_tile(tile, terms, panel, panel_terms, coding, bounds)
            else:
                bound_tile(
                    retyped(tile, np.float32), terms, retyped(panel, np.float32), panel_terms, coding, bounds
                )
    return ahead


@inline
def _finish_slab(count: int, scratch: Scratch) -> None:
    state = named_rows(State, scratch.state, BLOCK)
    for r in range(0, count, LANES):
        least = minimum(load(state.slab_bound, r, LANES), load(state.least_bound, r, LANES))
        store(state.least_bound, r, least)


@inline
def _finish_block(block: Block, centroids: PackedCentroids, out: Assignment, scratch: Scratch) -> int:
    """Writes the block's distances and new Hamerly bounds. Returns how many of its rows are undecided."""
    state = named_rows(State, scratch.state, BLOCK)
    unscale = 1 / (centroids.frame.scale * centroids.frame.scale)
    for r in range(0, block.size, LANES):
        unmeasured = load(state.least_bound, r, LANES) + load(state.square, r, LANES) * (1 - SLACK * SLACK)
        others = minimum(load(state.runner_up, r, LANES), unmeasured * unscale)
        skipped = load(state.lower_bound, r, LANES) - centroids.ranking.skipped_shifts[block.level]
        store(state.lower_bound, r, _rounded_down(minimum(skipped, sqrt(maximum(others, 0.0)))))
    undecided = 0
    for r in range(block.size):
        i = block.entries[r]
        out.distances[i] = state.distance[r]
        if state.distance[r] == UNDECIDED:
            undecided += 1
        else:
            out.lower_bounds[i] = state.lower_bound[r]
    return undecided


@inline
def _rounded_down(bounds: Vector) -> Vector:
    """`bounds`, lowered so that storing them as float32 cannot raise them."""
    bounds = minimum(bounds, 1e38)
    return if_less(1e-37, bounds, bounds * (1 - SLACK), 0.0)


@inline
def _give_up(entries: Pointer[int], count: int, out: Assignment, queues: Queues) -> None:
    """Leaves `count` rows undecided, and those that wait in the queues, which it empties."""
    for r in range(count):
        out.distances[entries[r]] = UNDECIDED
    for level in range(1, LEVELS):
        for r in range(queues.lengths[level]):
            out.distances[queues.entries[level * QUEUE_CAPACITY + r]] = UNDECIDED
        queues.lengths[level] = 0
