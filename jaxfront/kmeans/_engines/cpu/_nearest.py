"""The nearest centroid of each row: bounds that rule most out, then float64 distances for the rest.

Only centroids that cannot win are skipped, so the answer is that of measuring them all, whichever screen ran
and whatever hints there were. Two kinds of bound rule a centroid out: `_screen`'s, for each pair of a row
and a centroid, and the row's floor, which `_floors` describes.
"""

import math
from typing import Any

import numpy as np

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._simd import (
    absolute,
    address,
    advance,
    at_most,
    keep_loops,
    lean_kernel,
    least,
    load,
    lowest_bit,
    maximum,
    minimum,
    part,
    prefetch,
    retyped,
    root,
    splat,
    store,
    where_less,
)
from jaxfront._numba._target import HAS_INT8
from jaxfront.kmeans._engines.cpu._floors import REACHES, Ranking, fullest, levels_of, new_queues
from jaxfront.kmeans._engines.cpu._points import LANES, each, factor_of, squared_distance
from jaxfront.kmeans._engines.cpu._screen import (
    BLOCK,
    PANEL,
    SLAB,
    SLACK,
    STRIDE,
    TERMS,
    TILE,
    TINY,
    Screen,
    centred,
    encode,
    interleave,
    tile,
)

# What is known of each row in a block. `_SECOND` is the least distance measured to a centroid that lost, and
# `_REST` the least bound of those not measured.
_SQUARE, _DISTANCE, _SECOND, _REST, _LOWEST, _FLOOR, _FIELDS = (BLOCK * field for field in range(7))
_QUEUE = 2 * BLOCK

UNSETTLED = -1.0
"""The distance of a row that a search left to a finer screen."""


@part
def _rounded_down(floor: float) -> float:
    """`floor`, lowered so that storing it as float32 cannot raise it."""
    floor = floor if floor < 1e38 else 1e38
    return floor * (1 - SLACK) if floor > 1e-37 else 0.0


@part
def _threshold(distance: float, scale: float, square: float) -> np.float32:
    """The largest bound of a centroid that may be within `distance`, rounded up and never infinite."""
    gap = distance * scale * scale - square
    gap += SLACK * (abs(gap) + SLACK * abs(square)) + TINY * TINY
    return np.float32(gap if gap < 1e38 else 1e38)


@part
def _least_bound(bounds: Any, count: int) -> np.float32:
    keep_loops()
    lowest, other = load(bounds, 0, PANEL), load(bounds, count - PANEL, PANEL)
    for j in range(PANEL, count - PANEL, 2 * PANEL):
        lowest, other = (
            minimum(lowest, load(bounds, j, PANEL)),
            minimum(other, load(bounds, j + PANEL, PANEL)),
        )
    return least(minimum(lowest, other))


@part
def _settle(
    row: Any,
    factor: float,
    columns: int,
    state: Any,
    scale: float,
    bounds: Any,
    count: int,
    order: Any,
    points: Any,
    found: Any,
    patience: int,
    label: Any,
) -> None:
    """Improves a row's `label` and `state` with the `count` centroids in `order`, given their bounds.

    With more than `patience` to measure, the row is left unsettled.
    """
    keep_loops()
    width, distance = columns + -columns % LANES, state[_DISTANCE]
    # The first round takes the most promising centroid, which makes the second round's threshold tight.
    threshold, rest = _threshold(distance, scale, state[_SQUARE]), np.float32(state[_LOWEST])
    limit = rest
    while rest <= threshold:
        limits, lowest, candidates = splat(limit, PANEL), splat(np.float32(math.inf), PANEL), 0
        for j in range(0, count, PANEL):
            values = load(bounds, j, PANEL)
            lanes = at_most(values, limits)
            if lanes:
                values = where_less(limits, values, values)
                while lanes:
                    found[candidates] = j + lowest_bit(lanes)
                    candidates, lanes = candidates + 1, lanes & (lanes - 1)
            lowest = minimum(lowest, values)
        if candidates > patience:
            state[_DISTANCE] = UNSETTLED
            return
        rest = least(lowest)
        for c in range(candidates):
            at = found[c]
            if bounds[at] > threshold:
                rest = bounds[at] if bounds[at] < rest else rest
                continue
            bounds[at], centroid = math.inf, order[at]
            square = squared_distance(row, factor, columns, advance(points, centroid * width))
            if square < distance or (square == distance and centroid < label[0]):
                label[0], distance, square = centroid, square, distance
                threshold = _threshold(distance, scale, state[_SQUARE])
            state[_SECOND] = square if square < state[_SECOND] else state[_SECOND]
        limit = threshold
    state[_DISTANCE], state[_LOWEST] = distance, rest


@part
def _doubtful(state: Any, count: int, scale: float) -> int:
    """A bit for each row whose least bound may be within its threshold. It errs upward of `_threshold`."""
    keep_loops()
    rows = 0
    for r in range(0, count, LANES):
        square = load(state, _SQUARE + r, LANES)
        reach = load(state, _DISTANCE + r, LANES) * each(scale) * each(scale)
        gap = reach - square + each(2 * SLACK) * (reach + absolute(square)) + each(2 * TINY * TINY)
        rows |= at_most(load(state, _LOWEST + r, LANES), minimum(gap, each(math.inf))) << r
    return rows & ((1 << count) - 1)


@lean_kernel
def _search(
    rows: Any,
    entries: Any,
    cosine: bool,
    points: Any,
    centre: Any,
    scale: float,
    stretch: int,
    used: int,
    span: int,
    panels: Any,
    panel_terms: Any,
    order: Any,
    places: Any,
    reaches: Any,
    drifts: Any,
    floats: Any,
    codes: Any,
    tiles: Any,
    terms: Any,
    states: Any,
    bounds: Any,
    found: Any,
    queues: Any,
    queued: Any,
    factors: Any,
    patience: int,
    hints: Any,
    floors: Any,
    labels: Any,
    distances: Any,
) -> np.intp:
    """Labels `rows[entries]`, and returns how many it left unsettled. It stops early if most are.

    It writes only those rows' `floors`, `labels` and `distances`, and scratch of the calling thread. Each
    stage has a loop of its own over a block of rows, so that one row's latency hides behind the others.
    """
    keep_loops()
    n, (_, columns), (_, width), (_, panel_words, _) = len(entries), rows.shape, points.shape, panels.shape
    # Pointers compile faster than arrays, and are indexed with no check for a negative index.
    data, centroids, state = address(rows), address(points), address(states)
    entries, centre, panels, panel_terms = (
        address(entries),
        address(centre),
        address(panels),
        address(panel_terms),
    )
    order, places, reaches, drifts = address(order), address(places), address(reaches), address(drifts)
    floats, codes, tiles, terms = address(floats), address(codes), address(tiles), address(terms)
    bounds, found, queues, queued = address(bounds), address(found), address(queues), address(queued)
    factors, hints, floors, labels = address(factors), address(hints), address(floors), address(labels)
    distances = address(distances)
    unsettled = screened = taken = np.intp(0)
    level: int | np.intp
    for level in range(REACHES):
        queued[level] = 0
    while True:
        level = fullest(queued)

        # Measure more rows against their own centroids, and queue them.
        if queued[level] < BLOCK and taken < n:
            count = n - taken if n - taken < BLOCK else BLOCK
            for r in range(count):
                i = entries[taken + r]
                row, distance = advance(data, i * columns), math.inf
                factors[r] = factor_of(row, columns, cosine)
                if hints[i] >= 0:
                    own = advance(centroids, hints[i] * width)
                    distance = squared_distance(row, factors[r], columns, own)
                labels[i] = hints[i] if hints[i] > 0 else 0
                distances[i], state[_DISTANCE + r], state[_FLOOR + r] = distance, distance, floors[i]
            for r in range(0, count, LANES):
                levels, _ = levels_of(
                    load(state, _DISTANCE + r, LANES), load(state, _FLOOR + r, LANES), drifts
                )
                store(state, _LOWEST + r, levels)
            for r in range(count):
                i, level = entries[taken + r], np.intp(state[_LOWEST + r])
                if level:
                    place = queued[level]
                    queued[level], queues[level * _QUEUE + place], factors[level * _QUEUE + place] = (
                        place + 1,
                        i,
                        factors[r],
                    )
                else:
                    floors[i] = _rounded_down(floors[i] - drifts[0])
            taken += count
            continue

        count, reach = queued[level] if queued[level] < BLOCK else BLOCK, reaches[level]
        if not count:
            return unsettled
        queued[level] -= count
        block = advance(queues, level * _QUEUE + queued[level])
        factor = advance(factors, level * _QUEUE + queued[level])
        for r in range(count):
            row, x = advance(data, block[r] * columns), advance(floats, r * width)
            state[_SQUARE + r] = centred(row, factor[r], columns, centre, scale, x)
            state[_DISTANCE + r], state[_SECOND + r], state[_REST + r] = (
                distances[block[r]],
                math.inf,
                math.inf,
            )
        encode(floats, advance(state, _SQUARE), count, width, stretch, codes, terms)
        words = retyped(codes, np.int32) if stretch else retyped(floats, np.int32)
        interleave(words, count, width // 4 if stretch else width, used, tiles)

        ahead = entries[taken if taken < n else n - 1] * columns
        end = ahead + BLOCK * columns
        for start in range(0, reach, SLAB):
            size = reach - start if reach - start < SLAB else SLAB
            for first in range(0, size, PANEL):
                panel = advance(panels, (start + first) * panel_words)
                term = advance(panel_terms, (start + first) * TERMS)
                for r in range(0, count, TILE):
                    if ahead < end:  # The next rows arrive from memory behind the arithmetic.
                        for line in range(4):
                            prefetch(data, ahead + line * 16)
                        ahead += 64
                    coded, row_terms = advance(tiles, r * used), advance(terms, r)
                    bound = advance(bounds, r * STRIDE + first)
                    if HAS_INT8 and stretch:
                        tile(coded, row_terms, used, span, panel, term, bound)
                    else:
                        x, values = retyped(coded, np.float32), retyped(panel, np.float32)
                        tile(x, row_terms, used, used, values, term, bound)
            for r in range(count):  # A row's own centroid has been measured. Column SLAB is spare.
                place = places[hints[block[r]]] - start if hints[block[r]] >= 0 else SLAB
                bounds[r * STRIDE + (place if 0 <= place < size else SLAB)] = math.inf
            for r in range(count):
                state[_LOWEST + r] = _least_bound(advance(bounds, r * STRIDE), size)
            doubtful = _doubtful(state, count, scale)
            while doubtful:
                r, doubtful = lowest_bit(doubtful), doubtful & (doubtful - 1)
                if state[_DISTANCE + r] != UNSETTLED:
                    _settle(
                        advance(data, block[r] * columns),
                        factor[r],
                        columns,
                        advance(state, r),
                        scale,
                        advance(bounds, r * STRIDE),
                        size,
                        advance(order, start),
                        centroids,
                        found,
                        patience,
                        advance(labels, block[r]),
                    )
            for r in range(0, count, LANES):
                store(
                    state, _REST + r, minimum(load(state, _LOWEST + r, LANES), load(state, _REST + r, LANES))
                )

        for r in range(0, count, LANES):
            rest = load(state, _REST + r, LANES) + load(state, _SQUARE + r, LANES) * each(1 - SLACK * SLACK)
            rest = minimum(load(state, _SECOND + r, LANES), rest * each(1 / (scale * scale)))
            store(state, _FLOOR + r, root(maximum(rest, each(0.0))))
        for r in range(count):
            i = block[r]
            distances[i], floor, skipped = state[_DISTANCE + r], state[_FLOOR + r], floors[i] - drifts[level]
            if distances[i] == UNSETTLED:
                unsettled += 1
            else:
                floors[i] = _rounded_down(skipped if skipped < floor else floor)
        screened += count
        if 2 * unsettled > screened + BLOCK:
            for level in range(REACHES):
                for r in range(queued[level]):
                    distances[queues[level * _QUEUE + r]] = UNSETTLED
            for later in range(taken, n):
                distances[entries[later]] = UNSETTLED
            return unsettled


class Scratch:
    """One thread's room for a block of rows."""

    def __init__(self, columns: int) -> None:
        shape = (BLOCK, columns + -columns % LANES)
        self._arrays = (  # As `_search` takes them, from `floats` to `factors`.
            aligned_zeros(shape, np.float32),
            aligned_zeros(shape, np.uint8),
            aligned_zeros(shape, np.int32),
            aligned_zeros((TERMS, BLOCK), np.float32),
            aligned_zeros((_FIELDS,), np.float64),
            aligned_zeros((BLOCK, STRIDE), np.float32),
            np.zeros(SLAB, np.int32),
            *new_queues(_QUEUE),
        )

    def search(
        self,
        rows: np.ndarray,
        entries: np.ndarray,
        cosine: bool,
        screen: Screen,
        ranking: Ranking,
        patience: int,
        results: tuple[np.ndarray, ...],
    ) -> bool:
        """Searches `rows[entries]`, with (hints, floors, labels, distances). Returns whether all settled."""
        given = (*vars(screen).values(), *vars(ranking).values())
        return not _search(rows, entries, cosine, *given, *self._arrays, patience, *results)
