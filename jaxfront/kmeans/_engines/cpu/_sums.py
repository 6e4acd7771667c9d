"""Kernels for the fixed-point sums of the rows in each cluster."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._jit import lean_kernel
from jaxfront._numba._pointers import advance, load, load_float64, pointers, prefetch_to_l2, store
from jaxfront._numba._simd import absolute, convert, if_less, maximum, minimum, no_unrolling, trunc
from jaxfront.kmeans._engines.cpu._points import LANES, Rows, factor_of

_ROWS_AHEAD = 8


@lean_kernel
def extend_ranges(
    rows: Rows, smallest: NDArray[np.float64], largest: NDArray[np.float64], factors: NDArray[np.float64]
) -> None:
    """Lowers each column's `smallest` nonzero magnitude and raises its `largest`, to infinity for a NaN.

    `smallest` and `largest` are as wide as a point. They and `factors`, scratch for a few rows, belong to
    the calling thread.
    """
    no_unrolling()
    step = len(factors)
    rows = pointers(rows)
    smallest = pointers(smallest)
    largest = pointers(largest)
    factors = pointers(factors)
    for first in range(0, rows.size, step):
        count = minimum(rows.size - first, step)
        for r in range(count):
            factors[r] = factor_of(rows, first + r)
        for j in range(0, rows.columns, LANES):
            least = load(smallest, j, LANES)
            most = load(largest, j, LANES)
            for r in range(count):
                row = advance(rows.values, (first + r) * rows.columns)
                prefetch_to_l2(row, step * rows.columns + j)
                sizes = minimum(absolute(load_float64(row, j, rows.columns, LANES) * factors[r]), math.inf)
                least = minimum(if_less(0.0, sizes, sizes, math.inf), least)
                most = maximum(sizes, most)
            store(smallest, j, least)
            store(largest, j, most)


class SumsShare(NamedTuple):
    """The part of the sums that one thread updates.

    Attributes:
      digits: [k, limbs, width], the most significant limb first.
      limbs: The digits of a sum.
      base: What a digit is worth in those of the next limb.
      scales: What each column is multiplied by, so that its whole part is the first digit.
      start, stop: The range of clusters. Threads with disjoint ranges share `digits` without a race.
    """

    digits: NDArray[np.int64]
    limbs: int
    base: float
    scales: NDArray[np.float64]
    start: int
    stop: int


@lean_kernel
def move_rows(
    rows: Rows,
    entries: NDArray[np.intp],
    old: NDArray[np.int32],
    new: NDArray[np.int32],
    weights: NDArray[np.float64],
    sums: SumsShare,
) -> None:
    """Moves the digits of `weights[i]` times row `entries[i]` from cluster `old[i]` to cluster `new[i]`."""
    no_unrolling()
    count = len(entries)
    rows = pointers(rows)
    entries = pointers(entries)
    old = pointers(old)
    new = pointers(new)
    weights = pointers(weights)
    sums = pointers(sums)
    for i in range(count):
        ahead = i + _ROWS_AHEAD if i + _ROWS_AHEAD < count else i
        if sums.start <= old[ahead] < sums.stop or sums.start <= new[ahead] < sums.stop:
            for j in range(0, rows.columns, LANES):
                prefetch_to_l2(rows.values, entries[ahead] * rows.columns + j)
        leaves = sums.start <= old[i] < sums.stop
        joins = sums.start <= new[i] < sums.stop
        if not (leaves or joins):
            continue
        row = advance(rows.values, entries[i] * rows.columns)
        factor = factor_of(rows, entries[i])
        weight = weights[i]
        source = advance(sums.digits, old[i] * sums.limbs * rows.width)
        target = advance(sums.digits, new[i] * sums.limbs * rows.width)
        for j in range(0, rows.columns, LANES):
            rest = load_float64(row, j, rows.columns, LANES) * factor * load(sums.scales, j, LANES) * weight
            for limb in range(sums.limbs):
                whole = trunc(rest)
                digits = convert(whole, np.int64)
                rest = (rest - whole) * sums.base
                at = limb * rows.width + j
                if leaves:
                    store(source, at, load(source, at, LANES) - digits)
                if joins:
                    store(target, at, load(target, at, LANES) + digits)
