"""Kernels for fixed-point sums of the rows in each cluster."""

import math
from typing import Any

from jaxfront.cpu._jit import kernel
from jaxfront.cpu._points import LANES, widen
from jaxfront.cpu._simd import address, advance, convert, load, prefetch, splat, store, trunc

_AHEAD = 4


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
def move_rows(
    rows: Any,
    cosine: bool,
    entries: Any,
    clusters: Any,
    signs: Any,
    scales: Any,
    base: float,
    scratch: Any,
    sums: Any,
) -> None:
    """Adds `signs[i]` times the digits of row `entries[i]` to `sums[clusters[i]]`, for every i.

    `sums` is [k, limbs, width]. Threads share it without a race by taking disjoint sets of clusters.
    """
    columns, point = rows.shape[1], address(scratch)
    _, limbs, width = sums.shape
    for i in range(len(entries)):
        if i + _AHEAD < len(entries):
            for j in range(0, columns, 64 // rows.itemsize):
                prefetch(address(rows), entries[i + _AHEAD] * columns + j)
        widen(advance(address(rows), entries[i] * columns), columns, cosine, point, width)
        target = advance(address(sums), clusters[i] * limbs * width)
        for j in range(0, width, LANES):
            rest = load(point, j, LANES) * load(address(scales), j, LANES) * splat(signs[i], LANES)
            for at in range(j, limbs * width, width):
                digits = trunc(rest)
                store(target, at, load(target, at, LANES) + convert(digits, target))
                rest = (rest - digits) * splat(base, LANES)
