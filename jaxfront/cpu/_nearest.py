"""The nearest centroid of each row: bounds that rule most out, then float64 distances for the rest.

Only centroids that cannot win are skipped, so the answer is that of measuring them all, whichever screen ran
and whatever hints there were. Two kinds of bound rule a centroid out:

- The screen's, for each pair of a row and a centroid.
- The row's floor (Hamerly, 2010): a lower bound, from the previous search, on its distance to every centroid
  but its own. A centroid has come no nearer than it has moved. Centroids are packed by falling move, so a row
  needs only the first few panels, or none. Rows wait in one queue for each such reach until a block is full.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxfront.cpu._aligned import aligned_zeros
from jaxfront.cpu._jit import kernel
from jaxfront.cpu._points import LANES, factor_of, squared_distance
from jaxfront.cpu._screen import PANEL, SLAB, SLACK, STRIDE, TERMS, TILE, TINY, Screen, centred, encode, tile
from jaxfront.cpu._simd import (
    HAS_INT8,
    above,
    address,
    advance,
    at_most,
    least,
    load,
    lowest_bit,
    minimum,
    part,
    prefetch,
    retyped,
    splat,
)

_BLOCK = 8 * TILE
_REACHES = 7  # No panel, 1/32 of them, 1/16, ... and all.
# A row may skip centroids that moved by less than this share of its lead. The rest is for later searches.
_SPENT = 0.75
_FACTOR, _SQUARE, _SECOND, _REST, _STATE = range(5)

UNSETTLED = -1.0
"""The distance of a row that a search left to a finer screen."""


@part
def _threshold(distance: float, scale: float, square: float) -> np.float32:
    """The largest bound of a centroid that may be within `distance`, rounded up and never infinite."""
    gap = distance * scale * scale - square
    gap += SLACK * (abs(gap) + SLACK * abs(square)) + TINY * TINY
    return np.float32(gap if gap < 1e38 else 1e38)


@part
def _rounded_down(floor: float) -> float:
    """`floor`, lowered so that storing it as float32 cannot raise it."""
    floor = floor if floor < 1e38 else 1e38
    return floor * (1 - SLACK) if floor > 1e-37 else 0.0


@part
def _settle(
    row: Any,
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
    distance: Any,
) -> None:
    """Improves a row's `label` and `distance` with the `count` centroids in `order`, given their bounds.

    The losers lower the state: its second distance if they were measured, and else its least bound. With more
    than `patience` to measure, the row is left unsettled.
    """
    lowest = load(bounds, 0, PANEL)
    for j in range(PANEL, count, PANEL):
        lowest = minimum(lowest, load(bounds, j, PANEL))
    rest, width = least(lowest), columns + -columns % LANES
    # The first round takes the most promising centroid, which makes the second round's threshold tight.
    threshold, limit = _threshold(distance[0], scale, state[_SQUARE]), rest
    while rest <= threshold:
        limits, lowest, candidates = splat(limit, PANEL), splat(np.float32(math.inf), PANEL), 0
        for j in range(0, count, PANEL):
            values = load(bounds, j, PANEL)
            lanes = at_most(values, limits)
            if lanes:
                values = above(values, limits)
                while lanes:
                    found[candidates] = j + lowest_bit(lanes)
                    candidates, lanes = candidates + 1, lanes & (lanes - 1)
            lowest = minimum(lowest, values)
        if candidates > patience:
            distance[0] = UNSETTLED
            return
        rest = least(lowest)
        for c in range(candidates):
            at = found[c]
            if bounds[at] > threshold:
                rest = bounds[at] if bounds[at] < rest else rest
                continue
            bounds[at], centroid = math.inf, order[at]
            square = squared_distance(row, state[_FACTOR], columns, advance(points, centroid * width))
            if square < distance[0] or (square == distance[0] and centroid < label[0]):
                label[0], distance[0], square = centroid, square, distance[0]
                threshold = _threshold(distance[0], scale, state[_SQUARE])
            state[_SECOND] = square if square < state[_SECOND] else state[_SECOND]
        limit = threshold
    state[_REST] = rest if rest < state[_REST] else state[_REST]


@kernel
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
    terms: Any,
    squares: Any,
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
) -> int:
    """Labels `rows[entries]`, and returns how many it left unsettled. It stops early if most are.

    It writes only those rows' `floors`, `labels` and `distances`, and scratch of the calling thread.
    """
    n, columns, width = len(entries), rows.shape[1], points.shape[1]
    data, centroids, panel_words = address(rows), address(points), panels.shape[1]
    unsettled = screened = 0
    for level in range(_REACHES):
        queued[level] = 0
    for turn in range(n + _REACHES):
        level = turn - n
        if turn < n:
            i = entries[turn]
            row, level = advance(data, i * columns), _REACHES - 1
            factor, distance = factor_of(row, columns, cosine), math.inf
            if hints[i] >= 0:
                distance = squared_distance(row, factor, columns, advance(centroids, hints[i] * width))
                lead = (floors[i] - math.sqrt(distance) * (1 + SLACK)) * _SPENT
                for shorter in range(_REACHES - 2, -1, -1):
                    level = shorter if drifts[shorter] < lead else level
            labels[i], distances[i] = hints[i] if hints[i] > 0 else 0, distance
            if not level:
                floors[i] = _rounded_down(floors[i] - drifts[0])
                continue
            queues[level, queued[level]], factors[level, queued[level]] = i, factor
            queued[level] += 1
            if queued[level] < _BLOCK:
                continue
        count, reach, queued[level] = queued[level], reaches[level], 0
        if not count:
            continue

        for r in range(count):
            row, x = advance(data, queues[level, r] * columns), advance(address(floats), r * width)
            squares[r] = centred(row, factors[level, r], columns, address(centre), scale, x)
            states[r, _FACTOR], states[r, _SQUARE] = factors[level, r], squares[r]
            states[r, _SECOND] = states[r, _REST] = math.inf
        encode(address(floats), address(squares), count, width, stretch, address(codes), address(terms))
        ahead = (queues[level, count - 1] + 1) * columns
        end = ahead + _BLOCK * columns
        for start in range(0, reach, SLAB):
            stop = reach if reach - start < SLAB else start + SLAB
            for first in range(start, stop, PANEL):
                panel = advance(address(panels), first * panel_words)
                term = advance(address(panel_terms), first * TERMS)
                for r in range(0, count, TILE):
                    if ahead < end:  # The next block arrives from memory behind the arithmetic.
                        for line in range(4):
                            prefetch(data, ahead + line * 16)
                        ahead += 64
                    row_terms = advance(address(terms), r * TERMS)
                    bound = advance(address(bounds), r * STRIDE + first - start)
                    if HAS_INT8 and stretch:
                        words = retyped(advance(address(codes), r * width), np.int32)
                        tile(words, row_terms, width // 4, used, span, panel, term, bound)
                    else:
                        x, values = advance(address(floats), r * width), retyped(panel, np.float32)
                        tile(x, row_terms, width, used, span, values, term, bound)
            for r in range(count):
                i, bound = queues[level, r], advance(address(bounds), r * STRIDE)
                if distances[i] == UNSETTLED:
                    continue
                if hints[i] >= 0 and start <= places[hints[i]] < stop:
                    bound[places[hints[i]] - start] = math.inf  # It has been measured.
                _settle(
                    advance(data, i * columns),
                    columns,
                    advance(address(states), r * _STATE),
                    scale,
                    bound,
                    stop - start,
                    advance(address(order), start),
                    centroids,
                    address(found),
                    patience,
                    advance(address(labels), i),
                    advance(address(distances), i),
                )

        per_square = 1 / (scale * scale)
        for r in range(count):
            i = queues[level, r]
            if distances[i] == UNSETTLED:
                unsettled += 1
                continue
            rest = (states[r, _REST] + squares[r] * (1 - SLACK * SLACK)) * per_square
            rest = states[r, _SECOND] if states[r, _SECOND] < rest else rest
            floor, skipped = math.sqrt(rest if rest > 0 else 0.0), floors[i] - drifts[level]
            floors[i] = _rounded_down(skipped if skipped < floor else floor)
        screened += count
        if 2 * unsettled > screened + _BLOCK:
            for level in range(_REACHES):
                for r in range(queued[level]):
                    distances[queues[level, r]] = UNSETTLED
            for later in range(turn + 1, n):
                distances[entries[later]] = UNSETTLED
            break
    return unsettled


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Centroids by falling move.

    Attributes:
      order, places: The centroid at each place, and the place of each centroid.
      reaches: The number of places that each queue's rows are screened against.
      drifts: The largest move beyond each reach, rounded up, or minus infinity where no centroid is left.
    """

    order: np.ndarray
    places: np.ndarray
    reaches: np.ndarray
    drifts: np.ndarray

    @classmethod
    def of(cls, k: int, moves: np.ndarray | None) -> "Ranking":
        """`moves` bounds how far each point has moved since the floors were found. None is any distance."""
        moves = np.full(k, np.inf) if moves is None else moves * (1 + SLACK)
        order = np.argsort(-moves, kind="stable").astype(np.int32)
        places = np.empty_like(order)
        places[order] = np.arange(k)
        panels = -(-k // PANEL)
        reaches = PANEL * np.array([0, *(-(-panels // 2**i) for i in reversed(range(_REACHES - 1)))])
        drifts = np.append(moves[order], -np.inf)[np.minimum(reaches, k)]
        drifts[:-1][reaches[:-1] >= k] = np.inf  # One queue is enough for the rows that need every panel.
        return cls(order, places, reaches, drifts)


class Scratch:
    """One thread's room for a block of rows."""

    def __init__(self, columns: int) -> None:
        shape = (_BLOCK, columns + -columns % LANES)
        self._arrays = (  # As `_search` takes them, from `floats` to `factors`.
            aligned_zeros(shape, np.float32),
            aligned_zeros(shape, np.uint8),
            np.zeros((_BLOCK, TERMS), np.float32),
            np.zeros(_BLOCK),
            np.zeros((_BLOCK, _STATE)),
            aligned_zeros((_BLOCK, STRIDE), np.float32),
            np.zeros(SLAB, np.int32),
            np.zeros((_REACHES, _BLOCK), np.intp),
            np.zeros(_REACHES, np.intp),
            np.zeros((_REACHES, _BLOCK)),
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
