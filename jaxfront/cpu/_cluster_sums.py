"""Kernels for fixed-point sums of the rows in each cluster."""

import math
from typing import Any

from jaxfront.cpu._jit import kernel
from jaxfront.cpu._points import LANES, factor_of
from jaxfront.cpu._simd import (
    above,
    absolute,
    address,
    advance,
    convert,
    load,
    load_wide,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    trunc,
)

_AHEAD = 4


@kernel
def extend_ranges(rows: Any, cosine: bool, smallest: Any, largest: Any) -> None:
    """Lowers each column's `smallest` nonzero magnitude and raises its `largest`, to infinity for a NaN.

    `smallest` and `largest` are as wide as a point, and belong to the calling thread.
    """
    columns, low, high = rows.shape[1], address(smallest), address(largest)
    for i in range(rows.shape[0]):
        row = advance(address(rows), i * columns)
        factor = splat(factor_of(row, columns, cosine), LANES)
        for j in range(0, columns, LANES):
            sizes = minimum(absolute(load_wide(row, j, columns, LANES) * factor), splat(math.inf, LANES))
            store(high, j, maximum(sizes, load(high, j, LANES)))
            store(low, j, minimum(above(sizes, splat(0.0, LANES)), load(low, j, LANES)))


@kernel
def add_rows(
    rows: Any, cosine: bool, entries: Any, clusters: Any, weights: Any, scales: Any, base: float, sums: Any
) -> None:
    """Adds the digits of `weights[i]` times row `entries[i]` to `sums[clusters[i]]`, for every i.

    `sums` is [k, limbs, width]. Threads share it without a race by taking disjoint sets of clusters.
    """
    columns, count = rows.shape[1], len(entries)
    _, limbs, width = sums.shape
    for i in range(count):
        row = advance(address(rows), entries[i] * columns)
        ahead = advance(address(rows), entries[i + _AHEAD if i + _AHEAD < count else i] * columns)
        factor, weight = splat(factor_of(row, columns, cosine), LANES), splat(weights[i], LANES)
        target = advance(address(sums), clusters[i] * limbs * width)
        for j in range(0, columns, LANES):
            prefetch(ahead, j)
            rest = load_wide(row, j, columns, LANES) * factor * load(address(scales), j, LANES) * weight
            for limb in range(limbs):
                digits, at = trunc(rest), limb * width + j
                store(target, at, load(target, at, LANES) + convert(digits, target))
                rest = (rest - digits) * splat(base, LANES)
