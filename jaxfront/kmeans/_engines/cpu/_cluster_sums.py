"""Kernels for fixed-point sums of the rows in each cluster."""

import math
from typing import Any

from jaxfront._numba._simd import (
    absolute,
    address,
    advance,
    convert,
    keep_loops,
    lean_kernel,
    load,
    load_wide,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    trunc,
    where_less,
)
from jaxfront.kmeans._engines.cpu._points import LANES, factor_of

_AHEAD = 8


@lean_kernel
def extend_ranges(rows: Any, cosine: bool, smallest: Any, largest: Any, factors: Any) -> None:
    """Lowers each column's `smallest` nonzero magnitude and raises its `largest`, to infinity for a NaN.

    `smallest` and `largest` are as wide as a point. They and `factors`, scratch for a few rows, belong to
    the calling thread.
    """
    keep_loops()
    (n, columns), low, high = rows.shape, address(smallest), address(largest)
    step, infinity = len(factors), splat(math.inf, LANES)
    for first in range(0, n, step):
        block, count = advance(address(rows), first * columns), n - first if n - first < step else step
        for r in range(count):
            factors[r] = factor_of(advance(block, r * columns), columns, cosine)
        for j in range(0, columns, LANES):
            least, most = load(low, j, LANES), load(high, j, LANES)
            for r in range(count):
                row = advance(block, r * columns)
                prefetch(row, step * columns + j)
                sizes = minimum(
                    absolute(load_wide(row, j, columns, LANES) * splat(factors[r], LANES)), infinity
                )
                least = minimum(where_less(splat(0.0, LANES), sizes, sizes), least)
                most = maximum(sizes, most)
            store(low, j, least)
            store(high, j, most)


@lean_kernel
def move_rows(
    rows: Any,
    cosine: bool,
    entries: Any,
    old: Any,
    new: Any,
    weights: Any,
    scales: Any,
    base: float,
    low: int,
    high: int,
    sums: Any,
) -> None:
    """Moves the digits of `weights[i]` times row `entries[i]` from `sums[old[i]]` to `sums[new[i]]`.

    `sums` is [k, limbs, width]. Only the clusters [low, high) are touched, so threads that take disjoint
    ranges share it without a race.
    """
    keep_loops()
    count, (_, columns), (_, limbs, width) = len(entries), rows.shape, sums.shape
    entries, old, new, weights = address(entries), address(old), address(new), address(weights)
    for i in range(count):
        leaves, joins = low <= old[i] < high, low <= new[i] < high
        ahead = i + _AHEAD if i + _AHEAD < count else i
        if low <= old[ahead] < high or low <= new[ahead] < high:
            for j in range(0, columns, LANES):
                prefetch(address(rows), entries[ahead] * columns + j)
        if not (leaves or joins):
            continue
        row = advance(address(rows), entries[i] * columns)
        factor, weight = splat(factor_of(row, columns, cosine), LANES), splat(weights[i], LANES)
        source = advance(address(sums), old[i] * limbs * width)
        target = advance(address(sums), new[i] * limbs * width)
        for j in range(0, columns, LANES):
            rest = load_wide(row, j, columns, LANES) * factor * load(address(scales), j, LANES) * weight
            for limb in range(limbs):
                whole, at = trunc(rest), limb * width + j
                digits, rest = convert(whole, target), (rest - whole) * splat(base, LANES)
                if leaves:
                    store(source, at, load(source, at, LANES) - digits)
                if joins:
                    store(target, at, load(target, at, LANES) + digits)
