"""A first search for few centroids or few columns, where the work around a product outweighs the product.

Each lane of a vector holds a row, so nothing is summed across lanes and no bound is stored. A row keeps only
its two least bounds. If the centroid of the least, measured in float64, is nearer than the other bound, the
row is settled. The few that are not go on to `_nearest`. Both skip centroids as `_floors` describes.

The bound. With x and c centred, scaled and rounded to float32, the tile adds up |x|^2 - 2 x.c + |c|^2. Each
of its d + 1 additions loses at most 2^-24 (|x| + |c|)^2 <= 2^-23 (|x|^2 + |c|^2), and with the inputs, the
products and |x|^2 itself the loss is under 4 (d + 4) 2^-24 (|x|^2 + |c|^2). That share of both squares is
left out, and `TINY` for what underflows.

On x86 the product is twice as fast in 16 bits. Then x = step_x * u with |u| <= L, and u is rounded to q, by
h = 0.51 sqrt(d) at most, as is c's v. So u.v <= q_x.q_c + 2 h L + h^2, and the sums start from that bias.

Positive floats are ordered as their bits are, so a bound's last bits give way to its centroid's place, which
can only lower it, and an integer minimum finds both. Any negative bound counts as zero.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._products import multiply_add
from jaxfront._numba._simd import (
    address,
    advance,
    at_most,
    bits_of,
    convert,
    keep_loops,
    lean_kernel,
    load,
    load_some,
    load_wide,
    lowest_bit,
    maximum,
    minimum,
    part,
    prefetch,
    retyped,
    root,
    splat,
    store,
    transpose,
    where_less,
)
from jaxfront._numba._target import HAS_INT8
from jaxfront.kmeans._engines.cpu._floors import REACHES, Ranking, fullest, levels_of, new_queues
from jaxfront.kmeans._engines.cpu._points import LANES, each, factor_of, squared_distance
from jaxfront.kmeans._engines.cpu._screen import HUGE, PANEL, SLACK, TILE, TINY, Screen, centred, products

_BLOCK = 64  # Whole panels on any CPU, and a bit for each row in an integer.
_QUEUE = 2 * _BLOCK
_DISTANCE, _REST, _FLOOR, _FIELDS = (_BLOCK * field for field in range(4))
_LEAST, _SECOND, _SQUARE, _TODO, _TERMS, _, _WORDS = (_BLOCK * field for field in range(7))
_INFINITY = 0x7F800000
_CODE_NORM, _MOST_CODE_NORM = 32_000, 32_100  # L, as meant and as rounding can make it.
_ROUNDER = 1.5 * 2**23  # Adding it to a float32 leaves the nearest integer in the last bits.


@part
def _short(value: float) -> Any:
    return splat(np.float32(value), PANEL)


@part
def _storable(floors: Any) -> Any:
    """`floors`, lowered so that storing them as float32 cannot raise them."""
    return maximum(minimum(floors, each(1e38)) * each(1 - SLACK) - each(1e-37), each(0.0))


@part
def _code(panel: Any, columns: int, squares: Any) -> Any:
    """Replaces each two columns of a panel of rows by one of 16-bit codes, and returns the rows' steps."""
    keep_loops()
    steps = multiply_add(_short(TINY), root(squares), _short(1 / _CODE_NORM))
    inverse, low, shift = _short(1.0) / steps, splat(np.int32(0xFFFF), PANEL), splat(np.int32(1 << 16), PANEL)
    for j in range(0, columns, 2):
        even = bits_of(multiply_add(_short(_ROUNDER), load(panel, (j + 1) * PANEL, PANEL), inverse))
        odd = bits_of(multiply_add(_short(_ROUNDER), load(panel, (j + 2) * PANEL, PANEL), inverse))
        store(retyped(panel, np.int32), (j // 2 + 1) * PANEL, even & low | odd * shift)
    return steps


@part
def _decoded(codes: Any, step: float, row_terms: Any) -> Any:
    """What the float32 tile would sum, from a product of codes and the rows' steps and squares."""
    scaled = convert(codes, row_terms) * splat(step, PANEL)
    return multiply_add(load(row_terms, 0, PANEL), scaled, load(row_terms, PANEL, PANEL))


@part
def _two_least(sums: Any, offsets: Any, place: int, kept: Any, pair: Any) -> Any:
    """The least two of `pair` and a centroid's bounds, whose bits beyond `kept` become its `place`."""
    key = (bits_of(sums + splat(offsets[place], PANEL)) & kept) | splat(np.int32(place), PANEL)
    return minimum(pair[0], key), minimum(pair[1], maximum(pair[0], key))


@lean_kernel
def _sift(
    rows: Any,
    cosine: bool,
    points: Any,
    centre: Any,
    short_centre: Any,
    scale: float,
    kept_share: float,
    place_mask: int,
    bias: int,
    tiles: Any,
    steps: Any,
    offsets: Any,
    order: Any,
    reaches: Any,
    drifts: Any,
    floats: Any,
    panel: Any,
    state: Any,
    words: Any,
    queues: Any,
    queued: Any,
    factors: Any,
    hints: Any,
    floors: Any,
    labels: Any,
    distances: Any,
    left: Any,
) -> np.intp:
    """Labels `rows`, but for those that it lists in `left`, and returns how many those are.

    It writes only these rows' `floors`, `labels` and `distances`, and scratch of the calling thread.
    """
    keep_loops()
    (n, columns), (_, width), short = rows.shape, points.shape, len(short_centre) > 0
    data, points, centre, short_centre = (
        address(rows),
        address(points),
        address(centre),
        address(short_centre),
    )
    tiles, offsets, order, reaches = address(tiles), address(offsets), address(order), address(reaches)
    drifts, floats, panel, state = address(drifts), address(floats), address(panel), address(state)
    words, queues, queued, factors = address(words), address(queues), address(queued), address(factors)
    hints, floors, labels, distances = address(hints), address(floors), address(labels), address(distances)
    left, steps, values = address(left), address(steps), retyped(words, np.float32)
    row_terms, used = advance(values, _TERMS), (columns + 1) // 2 if bias else columns
    unsettled = taken = np.intp(0)
    level: int | np.intp
    for level in range(REACHES):
        queued[level] = 0
    while True:
        level = fullest(queued)

        # Measure more rows against their own centroids, and queue them. Nothing reads the first queue.
        if queued[level] < _BLOCK and taken < n:
            count, queued[0] = n - taken if n - taken < _BLOCK else _BLOCK, 0
            for i in range(taken, taken + count):
                row, distance, hint = advance(data, i * columns), math.inf, hints[i]
                state[_REST + i - taken] = scaling = factor_of(row, columns, cosine)
                if hint >= 0:
                    distance = squared_distance(row, scaling, columns, advance(points, hint * width))
                labels[i], distances[i] = hint, distance
            for r in range(0, count, LANES):
                floor = load_wide(floors, taken + r, n, LANES)
                levels, drift = levels_of(load_wide(distances, taken + r, n, LANES), floor, drifts)
                store(words, _TODO + r, convert(levels, words))
                store(values, r, convert(_storable(floor - drift), values))
            for r in range(count):
                level = words[_TODO + r]
                at, floors[taken + r] = level * _QUEUE + queued[level], values[r]
                queues[at], factors[at] = taken + r, state[_REST + r]
                queued[level] += 1
            taken += count
            continue

        count, reach = queued[level] if queued[level] < _BLOCK else _BLOCK, reaches[level]
        if not count:
            return unsettled
        queued[level] -= count
        block = advance(queues, level * _QUEUE + queued[level])
        factor = advance(factors, level * _QUEUE + queued[level])
        ahead, end = taken * columns, (taken + _BLOCK) * columns
        for first in range(0, count, PANEL):
            for r in range(first, first + PANEL if first + PANEL < count else count):
                row, x = advance(data, block[r] * columns), advance(floats, (r - first) * width)
                state[_DISTANCE + r] = distances[block[r]]
                if short:
                    for j in range(0, columns, LANES):
                        gap = load_some(retyped(row, np.float32), j, columns, LANES)
                        gap = gap - load(short_centre, j, LANES)
                        store(x, j, gap * splat(np.float32(scale), LANES))
                elif centred(row, factor[r], columns, centre, scale, x) < 0:
                    x[0] = math.inf
            squares = _short(0.0)
            for j in range(0, columns, 4):
                a, b, c, d = transpose(floats, j, width, PANEL)
                store(panel, (j + 1) * PANEL, a)
                store(panel, (j + 2) * PANEL, b)
                store(panel, (j + 3) * PANEL, c)
                store(panel, (j + 4) * PANEL, d)
                squares = squares + multiply_add(a * a, b, b) + multiply_add(c * c, d, d)
            store(values, _SQUARE + first, squares)
            store(row_terms if bias else panel, 0, squares * _short(kept_share))
            if HAS_INT8 and bias:
                store(row_terms, PANEL, _code(panel, columns, squares))
                store(retyped(panel, np.int32), 0, splat(np.int32(bias), PANEL))
            kept, none = splat(np.int32(~place_mask), PANEL), splat(np.int32(_INFINITY), PANEL)
            pair = none, none
            for place in range(0, reach, TILE):
                if ahead < end:  # The next rows arrive from memory behind the arithmetic.
                    for line in range(4):
                        prefetch(data, ahead + line * 16)
                    ahead += 64
                tile, step = advance(tiles, place * used), advance(steps, place)
                if HAS_INT8 and bias:
                    q0, q1, q2, q3, q4, q5 = products(
                        retyped(tile, np.uint32), used, retyped(panel, np.uint32)
                    )
                    p0, p1 = _decoded(q0, step[0], row_terms), _decoded(q1, step[1], row_terms)
                    p2, p3 = _decoded(q2, step[2], row_terms), _decoded(q3, step[3], row_terms)
                    p4, p5 = _decoded(q4, step[4], row_terms), _decoded(q5, step[5], row_terms)
                else:
                    p0, p1, p2, p3, p4, p5 = products(tile, used, panel)
                pair = _two_least(p0, offsets, place, kept, pair)
                pair = _two_least(p1, offsets, place + 1, kept, pair)
                pair = _two_least(p2, offsets, place + 2, kept, pair)
                pair = _two_least(p3, offsets, place + 3, kept, pair)
                pair = _two_least(p4, offsets, place + 4, kept, pair)
                pair = _two_least(p5, offsets, place + 5, kept, pair)
            store(words, _LEAST + first, pair[0] & kept)
            store(words, _SECOND + first, pair[1] & kept)
            store(words, _TODO + first, pair[0] - (pair[0] & kept))

        # The centroid of the least bound is measured, unless it is the row's own or is ruled out.
        near, unscale = 0, each(1 / (scale * scale))
        for r in range(0, count, LANES):
            least = load_wide(values, _LEAST + r, _WORDS, LANES) * unscale
            second = load_wide(values, _SECOND + r, _WORDS, LANES) * unscale
            own = load(state, _DISTANCE + r, LANES)
            near |= at_most(least, own) << r
            store(state, _REST + r, minimum(second, where_less(own, least, least)))
        rivals = 0
        for r in range(count):
            words[_TODO + r] = centroid = order[words[_TODO + r]]
            rivals |= (centroid != hints[block[r]]) << r
        rivals &= near
        while rivals:
            r, rivals = lowest_bit(rivals), rivals & (rivals - 1)
            i, centroid, distance = block[r], words[_TODO + r], state[_DISTANCE + r]
            row = advance(data, i * columns)
            square = squared_distance(row, factor[r], columns, advance(points, centroid * width))
            wins = square < distance  # A tie leaves the row unsettled.
            labels[i] += wins * (centroid - labels[i])
            distances[i] = state[_DISTANCE + r] = square if wins else distance
            lost = square if square > distance else distance
            state[_REST + r] = lost if lost < state[_REST + r] else state[_REST + r]

        sure = 0
        for r in range(0, count, LANES):
            rest, square = load(state, _REST + r, LANES), load_wide(values, _SQUARE + r, _WORDS, LANES)
            beaten = at_most(rest, load(state, _DISTANCE + r, LANES))
            sure |= (at_most(square, each(HUGE * HUGE)) & ~beaten) << r
            store(values, r, convert(_storable(root(maximum(rest, each(0.0)))), values))
        for r in range(count):
            i = block[r]
            floors[i] = values[r] if values[r] < floors[i] else floors[i]
        doubtful = ~sure & ~(-2 << (count - 1))
        while doubtful:
            r, doubtful = lowest_bit(doubtful), doubtful & (doubtful - 1)
            left[unsettled], floors[block[r]] = block[r], 0
            unsettled += 1


@dataclasses.dataclass(frozen=True)
class Sieve:
    """Centroids, packed for `_sift`.

    Attributes:
      points, centre, scale: As a screen's, but the scale is a power of two.
      short_centre: The centre in float32 if the rows can be centred in that type, and otherwise empty.
      kept_share: What is left of a square once the rounding is allowed for.
      place_mask: The bits of a bound that hold a place.
      bias: What products of codes start from, or 0 if the product is in float32.
      tiles: [k / TILE, words, TILE] as float32, by falling move: -2 c, or the codes of c.
      steps: -2 times the codes' steps.
      offsets: What is kept of |c|^2. That of padding is infinite.
      order, reaches, drifts: As a ranking's.
    """

    points: np.ndarray
    centre: np.ndarray
    short_centre: np.ndarray
    scale: float
    kept_share: float
    place_mask: int
    bias: int
    tiles: np.ndarray
    steps: np.ndarray
    offsets: np.ndarray
    order: np.ndarray
    reaches: np.ndarray
    drifts: np.ndarray

    @classmethod
    def build(
        cls, screen: Screen, columns: int, moves: np.ndarray | None, *, plain_float32: bool, int16: bool
    ) -> "Sieve":
        """The sieve of a screen's centroids. `plain_float32` says that float32 rows are the points."""
        k = len(screen.points)
        ranking = Ranking.of(k, moves, TILE)
        order = np.pad(ranking.order, (0, -k % TILE), "edge")
        scale = math.ldexp(0.5, math.frexp(screen.scale)[1])
        with np.errstate(over="ignore"):
            short_centre = screen.centre.astype(np.float32)
        if not (plain_float32 and 2.0**-100 < scale < 2.0**100 and (short_centre == screen.centre).all()):
            short_centre = short_centre[:0]
        c = (screen.points[order] - screen.centre) * scale
        kept_share = 1 - 4 * (columns + 4) * 2.0**-24
        squares = np.einsum("ij,ij->i", c, c)
        offsets = (kept_share * squares - TINY).astype(np.float32)
        offsets[k:] = np.inf
        steps = (np.sqrt(squares) / _CODE_NORM + TINY).astype(np.float32)
        bias, words = 0, (-2 * c[:, :columns]).astype(np.float32)
        if int16:
            rounding = 0.51 * math.sqrt(columns)
            bias = math.ceil(rounding * (2 * _MOST_CODE_NORM + rounding))
            words = np.rint(c[:, : columns + columns % 2] / steps[:, None]).astype(np.int16).view(np.float32)
        tiles = np.ascontiguousarray(words.reshape(-1, TILE, words.shape[1]).transpose(0, 2, 1))
        place_mask = (1 << (len(order) - 1).bit_length()) - 1
        packed = (place_mask, bias, tiles, -2 * steps, offsets, order, ranking.reaches, ranking.drifts)
        return cls(screen.points, screen.centre, short_centre, scale, kept_share, *packed)


class SieveScratch:
    """One thread's room for a block of rows."""

    def __init__(self, columns: int) -> None:
        width = columns + -columns % LANES
        self._arrays = (  # As `_sift` takes them, from `floats` to `factors`.
            aligned_zeros((PANEL, width), np.float32),
            aligned_zeros((1 + width, PANEL), np.float32),
            aligned_zeros((_FIELDS,), np.float64),
            aligned_zeros((_WORDS,), np.int32),
            *new_queues(_QUEUE),
        )

    def sift(
        self, rows: np.ndarray, cosine: bool, sieve: Sieve, results: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        """Searches `rows`, with (hints, floors, labels, distances). Returns those that it left."""
        left = np.empty(len(rows), np.intp)
        return left[: _sift(rows, cosine, *vars(sieve).values(), *self._arrays, *results, left)]
