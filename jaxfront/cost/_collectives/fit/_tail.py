"""How a curve goes on past its largest size.

With u the size over the largest, the time is `seconds * (fixed + ramp * u**0.25 + (1 - fixed - ramp) * u)`.
Two hypotheses about the top three octaves set those shares, each with one free share `bend`:

- One algorithm serves every size. `fixed` is the share that the smallest sizes already take, and `bend` of
  the rest is `ramp`, which grows slower than the payload because bandwidth is still rising.
- The large sizes have their own algorithm, as is usual between nodes, and so their own latency. The time is a
  straight line: `fixed` is `bend`, and there is no `ramp`.

Three octaves of a sweep are four points, which cannot fix a slope if they are noisy. So `seconds` and each
`bend` are posterior medians, over a grid that also spans the noise, and the hypotheses are averaged by their
posterior odds. Smooth points decide for themselves. Noisy ones leave it to the prior, which expects little
bend, and so nearly constant bandwidth, in a curve that is far above its latency or that is noisy.
"""

from typing import NamedTuple

import numpy as np

_RAMP_POWER = 0.25
_OCTAVES = 3
_MOST_LATENCY_SHARE = 0.98

# The grid's axes are hypothesis, bend, offset and noise. The offset is the log of `seconds` over the time
# that was measured at the largest size.
_BEND_LOGITS = np.linspace(-6, 4, 21)
_BENDS = 1 / (1 + np.exp(-_BEND_LOGITS))
_LOG_OFFSETS = 0.01 * np.sinh(np.linspace(-5, 5, 25))
_NOISES = np.array([0.002, 0.008, 0.025, 0.08])

_CLEAN_NOISE = 0.025
_SLOWDOWN_WIDTH = 1.5  # A point is more often too slow than too fast.
# For each hypothesis: its prior odds, and the width of its prior on the logit of `bend`.
_ODDS = np.array([1.0, 0.5])
_PRIOR_WIDTHS = np.array([0.75, 2.0])


class Tail(NamedTuple):
    """`latency_share` is the share of `seconds` that the smallest sizes already take."""

    nbytes: float
    seconds: float
    latency_share: float
    fixed: float
    ramp: float

    def __call__(self, nbytes: np.ndarray) -> np.ndarray:
        return self.seconds * _growth(nbytes / self.nbytes, self.fixed, self.ramp)


def fit_tail(nbytes: np.ndarray, seconds: np.ndarray, first_seconds: float) -> Tail:
    """`first_seconds` is the fitted time at the smallest size."""
    sizes, times = _top_points(nbytes, seconds)
    if len(sizes) == 1:  # The sizes are too close together to show a slope.
        return Tail(sizes[0], times[0], 0.0, 0.0, 0.0)
    smallest = nbytes[0] / sizes[0]
    latency = float(np.clip((first_seconds / times[0] - smallest) / (1 - smallest), 0, _MOST_LATENCY_SHARE))

    cell_widths = np.gradient(_LOG_OFFSETS)[:, None]
    posterior = _log_likelihood(sizes, times, latency) + _log_prior(latency) + np.log(cell_widths)
    weights = np.exp(posterior - posterior.max()).sum(-1)  # By hypothesis, bend and offset.
    offset = _weighted_median(_LOG_OFFSETS, weights.sum((0, 1)))
    bends = np.array([_weighted_median(_BENDS, hypothesis) for hypothesis in weights.sum(2)])
    fixed, ramp = np.average(_shares(latency, bends), axis=1, weights=weights.sum((1, 2)))
    return Tail(sizes[0], times[0] * np.exp(offset), latency, fixed, ramp)


def _growth(u: np.ndarray, fixed: float | np.ndarray, ramp: float | np.ndarray) -> np.ndarray:
    return fixed + ramp * u**_RAMP_POWER + (1 - fixed - ramp) * u


def _shares(latency: float, bends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`fixed` and `ramp`. The first axis of `bends` and of both results is the hypothesis."""
    same, own = bends
    fixed = np.array([np.full_like(same, latency), own])
    ramp = np.array([(1 - latency) * same, np.zeros_like(own)])
    return fixed, ramp


def _top_points(nbytes: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One median point for each half octave, from the largest down, since close sizes err together."""
    bins = np.round(2 * np.log2(nbytes[-1] / nbytes))
    filled = np.unique(bins)
    members = [bins == one for one in filled[: max(3, np.count_nonzero(filled <= 2 * _OCTAVES))]]
    sizes = np.array([np.median(nbytes[member]) for member in members])
    return sizes, sizes * [np.median(seconds[member] / nbytes[member]) for member in members]


def _log_likelihood(sizes: np.ndarray, times: np.ndarray, latency: float) -> np.ndarray:
    """Over the grid. Student's t lets any one point be wrong."""
    u = sizes / sizes[0]
    fixed, ramp = _shares(latency, np.array([_BENDS, _BENDS])[..., None])
    misfit = np.log(times / times[0] / _growth(u, fixed, ramp))  # By hypothesis, bend and point.
    # Lower octaves count for less, as they may be of another algorithm.
    spread = _NOISES[:, None] * np.hypot(1, 2 * np.log2(u) ** 2)
    scores = (misfit[..., None, None, :] - _LOG_OFFSETS[:, None, None]) / spread
    scores = np.where(scores > 0, scores / _SLOWDOWN_WIDTH, scores)
    return (_log_student(scores, 3) - np.log(spread)).sum(-1)


def _log_prior(latency: float) -> np.ndarray:
    """Over the grid."""
    expected_bend = np.sqrt(np.clip(latency, 0.002, 0.3))
    center = np.log(expected_bend / (1 - expected_bend)) - np.log1p((_NOISES / _CLEAN_NOISE) ** 2)
    odds = _ODDS[:, None, None, None]
    widths = _PRIOR_WIDTHS[:, None, None, None]
    return _log_student((_BEND_LOGITS[:, None, None] - center) / widths, 4) + np.log(odds / widths)


def _log_student(scores: np.ndarray, freedom: int) -> np.ndarray:
    return -(freedom + 1) / 2 * np.log1p(scores**2 / freedom)


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.interp(weights.sum() / 2, np.cumsum(weights) - weights / 2, values))
