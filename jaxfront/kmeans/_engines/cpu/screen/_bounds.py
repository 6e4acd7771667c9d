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
a segment of at most 128, and the step keeps those codes' norm within 181. So, again by Cauchy-Schwarz, the
true sum fits, and it does no harm that partial sums wrap round. Codes of at most 90 keep a pair's product
from saturating.
"""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from jaxfront._numba._internals import Context, Signature
from jaxfront._numba._jit import inline
from jaxfront._numba._llvm import I32, Arguments, Lowering, pick
from jaxfront._numba._pointers import Pointer, advance, load, named_rows, store
from jaxfront._numba._simd import (
    Vector,
    VectorType,
    absolute,
    convert,
    fold,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    rint,
    splat,
    sqrt,
)
from jaxfront.kmeans._engines.cpu._points import LANES, SLACK, TINY
from jaxfront.kmeans._engines.cpu._products import PANEL, SUMS_IN_INT16, TILE, multiply_add, tile_products

# A block of rows meets a slab of centroids at a time, so that its bounds stay in cache for any k.
BLOCK = 48
SLAB = 1024
BOUNDS_STRIDE = SLAB + 16  # Rows a power of two apart would share cache sets.

LARGEST_CODE = 90 if SUMS_IN_INT16 else 127
MOST_SEGMENT_COLUMNS = 128
# Rounding adds up to 1/2 to a code.
_STEP_PER_HALF_NORM = 1 / (181 - math.sqrt(MOST_SEGMENT_COLUMNS / 2) / 2)

MOST_INT8_COLUMNS = 2**31 // 127**2
"""A longer product of codes could overflow int32."""


class Terms(NamedTuple):
    """The bound's terms for a block of rows or a panel of centroids, as the rows of one float32 table."""

    step: Pointer[float]
    error: Pointer[float]
    norm: Pointer[float]
    square: Pointer[float]


TERMS = len(Terms._fields)


class Coding(NamedTuple):
    """The form of the codes.

    Attributes:
      int8: Whether they are int8, four to a word. Otherwise each word is a float32.
      words: The words of a row's codes.
      segment_words: The words that share sums of 16 bits. It is all of them unless `SUMS_IN_INT16`.
      segment_columns: The same in columns, with the padding of a point.
    """

    int8: bool
    words: int
    segment_words: int
    segment_columns: int


@intrinsic
def _larger_half(_: object, x: VectorType) -> Lowering:
    """The larger total of the lanes whose codes share a 16-bit sum: 0, 1, 4, 5, ... or 2, 3, 6, 7, ..."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        four = fold(b, ir.IRBuilder.fadd, args[0], 4)
        two = b.fadd(pick(b, four, four, [0, 2]), pick(b, four, four, [1, 3]))
        low, high = (b.extract_element(two, I32(lane)) for lane in range(2))
        return b.select(b.fcmp_ordered(">", low, high), low, high)

    return x.dtype(x), generate


@inline
def quantise(
    floats: Pointer[float], count: int, width: int, coding: Coding, codes: Pointer[int], terms: Terms
) -> None:
    """Writes the int8 codes of `count` centred rows, their steps, and their squared errors in steps.

    Codes are made unsigned by adding the largest. Each loop takes all the rows, so that their square roots
    and divisions share vectors. Between loops, the terms hold what the next one needs.
    """
    for r in range(count):
        x = advance(floats, r * width)
        peaks = splat(np.float32(0), LANES)
        terms.norm[r] = 0.0
        start = 0
        while start < width:
            stop = minimum(start + coding.segment_columns, width)
            squares = splat(np.float32(0), LANES)
            for j in range(start, stop, LANES):
                values = load(x, j, LANES)
                peaks = maximum(peaks, absolute(values))
                squares = multiply_add(squares, values, values)
            if SUMS_IN_INT16:
                terms.norm[r] = maximum(_larger_half(squares), terms.norm[r])
            start = stop
        terms.step[r] = reduce_max(peaks)
    for r in range(0, count, LANES):
        by_peak = load(terms.step, r, LANES) * (1 / LARGEST_CODE)
        by_norm = sqrt(load(terms.norm, r, LANES)) * _STEP_PER_HALF_NORM
        step = maximum(by_peak, by_norm) + TINY
        store(terms.step, r, step)
        store(terms.error, r, 1.0 / step)
    for r in range(count):
        inverse_step = terms.error[r]
        errors = splat(np.float32(0), LANES)
        for j in range(r * width, (r + 1) * width, LANES):
            exact = load(floats, j, LANES) * inverse_step
            whole = rint(exact)
            errors = multiply_add(errors, exact - whole, exact - whole)
            store(codes, j, convert(whole + LARGEST_CODE, np.uint8))
        terms.error[r] = reduce_sum(errors)


@inline
def finish_terms(squares: Pointer[float], count: int, width: int, int8: bool, terms: Terms) -> None:
    """Writes the terms of `count` rows from their |x|^2 and, for `int8`, from what `quantise` left."""
    rounding = (width + 2) * 2.0**-24
    for r in range(0, count, LANES):
        square = maximum(convert(load(squares, r, LANES), np.float32), 0.0)
        norm = sqrt(square) * (1 + SLACK)
        if int8:
            error = sqrt(load(terms.error, r, LANES)) * load(terms.step, r, LANES) * (1 + rounding)
        else:
            error = norm * rounding
            store(terms.step, r, splat(np.float32(1), LANES))
        error = error + (norm + error) * (2 * SLACK) + TINY
        store(terms.error, r, error)
        store(terms.norm, r, norm + error)
        store(terms.square, r, square * (1 - SLACK))


@inline
def _store_bounds(products: Vector, r: int, rows: Terms, centroids: Terms, bounds: Pointer[float]) -> None:
    """Stores row r's bounds for a panel of centroids, whose terms carry the factor of -2 already."""
    scaled = convert(products, np.float32) * load(centroids.step, 0, PANEL)
    bound = multiply_add(load(centroids.square, 0, PANEL), scaled, rows.step[r])
    bound = multiply_add(bound, load(centroids.norm, 0, PANEL), rows.error[r])
    bound = multiply_add(bound, load(centroids.error, 0, PANEL), rows.norm[r])
    store(bounds, r * BOUNDS_STRIDE, bound)


@inline
def bound_tile(
    tile: Pointer[float],
    tile_terms: Pointer[float],
    panel: Pointer[float],
    panel_terms: Pointer[float],
    coding: Coding,
    bounds: Pointer[float],
) -> None:
    """Writes the `bounds` [TILE, PANEL] of a tile of rows against a panel of centroids."""
    p0, p1, p2, p3, p4, p5 = tile_products(tile, coding.segment_words, panel)
    if SUMS_IN_INT16:
        left = coding.words - coding.segment_words
        while left > 0:
            tile = advance(tile, coding.segment_words * TILE)
            panel = advance(panel, (coding.segment_words + 1) * PANEL)
            q0, q1, q2, q3, q4, q5 = tile_products(tile, minimum(coding.segment_words, left), panel)
            p0, p1, p2, p3, p4, p5 = p0 + q0, p1 + q1, p2 + q2, p3 + q3, p4 + q4, p5 + q5
            left -= coding.segment_words
    rows = named_rows(Terms, tile_terms, BLOCK)
    centroids = named_rows(Terms, panel_terms, PANEL)
    _store_bounds(p0, 0, rows, centroids, bounds)
    _store_bounds(p1, 1, rows, centroids, bounds)
    _store_bounds(p2, 2, rows, centroids, bounds)
    _store_bounds(p3, 3, rows, centroids, bounds)
    _store_bounds(p4, 4, rows, centroids, bounds)
    _store_bounds(p5, 5, rows, centroids, bounds)
