"""Rows as points: float64, of unit length under the cosine metric, and padded with zeros to whole vectors.

A point is its row times a factor. Every distance that decides a label comes from `squared_distance`, a
function of its two points alone.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._jit import inline
from jaxfront._numba._pointers import Pointer, advance, load, load_float64, store
from jaxfront._numba._simd import convert, reduce_sum, splat
from jaxfront.kmeans._engines.cpu._products import multiply_add

LANES = 16
"""The values in a vector of a point, on any CPU, so that sums have one order."""

SLACK = 2.0**-20
"""The share by which a bound is loosened to cover 16 roundings in float32."""

TINY, HUGE = 2.0**-60, 2.0**60
"""Products of two numbers between these neither underflow nor overflow in float32."""


class Rows(NamedTuple):
    """C-contiguous `values` [size, columns], in float32 or float64. Their points are `width` wide."""

    values: NDArray[np.floating]
    size: int
    columns: int
    width: int
    cosine: bool

    @classmethod
    def of(cls, values: NDArray[np.floating], cosine: bool) -> "Rows":
        size, columns = values.shape
        return cls(values, size, columns, point_width(columns), cosine)


def point_width(columns: int) -> int:
    return columns + -columns % LANES


def blank_points(count: int, columns: int) -> NDArray[np.float64]:
    """Room for `count` points of `columns` columns."""
    return aligned_zeros((count, point_width(columns)), np.float64)


@inline
def factor_of(rows: Rows, entry: int) -> float:
    """What makes a point of a row. Under cosine it is NaN if the length is zero or out of range."""
    if not rows.cosine:
        return 1.0
    row = advance(rows.values, entry * rows.columns)
    squares = splat(0.0, LANES)
    for j in range(0, rows.columns, LANES):
        values = load_float64(row, j, rows.columns, LANES)
        squares = multiply_add(squares, values, values)
    square = reduce_sum(squares)
    return 1.0 / math.sqrt(square) if 1e-290 < square < math.inf else math.nan


@inline
def squared_distance(rows: Rows, entry: int, factor: float, point: Pointer[float]) -> float:
    """`sum((rows[entry] * factor - point)**2)` in a fixed order."""
    row = advance(rows.values, entry * rows.columns)
    squares = splat(0.0, LANES)
    for j in range(0, rows.columns, LANES):
        gap = load_float64(row, j, rows.columns, LANES) * factor - load(point, j, LANES)
        squares = multiply_add(squares, gap, gap)
    return reduce_sum(squares)


class Frame(NamedTuple):
    """The coordinates of the matrix products, in which a point is x = (point - centre) * scale."""

    centre: NDArray[np.float64]
    scale: float


@inline
def centre_row(rows: Rows, entry: int, factor: float, frame: Frame, x: Pointer[float]) -> float:
    """Writes a row's x in float32, and returns |x|^2.

    A row too far out for float32 becomes zero, with a square of minus infinity: it rules nothing out.
    """
    row = advance(rows.values, entry * rows.columns)
    squares = splat(0.0, LANES)
    for j in range(0, rows.columns, LANES):
        point = load_float64(row, j, rows.columns, LANES) * factor
        values = (point - load(frame.centre, j, LANES)) * frame.scale
        squares = multiply_add(squares, values, values)
        store(x, j, convert(values, np.float32))
    square = reduce_sum(squares)
    if square < HUGE * HUGE:
        return square
    for j in range(0, rows.columns, LANES):
        store(x, j, splat(np.float32(0), LANES))
    return -math.inf


class Assignment(NamedTuple):
    """What is known of each row of a chunk. A kernel writes only the entries of the rows that it is given.

    Attributes:
      hints: The previous search's labels, or -1.
      lower_bounds: The Hamerly bounds. A search brings them up to date.
      labels: The nearest centroid so far.
      distances: The squared distance to it.
    """

    hints: NDArray[np.int32]
    lower_bounds: NDArray[np.float32]
    labels: NDArray[np.int32]
    distances: NDArray[np.float64]
