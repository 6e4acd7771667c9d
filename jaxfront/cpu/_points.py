"""Rows as points: float64, of unit length under the cosine metric, and padded with zeros to whole vectors.

Every distance that decides a label comes from `squared_distance`, a function of its two points alone.
"""

import math
from typing import Any

import numpy as np

from jaxfront.cpu._jit import kernel
from jaxfront.cpu._simd import address, advance, load, multiply_add, splat, total

LANES = 16


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def blank_points(count: int, columns: int) -> np.ndarray:
    """Room for `count` points of `columns` columns."""
    return aligned_zeros((count, columns + -columns % LANES), np.float64)


@kernel
def widen(row: Any, columns: int, cosine: bool, point: Any, width: int) -> None:
    """Makes `point` of `row`. Under cosine, a row whose length is zero or out of range becomes NaN."""
    for j in range(columns):
        point[j] = row[j]
    if cosine:
        squares = splat(0.0, LANES)
        for j in range(0, width, LANES):
            values = load(point, j, LANES)
            squares = multiply_add(squares, values, values)
        square = total(squares)
        factor = 1.0 / math.sqrt(square) if 1e-290 < square < math.inf else math.nan
        for j in range(columns):
            point[j] *= factor


@kernel
def squared_distance(a: Any, b: Any, width: int) -> float:
    """`sum((a - b)**2)` in a fixed order."""
    squares = splat(0.0, LANES)
    for j in range(0, width, LANES):
        gap = load(a, j, LANES) - load(b, j, LANES)
        squares = multiply_add(squares, gap, gap)
    return total(squares)


@kernel
def widen_rows(rows: np.ndarray, cosine: bool, points: np.ndarray) -> None:
    """Fills `points` [n, width] from `rows` [n, d]."""
    columns, width = rows.shape[1], points.shape[1]
    for i in range(rows.shape[0]):
        widen(
            advance(address(rows), i * columns), columns, cosine, advance(address(points), i * width), width
        )


@kernel
def distances_to_picks(points: np.ndarray, picks: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """`out[t, i]` becomes the squared distance of points `picks[t]` and `i`, for i in [start, stop).

    Calls on disjoint ranges write disjoint columns.
    """
    first, width = address(points), points.shape[1]
    for i in range(start, stop):
        for t in range(picks.shape[0]):
            out[t, i] = squared_distance(advance(first, i * width), advance(first, picks[t] * width), width)
