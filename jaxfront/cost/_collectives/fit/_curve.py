"""One group's fitted curve, with the errors and the band that held-out points give it."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxfront.cost._collectives.fit._curve_shape import monotone, shape

_FOLDS = 5
_REACH = 8
_BACKTEST_REACHES = (2, 4, _REACH)
_COVERAGE = 0.9
_NEIGHBOURS = 40
_LATENCY_BOUND = 0.5


class Knots(NamedTuple):
    """The corners of the lines that answer, from size 0. The last segment goes on for ever."""

    nbytes: tuple[float, ...]
    seconds: tuple[float, ...]
    low: tuple[float, ...] | None
    high: tuple[float, ...] | None


@dataclasses.dataclass(frozen=True)
class Curve:
    """Time against payload, for one operation on one group.

    Attributes:
        nbytes, seconds: The measured points by rising size, with repeats merged by their median.
        origin: Where they come from.
        interpolation_error: The mean absolute error, as a fraction, at every fifth size but the last, of a
            fit to the others. None if there are too few sizes.
        extrapolation_error: Likewise at the sizes above an eighth of the largest, of a fit to the rest.
    """

    op: str
    devices: int
    devices_per_node: int
    origin: str
    nbytes: tuple[int, ...] = dataclasses.field(repr=False)
    seconds: tuple[float, ...] = dataclasses.field(repr=False)
    interpolation_error: float | None
    extrapolation_error: float | None
    _knots: Knots = dataclasses.field(repr=False)


def fit_curve(op: str, devices: int, per_node: int, origin: str, points: dict[int, float]) -> Curve:
    """`points` has the time at each size."""
    sizes = sorted(points)
    nbytes, seconds = np.array(sizes, np.float64), np.array([points[size] for size in sizes])
    inside = _interpolation_ratios(nbytes, seconds)
    beyond = {reach: _extrapolation_ratios(nbytes, seconds, reach) for reach in _BACKTEST_REACHES}
    return Curve(
        *(op, devices, per_node, origin, tuple(sizes), tuple(seconds.tolist())),
        interpolation_error=_mean_error(inside[_FOLDS - 2 :: _FOLDS]),
        extrapolation_error=_mean_error(beyond[_REACH]),
        _knots=_knots(nbytes, seconds, inside, list(beyond.values())),
    )


def _interpolation_ratios(nbytes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Predicted over measured time at each size but the two ends, with every fifth held out in turn."""
    ratios, index = np.ones(len(nbytes)), np.arange(len(nbytes))
    for fold in range(_FOLDS):
        held = (index % _FOLDS == fold) & (index > 0) & (index < index[-1])
        ratios[held] = np.interp(nbytes[held], nbytes[~held], monotone(seconds[~held])) / seconds[held]
    return ratios[1:-1]


def _extrapolation_ratios(nbytes: np.ndarray, seconds: np.ndarray, reach: int) -> np.ndarray:
    """Predicted over measured time at the sizes above 1 / `reach` of the largest."""
    kept = nbytes <= nbytes[-1] / reach
    if not kept.any():
        return np.empty(0)
    sizes, times, _ = shape(nbytes[kept], seconds[kept])
    return np.interp(nbytes[~kept], sizes, times) / seconds[~kept]


def _mean_error(ratios: np.ndarray) -> float | None:
    return float(np.mean(np.abs(ratios - 1))) if len(ratios) else None


def _factor(ratios: np.ndarray) -> np.ndarray:
    """The factor within which a new point should lie, by the conformal quantile along the last axis."""
    count = ratios.shape[-1]
    rank = min(count, math.ceil(_COVERAGE * (count + 1)))
    return np.sort(np.maximum(ratios, 1 / ratios))[..., rank - 1]


def _knots(nbytes: np.ndarray, seconds: np.ndarray, inside: np.ndarray, beyond: list[np.ndarray]) -> Knots:
    sizes, times, tail = shape(nbytes, seconds)
    if not len(inside):
        return Knots(tuple(sizes.tolist()), tuple(times.tolist()), None, None)

    # Noise differs along a curve, so each point's band comes from the held-out points nearest to it.
    width, last = min(_NEIGHBOURS, len(inside)), len(nbytes)
    windows = _factor(np.lib.stride_tricks.sliding_window_view(inside, width))
    nearest = np.clip(np.arange(len(sizes)) - 2 - width // 2, 0, len(windows) - 1)
    factors = windows[nearest]
    worst = max([factors[last], *(_factor(ratios) for ratios in beyond if len(ratios))])
    # The backtests reach 3 octaves. Further out, their error grows like a random walk's.
    octaves = np.log2(sizes[last + 1 :] / nbytes[-1])
    factors[last + 1 :] = worst ** np.sqrt(np.clip(octaves / np.log2(_REACH), 1, 4))
    low, high = times / factors, times * factors

    # No point was held out below the smallest size, and a smaller payload takes no longer.
    high[0] = high[1]
    if times[0] < _LATENCY_BOUND * times[1]:
        low[0] = 0.0
    if tail.latency > _LATENCY_BOUND:  # No point has shown the bandwidth, which may be the least seen so far.
        high[last:] = np.maximum(high[last:], high[last] * sizes[last:] / sizes[last])
    return Knots(*(tuple(values.tolist()) for values in (sizes, times, low, high)))
