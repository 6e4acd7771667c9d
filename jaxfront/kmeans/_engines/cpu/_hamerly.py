"""Skipping the centroids that cannot have come near a row since its last search.

A row's Hamerly bound (Hamerly, 2010) is a lower bound, from the previous search, on its distance to every
centroid but its own. A centroid has come no nearer than it has moved. Centroids are packed by falling shift,
so a row needs only a prefix of them, or none. There are a few lengths of prefix, the levels, and rows wait in
one queue for each level until a block is full.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._jit import inline
from jaxfront._numba._pointers import Pointer, advance
from jaxfront._numba._simd import Vector, if_less, minimum, splat, sqrt
from jaxfront.kmeans._engines.cpu._points import LANES, SLACK

LEVELS = 7  # No centroid, 1/32 of them, 1/16, ... and all.
QUEUE_CAPACITY = 128  # Two of the largest blocks.
# A row may skip centroids that moved by less than this share of its margin. The rest is for later searches.
_SPENT_SHARE = 0.75


class Ranking(NamedTuple):
    """Centroids by falling shift.

    Attributes:
      order: The centroid at each place. The last is repeated to fill the longest prefix.
      places: The place of each centroid.
      prefixes: For each level, the number of places that its rows are searched against.
      skipped_shifts: For each level, the largest shift beyond its prefix, rounded up, or minus infinity where
        no centroid is left.
    """

    order: NDArray[np.int32]
    places: NDArray[np.int32]
    prefixes: NDArray[np.intp]
    skipped_shifts: NDArray[np.float64]


def rank_by_shift(k: int, shifts: NDArray[np.float64] | None, unit: int) -> Ranking:
    """Ranks `k` centroids, with prefixes that are multiples of `unit`.

    `shifts` bounds how far each has moved since the Hamerly bounds were found. None is any distance.
    """
    if shifts is None:
        return _unranked(k, unit)
    shifts = shifts * (1 + SLACK)
    order = np.argsort(-shifts, kind="stable").astype(np.int32)
    places = np.empty_like(order)
    places[order] = np.arange(k)
    units = math.ceil(k / unit)
    padded = order.take(np.arange(units * unit), mode="clip")
    prefixes = unit * np.array([0, *(math.ceil(units / 2**i) for i in reversed(range(LEVELS - 1)))])
    skipped_shifts = np.append(shifts[order], -np.inf)[np.minimum(prefixes, k)]
    skipped_shifts[:-1][prefixes[:-1] >= k] = np.inf  # One queue is enough for the rows that need them all.
    return Ranking(padded, places, prefixes, skipped_shifts)


@functools.lru_cache(8)  # Seeding makes many small searches.
def _unranked(k: int, unit: int) -> Ranking:
    return rank_by_shift(k, np.full(k, np.inf), unit)


@inline
def levels_of(
    distances: Vector, lower_bounds: Vector, skipped_shifts: Pointer[float]
) -> tuple[Vector, Vector]:
    """The lowest level that will do for each of some rows, and the largest shift that it skips."""
    margin = (lower_bounds - sqrt(distances) * (1 + SLACK)) * _SPENT_SHARE
    levels = splat(LEVELS - 1.0, LANES)
    skipped = splat(-math.inf, LANES)
    for level in range(LEVELS - 2, -1, -1):
        shift = skipped_shifts[level]
        levels = if_less(shift, margin, level, levels)
        skipped = if_less(shift, margin, shift, skipped)
    return levels, skipped


class Queues(NamedTuple):
    """The rows that wait at each level. Those of level 0 need no search, so nothing reads that queue.

    Attributes:
      entries: The rows' numbers, [LEVELS, QUEUE_CAPACITY].
      factors: What makes points of them, in the same shape.
      lengths: How many wait at each level.
    """

    entries: NDArray[np.intp]
    factors: NDArray[np.float64]
    lengths: NDArray[np.intp]

    @classmethod
    def empty(cls) -> "Queues":
        shape = LEVELS, QUEUE_CAPACITY
        return cls(np.zeros(shape, np.intp), np.zeros(shape), np.zeros(LEVELS, np.intp))


class Block(NamedTuple):
    """The `size` rows of one `level` that are searched together. It holds until the next `push`."""

    entries: Pointer[int]
    factors: Pointer[float]
    size: int
    level: int


@inline
def push(queues: Queues, level: int, entry: int, factor: float) -> None:
    length = queues.lengths[level]
    queues.entries[level * QUEUE_CAPACITY + length] = entry
    queues.factors[level * QUEUE_CAPACITY + length] = factor
    queues.lengths[level] = length + 1


@inline
def pop_block(queues: Queues, least: int, most: int) -> Block:
    """Takes up to `most` rows from the longest queue, or none if it has fewer than `least`."""
    level = 1
    for other in range(2, LEVELS):
        level = other if queues.lengths[other] > queues.lengths[level] else level
    length = queues.lengths[level]
    size = minimum(length, most) if length >= least else 0
    queues.lengths[level] = length - size
    start = level * QUEUE_CAPACITY + length - size
    return Block(advance(queues.entries, start), advance(queues.factors, start), size, level)
