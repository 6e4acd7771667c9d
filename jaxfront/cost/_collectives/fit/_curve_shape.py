"""A curve's time at any size, from its points: sizes that rise strictly, and times above 0."""

import heapq

import numpy as np

from jaxfront.cost._collectives.fit._tail import Tail, fit_tail

# Noise of this size goes both ways. A larger fall means that the point before it was slowed down.
_NOISE = 1.05
_BELOW_SPAN = 8
_TAIL_STEPS = 2.0 ** np.r_[np.arange(0.25, 4, 0.25), 4:25]


def monotone(seconds: np.ndarray) -> np.ndarray:
    """A series that never falls, and is as near as any in absolute log error. Rising times are kept."""
    lowest, highest = _lowest_isotonic(seconds), -_lowest_isotonic(-seconds[::-1])[::-1]
    return np.minimum(np.sqrt(lowest * highest), _NOISE * lowest)


def _lowest_isotonic(values: np.ndarray) -> np.ndarray:
    """L1 isotonic regression. The heap holds the corners of the best cost of each prefix."""
    heap: list[float] = []
    best = []
    for value in values.tolist():
        heapq.heappush(heap, -value)
        if -heap[0] > value:
            heapq.heapreplace(heap, -value)
        best.append(-heap[0])
    return np.minimum.accumulate(best[::-1])[::-1]


def shape(nbytes: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray, Tail]:
    """The corners of the fitted line: one at size 0, one at each point, and then those of the tail."""
    fitted = monotone(seconds)
    tail = fit_tail(nbytes, seconds, fitted[0])
    beyond = nbytes[-1] * _TAIL_STEPS
    return (
        np.r_[0.0, nbytes, beyond],
        np.r_[_latency(nbytes, fitted), fitted, np.maximum(fitted[-1], tail(beyond))],
        tail,
    )


def _latency(nbytes: np.ndarray, fitted: np.ndarray) -> float:
    """Where the line through the first three octaves meets size 0."""
    if len(nbytes) == 1:
        return 0.0
    far = min(np.searchsorted(nbytes, _BELOW_SPAN * nbytes[0]), len(nbytes) - 1)
    return max(0.0, fitted[0] - nbytes[0] * (fitted[far] - fitted[0]) / (nbytes[far] - nbytes[0]))
