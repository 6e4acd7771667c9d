"""A curve's time at any size, from its points: sizes that rise strictly, and times above 0."""

import heapq
from typing import NamedTuple

import numpy as np

from jaxfront.cost._collectives.fit._tail import fit_tail

# Noise of this size goes both ways. A larger fall means that the point before it was slowed down.
_NOISE = 1.05
_THREE_OCTAVES = 8
# The tail's knots, as multiples of the largest size.
_TAIL_STEPS = 2.0 ** np.r_[np.arange(0.25, 4, 0.25), 4:25]


class Shape(NamedTuple):
    """The corners of the fitted lines: one at size 0, one at each point, and then those of the tail."""

    nbytes: np.ndarray
    seconds: np.ndarray
    latency_share: float  # Of the time at the largest size.


def fit_shape(nbytes: np.ndarray, seconds: np.ndarray) -> Shape:
    fitted = monotone(seconds)
    tail = fit_tail(nbytes, seconds, fitted[0])
    beyond = nbytes[-1] * _TAIL_STEPS
    return Shape(
        nbytes=np.r_[0.0, nbytes, beyond],
        seconds=np.r_[_seconds_at_size_0(nbytes, fitted), fitted, np.maximum(fitted[-1], tail(beyond))],
        latency_share=tail.latency_share,
    )


def monotone(seconds: np.ndarray) -> np.ndarray:
    """A series that never falls, and is as near as any in absolute log error. Rising times are kept."""
    lowest = _lowest_isotonic(seconds)
    highest = -_lowest_isotonic(-seconds[::-1])[::-1]
    return np.minimum(np.sqrt(lowest * highest), _NOISE * lowest)


def _lowest_isotonic(values: np.ndarray) -> np.ndarray:
    """The lowest L1 isotonic regression. The heap holds the corners of the best cost of each prefix.

    SciPy's regression is least squares, in which one slow point drags its neighbours up.
    """
    heap: list[float] = []
    best = []
    for value in values.tolist():
        heapq.heappush(heap, -value)
        if -heap[0] > value:
            heapq.heapreplace(heap, -value)
        best.append(-heap[0])
    return np.minimum.accumulate(best[::-1])[::-1]


def _seconds_at_size_0(nbytes: np.ndarray, fitted: np.ndarray) -> float:
    """By the line through the first three octaves."""
    if len(nbytes) == 1:
        return 0.0
    far = min(np.searchsorted(nbytes, _THREE_OCTAVES * nbytes[0]), len(nbytes) - 1)
    return max(0.0, fitted[0] - nbytes[0] * (fitted[far] - fitted[0]) / (nbytes[far] - nbytes[0]))
