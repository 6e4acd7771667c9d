"""One group's fitted curve, with the errors and the band that held-out points give it.

Among the measured sizes, every fifth is held out in turn, and a size's band is the 90% conformal quantile of
the errors at the nearest 40. Above them it is the worst such quantile of three backtests: fits to the sizes
up to a half, a quarter and an eighth of the largest. It widens past 8 times the largest size.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxfront.cost._collectives.fit._shape import Shape, fit_shape, monotone

_FOLDS = 5
_REACH = 8  # How many times its largest size the longest backtest predicts.
_BACKTEST_REACHES = (2, 4, _REACH)
_COVERAGE = 0.9
_NEIGHBOURS = 40
_MOSTLY_LATENCY = 0.5


class Knots(NamedTuple):
    """The corners of a curve's straight lines: size 0, each measured size, and some beyond.

    The last line goes on for ever. `low` and `high` are None if there are too few sizes to hold any out.
    """

    nbytes: tuple[float, ...]
    seconds: tuple[float, ...]
    low: tuple[float, ...] | None
    high: tuple[float, ...] | None


@dataclasses.dataclass(frozen=True)
class Curve:
    """Time against payload, for one operation on one group of devices.

    One model serves every file. Straight lines join the measured times, which are first made to rise, by
    isotonic regression. Below them runs the line through the first three octaves, and above them a robust fit
    to the top three. The error band is the 90% conformal quantile of the errors at held-out sizes.

    Attributes:
        op: The operation.
        devices: The size of the group.
        devices_per_node: How many of them share a node.
        origin: Where the points come from.
        nbytes: The measured sizes, rising.
        seconds: The measured time at each, with repeats merged by their median.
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
    nbytes = np.array(sizes, np.float64)
    seconds = np.array([points[size] for size in sizes])
    inside = _interpolation_ratios(nbytes, seconds)
    beyond = {reach: _extrapolation_ratios(nbytes, seconds, reach) for reach in _BACKTEST_REACHES}
    shape = fit_shape(nbytes, seconds)
    low, high = _band(shape, nbytes, inside, list(beyond.values())) if len(inside) else (None, None)
    return Curve(
        op=op,
        devices=devices,
        devices_per_node=per_node,
        origin=origin,
        nbytes=tuple(sizes),
        seconds=tuple(seconds.tolist()),
        interpolation_error=_mean_error(inside[_FOLDS - 2 :: _FOLDS]),
        extrapolation_error=_mean_error(beyond[_REACH]),
        _knots=Knots(tuple(shape.nbytes.tolist()), tuple(shape.seconds.tolist()), low, high),
    )


def _interpolation_ratios(nbytes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Predicted over measured time at each size but the two ends, with every fifth held out in turn."""
    ratios = np.ones(len(nbytes))
    index = np.arange(len(nbytes))
    for fold in range(_FOLDS):
        held = (index % _FOLDS == fold) & (index > 0) & (index < index[-1])
        ratios[held] = np.interp(nbytes[held], nbytes[~held], monotone(seconds[~held])) / seconds[held]
    return ratios[1:-1]


def _extrapolation_ratios(nbytes: np.ndarray, seconds: np.ndarray, reach: int) -> np.ndarray:
    """Predicted over measured time at the sizes above 1 / `reach` of the largest."""
    kept = nbytes <= nbytes[-1] / reach
    if not kept.any():
        return np.empty(0)
    shape = fit_shape(nbytes[kept], seconds[kept])
    return np.interp(nbytes[~kept], shape.nbytes, shape.seconds) / seconds[~kept]


def _mean_error(ratios: np.ndarray) -> float | None:
    return float(np.mean(np.abs(ratios - 1))) if len(ratios) else None


def _conformal_factor(ratios: np.ndarray) -> np.ndarray:
    """The factor within which a new point should lie, by the conformal quantile along the last axis."""
    count = ratios.shape[-1]
    rank = min(count, math.ceil(_COVERAGE * (count + 1)))
    return np.sort(np.maximum(ratios, 1 / ratios))[..., rank - 1]


def _band(
    shape: Shape, measured_nbytes: np.ndarray, inside: np.ndarray, beyond: list[np.ndarray]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The low and high time at each knot, from the held-out ratios `inside` the points and `beyond` them."""
    sizes, times = shape.nbytes, shape.seconds
    last = len(measured_nbytes)  # The knot of the largest measured size, since knot 0 is size 0.

    # Noise differs along a curve, so each knot's band comes from the held-out points nearest to it.
    width = min(_NEIGHBOURS, len(inside))
    windows = _conformal_factor(np.lib.stride_tricks.sliding_window_view(inside, width))
    nearest = np.clip(np.arange(len(sizes)) - 2 - width // 2, 0, len(windows) - 1)  # `inside[0]` is knot 2.
    factors = windows[nearest]

    # The backtests reach 3 octaves. Further out, their error grows like a random walk's.
    worst = max([factors[last], *(_conformal_factor(ratios) for ratios in beyond if len(ratios))])
    octaves = np.log2(sizes[last + 1 :] / measured_nbytes[-1])
    factors[last + 1 :] = worst ** np.sqrt(np.clip(octaves / np.log2(_REACH), 1, 4))
    low, high = times / factors, times * factors

    # No point was held out below the smallest size, and a smaller payload takes no longer.
    high[0] = high[1]
    if times[0] < _MOSTLY_LATENCY * times[1]:
        low[0] = 0.0
    # If no point has shown the bandwidth, it may stay as low as it is at the largest size.
    if shape.latency_share > _MOSTLY_LATENCY:
        high[last:] = np.maximum(high[last:], high[last] * sizes[last:] / sizes[last])
    return tuple(low.tolist()), tuple(high.tolist())
