"""Lower bounds on the distances from rows to centroids, from a matrix product in low precision.

The bound. Subtract a common centre from a row and a centroid and scale both, giving x and c. Each is coded
as a step times small numbers, x' = step_x * q_x, with `error` >= |x - x'| and `norm` >= |x| + error. By
Cauchy-Schwarz, x.c <= x'.c' + error_x * norm_c + norm_x * error_c, so

    |x - c|^2 - |x|^2 >= |c|^2 - 2 * (step_x * step_c * q_x.q_c + error_x * norm_c + norm_x * error_c).

Coding and the tile work in float32, with fewer than 16 roundings of at most 2^-24 times
|c|^2 + 2 * norm_x * norm_c. Taking `SLACK` = 2^-20 of |c|^2 off, and adding twice as much of the norm to each
error, covers them. Terms lie between `TINY` and `HUGE`, so their products neither underflow nor overflow.

int8 codes have an exact product and a measured error. float32 codes are rounded once and their product d
times, by 2^-24 of norm_x * norm_c at most, which an error of (d + 2) * 2^-24 * norm on each side covers.

Without VNNI, x86 multiplies bytes quickly only into sums of 16 bits. Each sum then takes half the columns of
a stretch of at most 128, and the step keeps those codes' norm within 181. So, again by Cauchy-Schwarz, the
true sum fits, and it does no harm that partial sums wrap round. Codes of at most 90 keep a pair's product
from saturating.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._products import joined, multiply_add
from jaxfront._numba._simd import (
    absolute,
    address,
    advance,
    convert,
    greater_half,
    greatest,
    keep_loops,
    lean_kernel,
    load,
    load_wide,
    maximum,
    part,
    rint,
    root,
    splat,
    store,
    total,
)
from jaxfront._numba._target import HAS_PAIRS, REGISTER_LANES, REGISTERS
from jaxfront.kmeans._engines.cpu._points import LANES, blank_points, factor_of

# A tile of 6 rows by one panel of centroids keeps its products in three quarters of the registers.
TILE = 6
PANEL = REGISTER_LANES * REGISTERS // 8
# A block of rows meets a slab of centroids at a time, so that its bounds stay in cache for any k.
BLOCK = 48
SLAB = 1024
STRIDE = SLAB + 16  # Rows a power of two apart would share cache sets.

_STEP, _ERROR, _NORM, _SQUARE, TERMS = range(5)
SLACK, TINY, HUGE = 2.0**-20, 2.0**-60, 2.0**60
_FARTHEST_CENTROID = 2.0**40
_LARGEST_CODE = 90 if HAS_PAIRS else 127
_MOST_STRETCH = 128
_PER_HALF_NORM = 1 / (181 - math.sqrt(_MOST_STRETCH / 2) / 2)  # Rounding adds up to 1/2 to each code.

MOST_INT8_COLUMNS = 2**31 // 127**2
"""A longer product of codes could overflow int32."""


@part
def centred(row: Any, factor: float, columns: int, centre: Any, scale: float, x: Any) -> float:
    """Writes a row's x in float32, and returns |x|^2.

    A row too far out for float32 becomes zero, with a square of minus infinity: it rules nothing out.
    """
    keep_loops()
    squares = splat(0.0, LANES)
    for j in range(0, columns, LANES):
        point = load_wide(row, j, columns, LANES) * splat(factor, LANES)
        values = (point - load(centre, j, LANES)) * splat(scale, LANES)
        squares = multiply_add(squares, values, values)
        store(x, j, convert(values, x))
    square = total(squares)
    if square < HUGE * HUGE:
        return square
    for j in range(0, columns, LANES):
        store(x, j, splat(np.float32(0), LANES))
    return -math.inf


@part
def _each(value: float) -> Any:
    return splat(np.float32(value), LANES)


@part
def encode(floats: Any, squares: Any, count: int, width: int, stretch: int, codes: Any, terms: Any) -> None:
    """Writes the terms [TERMS, BLOCK] of `count` centred rows and, unless `stretch` is 0, their int8 codes.

    Codes are made unsigned by adding the largest. Each stage takes all the rows, so that their square roots
    share vectors. Between stages, the terms hold what the next one needs.
    """
    keep_loops()
    steps, errors = advance(terms, _STEP * BLOCK), advance(terms, _ERROR * BLOCK)
    norms = advance(terms, _NORM * BLOCK)
    start: int | np.intp
    for r in range(count if stretch else 0):
        x, peaks, half, start = advance(floats, r * width), _each(0.0), np.float32(0), np.intp(0)
        while start < width:
            sums, stop = _each(0.0), start + stretch if start + stretch < width else width
            for j in range(start, stop, LANES):
                values = load(x, j, LANES)
                peaks, sums = maximum(peaks, absolute(values)), multiply_add(sums, values, values)
            found = greater_half(sums) if HAS_PAIRS else half
            half, start = found if found > half else half, stop
        steps[r], norms[r] = greatest(peaks), half
    for r in range(0, count, LANES):
        by_peak = load(steps, r, LANES) * _each(1 / _LARGEST_CODE)
        step = maximum(by_peak, root(load(norms, r, LANES)) * _each(_PER_HALF_NORM)) + _each(TINY)
        store(steps, r, step if stretch else _each(1.0))
        store(errors, r, _each(1.0) / step)
    for r in range(count if stretch else 0):
        x, code = advance(floats, r * width), advance(codes, r * width)
        inverse, residues = splat(errors[r], LANES), _each(0.0)
        for j in range(0, width, LANES):
            exact = load(x, j, LANES) * inverse
            whole = rint(exact)
            residues = multiply_add(residues, exact - whole, exact - whole)
            store(code, j, convert(whole + _each(float(_LARGEST_CODE)), code))
        errors[r] = total(residues)
    rounding = (width + 2) * 2.0**-24
    for r in range(0, count, LANES):
        square = maximum(convert(load(squares, r, LANES), terms), _each(0.0))
        norm = root(square) * _each(1 + SLACK)
        measured = root(load(errors, r, LANES)) * load(steps, r, LANES) * _each(1 + rounding)
        error = measured if stretch else norm * _each(rounding)
        error = error + _each(2 * SLACK) * (norm + error) + _each(TINY)
        store(errors, r, error)
        store(norms, r, norm + error)
        store(terms, _SQUARE * BLOCK + r, square * _each(1 - SLACK))


@part
def interleave(rows: Any, count: int, stride: int, used: int, tiles: Any) -> None:
    """Copies `rows` [count, stride] to `tiles` [count / TILE, used, TILE], which a tile reads in one run."""
    keep_loops()
    for r in range(0, count, TILE):
        for j in range(used):
            word, out = advance(rows, r * stride + j), advance(tiles, r * used + j * TILE)
            out[0], out[1], out[2] = word[0], word[stride], word[2 * stride]
            out[3], out[4], out[5] = word[3 * stride], word[4 * stride], word[5 * stride]


@lean_kernel
def _encode_centroids(
    rows: Any,
    cosine: bool,
    centre: Any,
    scale: float,
    stretch: int,
    points: Any,
    floats: Any,
    codes: Any,
    terms: Any,
    squares: Any,
) -> None:
    """Fills the point, the codes and the terms [blocks, TERMS, BLOCK] of each of `rows`."""
    keep_loops()
    (k, columns), (_, width) = rows.shape, points.shape
    for first in range(0, k, BLOCK):
        count = k - first if k - first < BLOCK else BLOCK
        xs = advance(address(floats), 0 if stretch else first * width)
        for r in range(count):
            row = advance(address(rows), (first + r) * columns)
            factor = factor_of(row, columns, cosine)
            for j in range(0, columns, LANES):
                values = load_wide(row, j, columns, LANES) * splat(factor, LANES)
                store(address(points), (first + r) * width + j, values)
            squares[r] = centred(row, factor, columns, address(centre), scale, advance(xs, r * width))
        code, term = advance(address(codes), first * width), advance(address(terms), first * TERMS)
        encode(xs, address(squares), count, width, stretch, code, term)


@part
def products(rows: Any, words: int, panel: Any) -> Any:
    """The products of a tile's rows [words, TILE] and a panel [1 + words, PANEL] that opens with biases."""
    keep_loops()
    p0 = p1 = p2 = p3 = p4 = p5 = load(panel, 0, PANEL)
    for j in range(words):
        column, row = load(panel, (j + 1) * PANEL, PANEL), advance(rows, j * TILE)
        p0 = multiply_add(p0, splat(row[0], PANEL), column)
        p1 = multiply_add(p1, splat(row[1], PANEL), column)
        p2 = multiply_add(p2, splat(row[2], PANEL), column)
        p3 = multiply_add(p3, splat(row[3], PANEL), column)
        p4 = multiply_add(p4, splat(row[4], PANEL), column)
        p5 = multiply_add(p5, splat(row[5], PANEL), column)
    return joined(p0), joined(p1), joined(p2), joined(p3), joined(p4), joined(p5)


@part
def _bound(products: Any, r: int, row_terms: Any, panel: Any, bounds: Any) -> None:
    """Stores row r's lower bounds for a panel, whose terms carry the factor of -2 already."""
    row = advance(row_terms, r)
    scaled = convert(products, bounds) * load(panel, _STEP * PANEL, PANEL)
    bound = multiply_add(load(panel, _SQUARE * PANEL, PANEL), scaled, splat(row[_STEP * BLOCK], PANEL))
    bound = multiply_add(bound, load(panel, _NORM * PANEL, PANEL), splat(row[_ERROR * BLOCK], PANEL))
    bound = multiply_add(bound, load(panel, _ERROR * PANEL, PANEL), splat(row[_NORM * BLOCK], PANEL))
    store(bounds, r * STRIDE, bound)


@part
def tile(rows: Any, row_terms: Any, used: int, span: int, panel: Any, terms: Any, bounds: Any) -> None:
    """Lower bounds of 6 rows against a panel, whose `used` words come in stretches of `span`."""
    keep_loops()
    p0, p1, p2, p3, p4, p5 = products(rows, span, panel)
    if HAS_PAIRS:
        left = used - span
        while left > 0:
            rows, panel = advance(rows, span * TILE), advance(panel, (span + 1) * PANEL)
            q0, q1, q2, q3, q4, q5 = products(rows, span if span < left else left, panel)
            p0, p1, p2, p3, p4, p5, left = p0 + q0, p1 + q1, p2 + q2, p3 + q3, p4 + q4, p5 + q5, left - span
    zero = np.intp(0)  # Numba would compile `_bound` again for each literal.
    _bound(p0, zero, row_terms, terms, bounds)
    _bound(p1, zero + 1, row_terms, terms, bounds)
    _bound(p2, zero + 2, row_terms, terms, bounds)
    _bound(p3, zero + 3, row_terms, terms, bounds)
    _bound(p4, zero + 4, row_terms, terms, bounds)
    _bound(p5, zero + 5, row_terms, terms, bounds)


@dataclasses.dataclass(frozen=True)
class Screen:
    """Centroids, coded and packed for the tile.

    Attributes:
      points: The centroids as points, [k, width].
      centre, scale: What makes x of a point.
      stretch: The columns that share int16 sums, all of them with VNNI, or 0 for float32 codes.
      used, span: The 32-bit words in a row's codes, and in a stretch.
      panels: [panels, words, PANEL] as int32, with a word of biases before each stretch.
      terms: [panels, TERMS, PANEL]. Padding has infinite bounds, so it is never a candidate.
    """

    points: np.ndarray
    centre: np.ndarray
    scale: float
    stretch: int
    used: int
    span: int
    panels: np.ndarray
    terms: np.ndarray

    @classmethod
    def build(
        cls, centroids: np.ndarray, cosine: bool, order: np.ndarray, centre: np.ndarray, *, int8: bool
    ) -> "Screen":
        """Codes `centroids` about the point `centre`, and packs them in `order`."""
        k, columns = centroids.shape
        points, padded_centre = blank_points(k, columns), blank_points(1, columns)[0]
        padded_centre[:columns], width = centre, len(padded_centre)
        reach = 2.0
        if not cosine:
            reach = max(np.abs(centroids.max(0) - centre).max(), np.abs(centroids.min(0) - centre).max())
            reach *= math.sqrt(columns)
        scale = _FARTHEST_CENTROID / max(float(reach), 1e-130)
        stretches = -(-width // _MOST_STRETCH) if HAS_PAIRS else 1
        stretch = -(-width // (stretches * LANES)) * LANES if int8 else 0
        floats = np.empty((BLOCK if int8 else k, width), np.float32)
        codes = np.empty((k if int8 else 0, width), np.uint8)
        by_block = np.zeros((-(-k // BLOCK), TERMS, BLOCK), np.float32)
        coded = (points, floats, codes, by_block, np.zeros(BLOCK))
        _encode_centroids(centroids, cosine, padded_centre, scale, stretch, *coded)
        terms = by_block.transpose(0, 2, 1).reshape(-1, TERMS)
        terms[:, :_SQUARE] *= -2
        packed_terms = _panels(terms, order)
        packed_terms[-1, _SQUARE, (k - 1) % PANEL + 1 :] = np.inf
        used = -(-columns // 4) if int8 else columns
        span = min(used, stretch // 4) if int8 else used
        if int8:
            words = _signed_words(codes, used, span)
        else:
            words = np.column_stack([np.zeros(k, np.int32), floats.view(np.int32)[:, :used]])
        return cls(points, padded_centre, scale, stretch, used, span, _panels(words, order), packed_terms)


def _signed_words(codes: np.ndarray, used: int, span: int) -> np.ndarray:
    """The signed codes as int32 words. Each stretch opens with the bias that cancels the rows' offset."""
    unsigned, signed = codes.view(np.uint32), (codes - np.uint8(_LARGEST_CODE)).view(np.int32)
    pairs = ((unsigned & 0xFF00FF) + ((unsigned >> 8) & 0xFF00FF))[:, :used]
    pieces = []
    for start in range(0, used, span):
        stretch = pairs[:, start : start + span]
        if HAS_PAIRS:
            sums = stretch.sum(1, dtype=np.uint32, keepdims=True).view(np.uint16).astype(np.int64)
            biases = (_LARGEST_CODE * (2 * _LARGEST_CODE * stretch.shape[1] - sums)).astype(np.int16)
        else:
            sums = stretch.view(np.uint16).sum(1, dtype=np.int64, keepdims=True)
            biases = (_LARGEST_CODE * (4 * _LARGEST_CODE * stretch.shape[1] - sums)).astype(np.int32)
        pieces += [biases.view(np.int32), signed[:, start : start + stretch.shape[1]]]
    return np.concatenate(pieces, axis=1)


def _panels(table: np.ndarray, order: np.ndarray) -> np.ndarray:
    """[centroids, m] as [panels, m, PANEL], in `order`. The last centroid is repeated to fill up."""
    rows = table[np.concatenate([order, np.repeat(order[-1], -len(order) % PANEL)])]
    packed = aligned_zeros((len(rows) // PANEL, table.shape[1], PANEL), table.dtype)
    packed[:] = rows.reshape(len(packed), PANEL, -1).transpose(0, 2, 1)
    return packed
