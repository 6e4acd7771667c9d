"""The nearest centroid of each row: a low-precision screen, then float64 distances where they matter.

The screen gives a lower bound on every distance. Only centroids whose bound does not exceed the best
distance so far are measured, one or two a row. It skips only centroids that cannot win, so the answer is
that of measuring them all, whichever screen ran.

The bound. Subtract a common centre from a row and a centroid and scale both, giving x and c. Each is coded
as a step times small numbers, x' = step_x * q_x, with `error` >= |x - x'| and `norm` >= |x| + error. By
Cauchy-Schwarz, x.c <= x'.c' + error_x * norm_c + norm_x * error_c, so

    |x - c|^2 - |x|^2 >= |c|^2 - 2 * (step_x * step_c * q_x.q_c + error_x * norm_c + norm_x * error_c).

The tile evaluates the right side in float32, with fewer than 16 roundings of at most 2^-24 times
|c|^2 + 2 * norm_x * norm_c. Taking `_SLACK` = 2^-20 of |c|^2 off, and adding as much of the norm to each
error, covers them. Terms lie between `_TINY` and `_HUGE`, so their products neither underflow nor overflow.

int8 codes have an exact product and a measured error. float32 codes are rounded once and their product d
times, by 2^-24 of norm_x * norm_c at most, which an error of (d + 2) * 2^-24 * norm on each side covers.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxfront.cpu._jit import kernel
from jaxfront.cpu._points import LANES, aligned_zeros, blank_points, squared_distance, widen
from jaxfront.cpu._simd import (
    REGISTER_LANES,
    REGISTERS,
    absolute,
    address,
    advance,
    at_most,
    convert,
    greatest,
    least,
    load,
    lowest_bit,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    rint,
    splat,
    store,
    total,
)

# A tile of 6 rows by one panel of centroids keeps its products in three quarters of the registers.
_TILE = 6
_PANEL = REGISTER_LANES * REGISTERS // 8
# A block of rows meets a slab of centroids at a time, so that its bounds stay in cache for any k.
_BLOCK = 4 * _TILE
_SLAB = 1024
_STRIDE = _SLAB + 16  # Rows a power of two apart would share cache sets.

_STEP, _ERROR, _NORM, _SQUARE, _TERMS = range(5)
_SLACK, _TINY, _HUGE = 2.0**-20, 2.0**-60, 2.0**60
_FARTHEST_CENTROID = 2.0**40


@kernel
def _encode(point: Any, centre: Any, scale: float, width: int, int8: bool, codes: Any, terms: Any) -> float:
    """Writes the codes and the terms of a point, and returns |x|^2. int8 codes are stored plus 128.

    A point too far out for float32 gets terms of zero and a square of minus infinity: it skips nothing.
    """
    squares = peaks = residues = splat(0.0, LANES)
    for j in range(0, width, LANES):
        x = (load(point, j, LANES) - load(centre, j, LANES)) * splat(scale, LANES)
        squares = multiply_add(squares, x, x)
        peaks = maximum(peaks, absolute(x))
    square = total(squares)
    norm = math.sqrt(square)
    if not norm < _HUGE:
        terms[_STEP] = terms[_ERROR] = terms[_NORM] = 0.0
        return -math.inf
    terms[_STEP] = greatest(peaks) / 127.0 + _TINY
    step = np.float64(terms[_STEP])
    for j in range(0, width, LANES):
        q = (load(point, j, LANES) - load(centre, j, LANES)) * splat(scale / step, LANES)
        if int8:
            whole = rint(q)
            residues = multiply_add(residues, q - whole, q - whole)
            q = whole + splat(128.0, LANES)
        store(codes, j, convert(q, codes))
    error = step * math.sqrt(total(residues)) if int8 else (width + 2) * 2.0**-24 * norm
    error += _SLACK * (norm + error) + _TINY
    terms[_ERROR] = error
    terms[_NORM] = norm + error
    terms[_SQUARE] = (1.0 - _SLACK) * square
    return square


@kernel
def _encode_centroids(points: Any, centre: Any, scale: float, codes: Any, terms: Any) -> None:
    width = points.shape[1]
    for i in range(points.shape[0]):
        point, code = advance(address(points), i * width), advance(address(codes), i * width)
        term = advance(address(terms), i * _TERMS)
        _encode(point, address(centre), scale, width, codes.itemsize == 1, code, term)


@kernel
def _bound(products: Any, row: Any, panel: Any, bounds: Any) -> None:
    """Stores one row's lower bounds for a panel, whose terms carry the factor of -2 already."""
    scaled = convert(products, bounds) * load(panel, _STEP * _PANEL, _PANEL)
    bound = multiply_add(load(panel, _SQUARE * _PANEL, _PANEL), scaled, splat(row[_STEP], _PANEL))
    bound = multiply_add(bound, load(panel, _NORM * _PANEL, _PANEL), splat(row[_ERROR], _PANEL))
    store(bounds, 0, multiply_add(bound, load(panel, _ERROR * _PANEL, _PANEL), splat(row[_NORM], _PANEL)))


@kernel
def _tile(rows: Any, row_terms: Any, words: int, used: int, panel: Any, terms: Any, bounds: Any) -> None:
    """Lower bounds of 6 rows [6, words] against a panel [1 + used, _PANEL] that opens with its biases."""
    p0 = p1 = p2 = p3 = p4 = p5 = load(panel, 0, _PANEL)
    for j in range(used):
        column = load(panel, (j + 1) * _PANEL, _PANEL)
        p0 = multiply_add(p0, splat(rows[j], _PANEL), column)
        p1 = multiply_add(p1, splat(rows[j + words], _PANEL), column)
        p2 = multiply_add(p2, splat(rows[j + 2 * words], _PANEL), column)
        p3 = multiply_add(p3, splat(rows[j + 3 * words], _PANEL), column)
        p4 = multiply_add(p4, splat(rows[j + 4 * words], _PANEL), column)
        p5 = multiply_add(p5, splat(rows[j + 5 * words], _PANEL), column)
    _bound(p0, row_terms, terms, bounds)
    _bound(p1, advance(row_terms, _TERMS), terms, advance(bounds, _STRIDE))
    _bound(p2, advance(row_terms, 2 * _TERMS), terms, advance(bounds, 2 * _STRIDE))
    _bound(p3, advance(row_terms, 3 * _TERMS), terms, advance(bounds, 3 * _STRIDE))
    _bound(p4, advance(row_terms, 4 * _TERMS), terms, advance(bounds, 4 * _STRIDE))
    _bound(p5, advance(row_terms, 5 * _TERMS), terms, advance(bounds, 5 * _STRIDE))


@kernel
def _threshold(distance: float, scale: float, square: float) -> np.float32:
    """The largest bound of a centroid that may be within `distance`, rounded up and never infinite.

    Padding has infinite bounds, so it is never a candidate.
    """
    gap = distance * scale * scale - square
    gap += _SLACK * (abs(gap) + _SLACK * abs(square)) + _TINY * _TINY
    return np.float32(gap if gap < 1e38 else 1e38)


@kernel
def _settle(
    point: Any,
    square: float,
    scale: float,
    bounds: Any,
    centroids: Any,
    start: int,
    stop: int,
    width: int,
    label: Any,
    distance: Any,
) -> int:
    """Improves one row's `label` and `distance` with centroids [start, stop). Returns the number tried."""
    lowest = load(bounds, 0, _PANEL)  # The least bound of each lane: most lanes need no second look.
    for j in range(_PANEL, stop - start, _PANEL):
        lowest = minimum(lowest, load(bounds, j, _PANEL))
    # The first round takes the most promising centroid, which makes the second round's threshold tight.
    limit = least(lowest)
    threshold = _threshold(distance[0], scale, square)
    if limit > threshold:
        return 0
    measured = 0
    for _ in range(2):
        lanes = at_most(lowest, splat(limit, _PANEL))
        while lanes:
            for at in range(lowest_bit(lanes), stop - start, _PANEL):
                if bounds[at] <= limit:
                    bounds[at] = math.inf
                    measured += 1
                    found = squared_distance(point, advance(centroids, (start + at) * width), width)
                    if found < distance[0] or (found == distance[0] and start + at < label[0]):
                        label[0], distance[0] = start + at, found
                        threshold = _threshold(found, scale, square)
                        limit = threshold if threshold < limit else limit
            lanes &= lanes - 1
        limit = threshold
    return measured


@kernel
def _search(
    rows: Any,
    cosine: bool,
    centroids: Any,
    centre: Any,
    scale: float,
    panels: Any,
    panel_terms: Any,
    points: Any,
    codes: Any,
    words: Any,
    terms: Any,
    squares: Any,
    bounds: Any,
    patience: float,
    labels: Any,
    distances: Any,
) -> int:
    """Labels `rows` block by block, and returns how many it finished before `patience` ran out.

    It writes only its own rows' `labels` and `distances`, and scratch that belongs to the calling thread.
    """
    (n, columns), (k, width) = rows.shape, centroids.shape
    used, stride = panels.shape[1] - 1, words.shape[1]
    measured = 0
    for block in range(0, n, _BLOCK):
        count = n - block if n - block < _BLOCK else _BLOCK
        for r in range(count):
            point, term = advance(address(points), r * width), advance(address(terms), r * _TERMS)
            widen(advance(address(rows), (block + r) * columns), columns, cosine, point, width)
            code = advance(address(codes), r * width)
            squares[r] = _encode(point, address(centre), scale, width, codes.itemsize == 1, code, term)
            labels[block + r], distances[block + r] = 0, math.inf
        ahead, end = (block + _BLOCK) * columns, (block + 2 * _BLOCK) * columns
        for start in range(0, k, _SLAB):
            stop = k if k - start < _SLAB else start + _SLAB
            for first in range(start, stop, _PANEL):
                panel = advance(address(panels), first * (used + 1))
                term = advance(address(panel_terms), first * _TERMS)
                for r in range(0, count, _TILE):
                    for _ in range(6):  # The next block arrives from memory behind the arithmetic.
                        if ahead < end:
                            prefetch(address(rows), ahead)
                            ahead += 64 // rows.itemsize
                    tile, tile_terms = (
                        advance(address(words), r * stride),
                        advance(address(terms), r * _TERMS),
                    )
                    bound = advance(address(bounds), r * _STRIDE + first - start)
                    _tile(tile, tile_terms, stride, used, panel, term, bound)
            for r in range(count):
                point, bound = advance(address(points), r * width), advance(address(bounds), r * _STRIDE)
                label, distance = advance(address(labels), block + r), advance(address(distances), block + r)
                measured += _settle(
                    point, squares[r], scale, bound, address(centroids), start, stop, width, label, distance
                )
                if measured > patience * (block + r + _BLOCK):
                    return block
    return n


@dataclasses.dataclass(frozen=True)
class Screen:
    """Centroids, coded and packed for the tile."""

    centroids: np.ndarray
    centre: np.ndarray
    scale: float
    panels: np.ndarray
    terms: np.ndarray

    @classmethod
    def build(cls, centroids: np.ndarray, columns: int, *, int8: bool) -> "Screen":
        """Codes the points `centroids`, of which the first `columns` columns are in use."""
        k, width = centroids.shape
        centre = np.median(centroids[:: -(-k // 64)], axis=0)  # An outlier would drag a mean away.
        reach = max(np.abs(centroids.max(0) - centre).max(), np.abs(centroids.min(0) - centre).max())
        scale = _FARTHEST_CENTROID / max(float(reach) * math.sqrt(columns), 1e-130)
        padded = k + -k % _PANEL
        codes = np.zeros((padded, width), np.uint8 if int8 else np.float32)
        terms = np.zeros((padded, _TERMS), np.float32)
        _encode_centroids(centroids, centre, scale, codes, terms)
        terms[:, :_SQUARE] *= -2
        terms[k:, _SQUARE] = np.inf
        if int8:
            codes[:k] ^= 128
            words = codes.view(np.int32)[:, : -(-columns // 4)]
            biases = -128 * codes.view(np.int8).sum(1, dtype=np.int32)  # Cancels the 128 in the rows' codes.
        else:
            words, biases = codes[:, :columns], np.zeros(padded, np.float32)
        return cls(centroids, centre, scale, _panels(np.column_stack([biases, words])), _panels(terms))

    def search(
        self, rows: np.ndarray, cosine: bool, scratch: "Scratch", labels: np.ndarray, distances: np.ndarray
    ) -> int:
        """Fills `labels` and `distances` for as many leading rows as it returns.

        The float32 screen finishes them all. The int8 one gives up where it leaves so many centroids to
        measure that float32 would be faster, as with columns of very different scale.
        """
        int8 = self.panels.dtype == np.int32
        codes = scratch.codes if int8 else scratch.floats
        patience = 4 + len(self.centroids) / 24 if int8 else math.inf
        screen = (self.centroids, self.centre, self.scale, self.panels, self.terms)
        block = (scratch.points, codes, codes.view(self.panels.dtype), scratch.terms, scratch.squares)
        return _search(rows, cosine, *screen, *block, scratch.bounds, patience, labels, distances)


def _panels(table: np.ndarray) -> np.ndarray:
    """[centroids, m] as [panels, m, _PANEL]."""
    packed = aligned_zeros((len(table) // _PANEL, table.shape[1], _PANEL), table.dtype)
    packed[:] = table.reshape(len(packed), _PANEL, -1).transpose(0, 2, 1)
    return packed


class Scratch:
    """One thread's room for a block of rows."""

    def __init__(self, columns: int) -> None:
        self.points = blank_points(_BLOCK, columns)
        self.codes = aligned_zeros(self.points.shape, np.uint8)
        self.floats = aligned_zeros(self.points.shape, np.float32)
        self.terms = np.zeros((_BLOCK, _TERMS), np.float32)
        self.squares = np.zeros(_BLOCK)
        self.bounds = aligned_zeros((_BLOCK, _STRIDE), np.float32)
