"""Rows as points: float64, of unit length under the cosine metric, and padded with zeros to whole vectors.

A point is its row times a factor. Every distance that decides a label comes from `squared_distance`, a
function of its two points alone.
"""

import math
from typing import Any

import numpy as np

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._products import multiply_add
from jaxfront._numba._simd import keep_loops, load, load_wide, part, splat, total

LANES = 16


def blank_points(count: int, columns: int) -> np.ndarray:
    """Room for `count` points of `columns` columns."""
    return aligned_zeros((count, columns + -columns % LANES), np.float64)


@part
def each(value: float) -> Any:
    """`value` in every lane of a point's vector."""
    return splat(value, LANES)


@part
def factor_of(row: Any, columns: int, cosine: bool) -> float:
    """What makes a point of `row`. Under cosine it is NaN if the length is zero or out of range."""
    keep_loops()
    if not cosine:
        return 1.0
    squares = splat(0.0, LANES)
    for j in range(0, columns, LANES):
        values = load_wide(row, j, columns, LANES)
        squares = multiply_add(squares, values, values)
    square = total(squares)
    return 1.0 / math.sqrt(square) if 1e-290 < square < math.inf else math.nan


@part
def squared_distance(row: Any, factor: float, columns: int, point: Any) -> float:
    """`sum((row * factor - point)**2)` in a fixed order."""
    keep_loops()
    squares = splat(0.0, LANES)
    for j in range(0, columns, LANES):
        gap = load_wide(row, j, columns, LANES) * splat(factor, LANES) - load(point, j, LANES)
        squares = multiply_add(squares, gap, gap)
    return total(squares)
