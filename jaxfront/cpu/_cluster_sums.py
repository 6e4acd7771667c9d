"""Kernels for fixed-point sums of the rows in each cluster."""

import math
from typing import Any

import numpy as np

from jaxfront.cpu._jit import kernel
from jaxfront.cpu._points import widen
from jaxfront.cpu._simd import address, advance


@kernel
def extend_ranges(rows: Any, cosine: bool, point: Any, smallest: Any, largest: Any) -> None:
    """Lowers each column's `smallest` nonzero magnitude and raises its `largest`, to infinity for a NaN.

    `point`, `smallest` and `largest` belong to the calling thread.
    """
    n, columns = rows.shape
    for i in range(n):
        widen(advance(address(rows), i * columns), columns, cosine, address(point), point.shape[1])
        for j in range(columns):
            size = abs(point[0, j])
            size = size if size < math.inf else math.inf
            largest[j] = size if size > largest[j] else largest[j]
            size = size if size > 0.0 else math.inf
            smallest[j] = size if size < smallest[j] else smallest[j]


@kernel
def _add_point(
    point: Any, columns: int, sign: float, scales: Any, base: float, limbs: int, sums: Any
) -> None:
    """Adds the digits of `sign * point` to `sums` [limbs, columns], using `point` up."""
    for j in range(columns):
        point[j] *= sign * scales[j]
    for limb in range(limbs):
        digits = advance(sums, limb * columns)
        for j in range(columns):
            digit = np.int32(point[j])
            digits[j] += digit
            point[j] = (point[j] - digit) * base


@kernel
def move_rows(
    rows: Any,
    cosine: bool,
    entries: Any,
    clusters: Any,
    signs: Any,
    scales: Any,
    base: float,
    point: Any,
    sums: Any,
) -> None:
    """Adds `signs[i]` times row `entries[i]` to `sums[clusters[i]]`, for every i.

    Threads share `sums` [k, limbs, d] without a race by taking disjoint sets of clusters.
    """
    _, limbs, columns = sums.shape
    for i in range(len(entries)):
        widen(advance(address(rows), entries[i] * columns), columns, cosine, address(point), point.shape[1])
        target = advance(address(sums), clusters[i] * limbs * columns)
        _add_point(address(point), columns, signs[i], address(scales), base, limbs, target)
