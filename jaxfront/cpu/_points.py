"""Rows as points: float64, of unit length under the cosine metric, and padded with zeros to whole vectors.

Every distance that decides a label comes from `squared_distance`, a function of its two points alone.
"""

import math
from typing import Any

import numpy as np

from jaxfront.cpu._jit import kernel
from jaxfront.cpu._simd import address, advance, load, multiply_add, splat, total

LANES = 16
_HALF = LANES // 2
_BLOCK = 48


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

    Four picks at a time, wrapping round, stay in L1 while a block of points passes by. Calls on disjoint
    ranges write disjoint columns.
    """
    values, width, count = address(points), points.shape[1], len(picks)
    for block in range(start, stop, _BLOCK):
        for t0 in range(0, count, 4):
            t1, t2, t3 = (t0 + 1) % count, (t0 + 2) % count, (t0 + 3) % count
            at0, at1, at2, at3 = picks[t0] * width, picks[t1] * width, picks[t2] * width, picks[t3] * width
            for i in range(block, stop if stop < block + _BLOCK else block + _BLOCK):
                s0 = s1 = s2 = s3 = splat(0.0, _HALF)
                for j in range(0, width, _HALF):
                    x = load(values, i * width + j, _HALF)
                    g0, g1 = x - load(values, at0 + j, _HALF), x - load(values, at1 + j, _HALF)
                    g2, g3 = x - load(values, at2 + j, _HALF), x - load(values, at3 + j, _HALF)
                    s0, s1 = multiply_add(s0, g0, g0), multiply_add(s1, g1, g1)
                    s2, s3 = multiply_add(s2, g2, g2), multiply_add(s3, g3, g3)
                out[t0, i], out[t1, i], out[t2, i], out[t3, i] = total(s0), total(s1), total(s2), total(s3)
