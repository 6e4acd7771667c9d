"""Skipping the centroids that cannot have come near a row since its last search.

A row's floor (Hamerly, 2010) is a lower bound, from the previous search, on its distance to every centroid
but its own. A centroid has come no nearer than it has moved. Centroids are packed by falling move, so a row
needs only the first few panels, or none. Rows wait in one queue for each such reach until a block is full.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxfront._numba._simd import if_less, keep_loops, part, root
from jaxfront.kmeans._engines.cpu._points import each
from jaxfront.kmeans._engines.cpu._screen import PANEL, SLACK

REACHES = 7  # No panel, 1/32 of them, 1/16, ... and all.
# A row may skip centroids that moved by less than this share of its lead. The rest is for later searches.
_SPENT = 0.75


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Centroids by falling move.

    Attributes:
      order, places: The centroid at each place, and the place of each centroid.
      reaches: The number of places that each queue's rows are screened against.
      drifts: The largest move beyond each reach, rounded up, or minus infinity where no centroid is left.
    """

    order: np.ndarray
    places: np.ndarray
    reaches: np.ndarray
    drifts: np.ndarray

    @classmethod
    def of(cls, k: int, moves: np.ndarray | None, unit: int = PANEL) -> "Ranking":
        """`moves` bounds how far each point has moved since the floors were found. None is any distance.

        Reaches are multiples of `unit`.
        """
        moves = np.full(k, np.inf) if moves is None else moves * (1 + SLACK)
        order = np.argsort(-moves, kind="stable").astype(np.int32)
        places = np.empty_like(order)
        places[order] = np.arange(k)
        units = -(-k // unit)
        reaches = unit * np.array([0, *(-(-units // 2**i) for i in reversed(range(REACHES - 1)))])
        drifts = np.append(moves[order], -np.inf)[np.minimum(reaches, k)]
        drifts[:-1][reaches[:-1] >= k] = np.inf  # One queue is enough for the rows that need every panel.
        return cls(order, places, reaches, drifts)


@part
def levels_of(distances: Any, floors: Any, drifts: Any) -> Any:
    """The shortest reach that will do for each of some rows, and the drift beyond it."""
    keep_loops()
    lead = (floors - root(distances) * each(1 + SLACK)) * each(_SPENT)
    levels, drift = each(REACHES - 1.0), each(-math.inf)
    for shorter in range(REACHES - 2, -1, -1):
        beyond = each(drifts[shorter])
        levels = if_less(beyond, lead, each(float(shorter)), levels)
        drift = if_less(beyond, lead, beyond, drift)
    return levels, drift


def new_queues(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each reach: room for the numbers of `length` rows, how many are waiting, and their factors."""
    return np.zeros((REACHES, length), np.intp), np.zeros(REACHES, np.intp), np.zeros((REACHES, length))


@part
def fullest(queued: Any) -> int:
    """The level with the most rows waiting. Those of level 0 need no search."""
    keep_loops()
    level = 1
    for other in range(2, REACHES):
        level = other if queued[other] > queued[level] else level
    return level
