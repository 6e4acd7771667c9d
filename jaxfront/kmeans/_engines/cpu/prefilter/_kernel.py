"""Decides the rows whose two least bounds leave no doubt. `_packing` derives the bound."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._jit import inline, lean_kernel
from jaxfront._numba._pointers import (
    Pointer,
    advance,
    load,
    load_columns,
    load_float64,
    load_padded,
    named_rows,
    pointers,
    prefetch_to_l2,
    retyped,
    store,
)
from jaxfront._numba._simd import (
    Vector,
    at_most,
    bits_of,
    convert,
    if_less,
    lowest_bit,
    maximum,
    minimum,
    no_unrolling,
    splat,
    sqrt,
)
from jaxfront.kmeans._engines.cpu._hamerly import Block, Queues, levels_of, pop_block, push
from jaxfront.kmeans._engines.cpu._points import (
    HUGE,
    LANES,
    SLACK,
    TINY,
    Assignment,
    Rows,
    centre_row,
    factor_of,
    point_width,
    squared_distance,
)
from jaxfront.kmeans._engines.cpu._products import HAS_INT8, PANEL, TILE, multiply_add, tile_products
from jaxfront.kmeans._engines.cpu.prefilter._packing import CODE_NORM, TiledCentroids

_BLOCK = 64  # Whole panels on any CPU, and a bit for each row in an integer.
_INFINITY_BITS = 0x7F800000
_ROUNDER = 1.5 * 2**23  # Adding it to a float32 leaves the nearest integer in the last bits.


class _Distances(NamedTuple):
    """What is known in float64 of each row in a block, as the rows of one table."""

    nearest: Pointer[float]  # The squared distance to the nearest centroid so far.
    others: Pointer[float]  # A lower bound on that to any other.
    factor: Pointer[float]


class _Bounds(NamedTuple):
    """The same in float32 and in the frame's scale. The last two are of one panel, for 16-bit codes."""

    least: Pointer[float]
    second: Pointer[float]
    square: Pointer[float]  # |x|^2.
    lower_bound: Pointer[float]  # Hamerly's, not scaled.
    kept_square: Pointer[float]
    step: Pointer[float]


class PrefilterScratch(NamedTuple):
    """One thread's room for a block of rows."""

    floats: NDArray[np.float32]  # A panel's centred rows.
    panel: NDArray[np.float32]  # Their transpose, after a row of biases.
    distances: NDArray[np.float64]
    bounds: NDArray[np.float32]
    choices: NDArray[np.int32]  # Each row's level, and later the centroid of its least bound.
    queues: Queues

    @classmethod
    def allocate(cls, columns: int) -> "PrefilterScratch":
        width = point_width(columns)
        return cls(
            floats=aligned_zeros((PANEL, width), np.float32),
            panel=aligned_zeros((1 + width, PANEL), np.float32),
            distances=aligned_zeros((len(_Distances._fields), _BLOCK), np.float64),
            bounds=aligned_zeros((len(_Bounds._fields), _BLOCK), np.float32),
            choices=aligned_zeros((_BLOCK,), np.int32),
            queues=Queues.empty(),
        )


@lean_kernel
def prefilter_rows(
    rows: Rows,
    start: int,
    stop: int,
    centroids: TiledCentroids,
    out: Assignment,
    scratch: PrefilterScratch,
    undecided: NDArray[np.intp],
) -> int:
    """Labels `rows[start:stop]`, but for those that it lists in `undecided`, and returns their number."""
    no_unrolling()
    rows = pointers(rows)
    centroids = pointers(centroids)
    out = pointers(out)
    scratch = pointers(scratch)
    undecided = pointers(undecided)
    queued = start
    listed = 0
    while True:
        block = pop_block(scratch.queues, _BLOCK if queued < stop else 1, _BLOCK)
        if not block.size:
            if queued == stop:
                return listed
            count = minimum(stop - queued, _BLOCK)
            _measure_hints(rows, queued, count, centroids, out, scratch)
            _enqueue(queued, count, centroids, out, scratch)
            queued += count
            continue
        ahead = queued * rows.columns
        end = ahead + _BLOCK * rows.columns
        prefix = centroids.ranking.prefixes[block.level]
        for first in range(0, block.size, PANEL):
            _centre_panel(rows, block, first, centroids, out, scratch)
            _encode_panel(first, rows.columns, rows.width, centroids, scratch)
            ahead = _bound_panel(first, prefix, centroids, scratch, rows.values, ahead, end)
        _measure_rivals(rows, block, _find_rivals(block, centroids, out, scratch), centroids, out, scratch)
        listed += _finish_block(block, out, scratch, advance(undecided, listed))


@inline
def _measure_hints(
    rows: Rows, first: int, count: int, centroids: TiledCentroids, out: Assignment, scratch: PrefilterScratch
) -> None:
    """Measures `count` rows, from `first` on, against their previous centroids."""
    factors = named_rows(_Distances, scratch.distances, _BLOCK).factor
    for i in range(first, first + count):
        hint = out.hints[i]
        factors[i - first] = factor = factor_of(rows, i)
        distance = math.inf
        if hint >= 0:
            distance = squared_distance(rows, i, factor, advance(centroids.points, hint * rows.width))
        out.labels[i] = hint
        out.distances[i] = distance


@inline
def _enqueue(
    first: int, count: int, centroids: TiledCentroids, out: Assignment, scratch: PrefilterScratch
) -> None:
    """Queues the measured rows, and lowers their Hamerly bounds by the shifts that their levels skip."""
    factors = named_rows(_Distances, scratch.distances, _BLOCK).factor
    lowered = named_rows(_Bounds, scratch.bounds, _BLOCK).lower_bound
    for r in range(0, count, LANES):
        distances = load_float64(out.distances, first + r, first + count, LANES)
        lower_bounds = load_float64(out.lower_bounds, first + r, first + count, LANES)
        levels, skipped = levels_of(distances, lower_bounds, centroids.ranking.skipped_shifts)
        store(scratch.choices, r, convert(levels, np.int32))
        store(lowered, r, _rounded_down(lower_bounds - skipped))
    scratch.queues.lengths[0] = 0  # Pushing to the queue that nothing reads is quicker than a branch.
    for r in range(count):
        out.lower_bounds[first + r] = lowered[r]
        push(scratch.queues, scratch.choices[r], first + r, factors[r])


@inline
def _rounded_down(bounds: Vector) -> Vector:
    """float64 `bounds` as float32 that are no higher."""
    return convert(maximum(minimum(bounds, 1e38) * (1 - SLACK) - 1e-37, 0.0), np.float32)


@inline
def _centre_panel(
    rows: Rows,
    block: Block,
    first: int,
    centroids: TiledCentroids,
    out: Assignment,
    scratch: PrefilterScratch,
) -> None:
    """Writes a panel of the block's rows, from `first` on, in the centroids' frame."""
    nearest = named_rows(_Distances, scratch.distances, _BLOCK).nearest
    for r in range(first, minimum(first + PANEL, block.size)):
        i = block.entries[r]
        x = advance(scratch.floats, (r - first) * rows.width)
        nearest[r] = out.distances[i]
        if centroids.centres_in_float32:
            row = retyped(advance(rows.values, i * rows.columns), np.float32)
            for j in range(0, rows.columns, LANES):
                gap = load_padded(row, j, rows.columns, LANES) - load(centroids.float32_centre, j, LANES)
                store(x, j, gap * centroids.frame.scale)
        elif centre_row(rows, i, block.factors[r], centroids.frame, x) < 0:
            x[0] = math.inf  # Its square then leaves the row undecided.


@inline
def _encode_panel(
    first: int, columns: int, width: int, centroids: TiledCentroids, scratch: PrefilterScratch
) -> None:
    """Transposes the centred rows into the panel. For int16, each two columns then become one of codes."""
    bounds = named_rows(_Bounds, scratch.bounds, _BLOCK)
    panel = scratch.panel
    squares = splat(np.float32(0), PANEL)
    for j in range(0, columns, 4):
        a, b, c, d = load_columns(scratch.floats, j, width, PANEL)
        store(panel, (j + 1) * PANEL, a)
        store(panel, (j + 2) * PANEL, b)
        store(panel, (j + 3) * PANEL, c)
        store(panel, (j + 4) * PANEL, d)
        squares = squares + multiply_add(a * a, b, b) + multiply_add(c * c, d, d)
    store(bounds.square, first, squares)
    store(bounds.kept_square if centroids.int16 else panel, 0, squares * centroids.kept_share)
    if HAS_INT8 and centroids.int16:
        words = retyped(panel, np.int32)
        steps = multiply_add(splat(np.float32(TINY), PANEL), sqrt(squares), 1 / CODE_NORM)
        inverse = 1.0 / steps
        rounder = splat(np.float32(_ROUNDER), PANEL)
        for j in range(0, columns, 2):
            low = bits_of(multiply_add(rounder, load(panel, (j + 1) * PANEL, PANEL), inverse))
            high = bits_of(multiply_add(rounder, load(panel, (j + 2) * PANEL, PANEL), inverse))
            store(words, (j // 2 + 1) * PANEL, low & 0xFFFF | high * 0x10000)
        store(bounds.step, 0, steps)
        store(words, 0, splat(np.int32(centroids.bias), PANEL))


@inline
def _bound_panel(
    first: int,
    prefix: int,
    centroids: TiledCentroids,
    scratch: PrefilterScratch,
    values: Pointer[float],
    ahead: int,
    end: int,
) -> int:
    """Finds the panel's two least bounds among a `prefix` of the centroids. This is the matrix product.

    Meanwhile it prefetches some of `values[ahead:end]`, the next rows, and returns how far it came.
    """
    bounds = named_rows(_Bounds, scratch.bounds, _BLOCK)
    mask = splat(np.int32(~centroids.place_mask), PANEL)
    least = second = splat(np.int32(_INFINITY_BITS), PANEL)
    for place in range(0, prefix, TILE):
        if ahead < end:
            for line in range(4):
                prefetch_to_l2(values, ahead + line * 16)
            ahead += 64
        tile = advance(centroids.tiles, place * centroids.words)
        if HAS_INT8 and centroids.int16:
            codes = retyped(scratch.panel, np.uint32)
            q0, q1, q2, q3, q4, q5 = tile_products(retyped(tile, np.uint32), centroids.words, codes)
            steps = advance(centroids.steps, place)
            p0, p1 = _decoded(q0, steps[0], bounds), _decoded(q1, steps[1], bounds)
            p2, p3 = _decoded(q2, steps[2], bounds), _decoded(q3, steps[3], bounds)
            p4, p5 = _decoded(q4, steps[4], bounds), _decoded(q5, steps[5], bounds)
        else:
            p0, p1, p2, p3, p4, p5 = tile_products(tile, centroids.words, scratch.panel)
        offsets = advance(centroids.offsets, place)
        least, second = _two_least(least, second, p0 + offsets[0], mask, place)
        least, second = _two_least(least, second, p1 + offsets[1], mask, place + 1)
        least, second = _two_least(least, second, p2 + offsets[2], mask, place + 2)
        least, second = _two_least(least, second, p3 + offsets[3], mask, place + 3)
        least, second = _two_least(least, second, p4 + offsets[4], mask, place + 4)
        least, second = _two_least(least, second, p5 + offsets[5], mask, place + 5)
    store(retyped(bounds.least, np.int32), first, least & mask)
    store(retyped(bounds.second, np.int32), first, second & mask)
    store(scratch.choices, first, least - (least & mask))
    return ahead


@inline
def _decoded(products: Vector, step: float, bounds: _Bounds) -> Vector:
    """What the float32 tile would sum, from the products of codes and a centroid's step."""
    scaled = convert(products, np.float32) * step
    return multiply_add(load(bounds.kept_square, 0, PANEL), scaled, load(bounds.step, 0, PANEL))


@inline
def _two_least(
    least: Vector, second: Vector, bounds: Vector, mask: Vector, place: int
) -> tuple[Vector, Vector]:
    """The least two of three. The bits of a centroid's `bounds` beyond the `mask` become its `place`."""
    key = bits_of(bounds) & mask | place
    return minimum(least, key), minimum(second, maximum(least, key))


@inline
def _find_rivals(block: Block, centroids: TiledCentroids, out: Assignment, scratch: PrefilterScratch) -> int:
    """A bit for each row whose least bound is of another centroid than its own, and does not rule it out."""
    bounds = named_rows(_Bounds, scratch.bounds, _BLOCK)
    distances = named_rows(_Distances, scratch.distances, _BLOCK)
    unscale = 1 / (centroids.frame.scale * centroids.frame.scale)
    near = 0
    for r in range(0, block.size, LANES):
        least = convert(load(bounds.least, r, LANES), np.float64) * unscale
        second = convert(load(bounds.second, r, LANES), np.float64) * unscale
        nearest = load(distances.nearest, r, LANES)
        near |= at_most(least, nearest) << r
        store(distances.others, r, minimum(second, if_less(nearest, least, least, math.inf)))
    foreign = 0
    for r in range(block.size):
        scratch.choices[r] = centroid = centroids.ranking.order[scratch.choices[r]]
        foreign |= (centroid != out.hints[block.entries[r]]) << r
    return near & foreign


@inline
def _measure_rivals(
    rows: Rows,
    block: Block,
    rivals: int,
    centroids: TiledCentroids,
    out: Assignment,
    scratch: PrefilterScratch,
) -> None:
    """Measures each row that has a bit in `rivals` against the centroid of its least bound."""
    distances = named_rows(_Distances, scratch.distances, _BLOCK)
    while rivals:
        r = lowest_bit(rivals)
        rivals &= rivals - 1
        i = block.entries[r]
        centroid = scratch.choices[r]
        own = distances.nearest[r]
        rival = squared_distance(rows, i, block.factors[r], advance(centroids.points, centroid * rows.width))
        out.labels[i] += (rival < own) * (centroid - out.labels[i])  # A branch would often be mispredicted.
        out.distances[i] = distances.nearest[r] = minimum(rival, own)
        distances.others[r] = minimum(maximum(rival, own), distances.others[r])


@inline
def _finish_block(block: Block, out: Assignment, scratch: PrefilterScratch, undecided: Pointer[int]) -> int:
    """Writes the block's Hamerly bounds, lists the rows in doubt, ties too, and returns their number."""
    bounds = named_rows(_Bounds, scratch.bounds, _BLOCK)
    distances = named_rows(_Distances, scratch.distances, _BLOCK)
    decided = 0
    for r in range(0, block.size, LANES):
        others = load(distances.others, r, LANES)
        in_range = at_most(load(bounds.square, r, LANES), HUGE * HUGE)
        decided |= (in_range & ~at_most(others, load(distances.nearest, r, LANES))) << r
        store(bounds.lower_bound, r, _rounded_down(sqrt(maximum(others, 0.0))))
    for r in range(block.size):
        i = block.entries[r]
        out.lower_bounds[i] = minimum(bounds.lower_bound[r], out.lower_bounds[i])
    doubtful = ~decided & ~(-2 << (block.size - 1))  # A shift by 64 would be undefined.
    count = 0
    while doubtful:
        i = block.entries[lowest_bit(doubtful)]
        doubtful &= doubtful - 1
        out.lower_bounds[i] = 0
        undecided[count] = i
        count += 1
    return count
