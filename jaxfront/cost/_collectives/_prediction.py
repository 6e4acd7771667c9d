"""The answer to how long a collective takes."""

import dataclasses
from typing import Generic, TypeVar

import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError

_Seconds = TypeVar("_Seconds", bound=float | np.ndarray)
_Source = TypeVar("_Source", bound=str | np.ndarray)


@dataclasses.dataclass(frozen=True)
class Prediction(Generic[_Seconds, _Source]):
    """How long a collective takes: floats and a string for one payload, and arrays for an array of payloads.

    Attributes:
        seconds: The time of one call. It is never negative, and never falls as the payload grows.
        source: "measured" at a size that was timed, "interpolated" between two, "extrapolated" outside them,
            and "analytical" from a `Network`.
        low: The lower end of the error band, in seconds. The band comes from held-out points, so it is None
            for an analytical answer and for a curve of one or two sizes.
        high: The upper end of that band.
    """

    seconds: _Seconds
    source: _Source
    low: _Seconds | None = None
    high: _Seconds | None = None


def payloads(nbytes: npt.ArrayLike) -> np.ndarray:
    """`nbytes` as float64, or an error if any is not a size."""
    try:
        given = np.asarray(nbytes)
        is_huge_integer = given.dtype == object and all(type(one) is int for one in given.flat)
        sizes = given.astype(np.float64, copy=False) if given.dtype.kind in "iuf" or is_huge_integer else None
    except (ValueError, OverflowError):
        sizes = None
    if sizes is None:
        raise InputError(f"nbytes is {nbytes!r:.60}; give a number of bytes, or an array of them.")
    if sizes.size and not (sizes.min() >= 0 and sizes.max() < np.inf):
        bad = sizes[~((sizes >= 0) & (sizes < np.inf))][0]
        raise InputError(f"nbytes has the value {bad:g}; give finite sizes of at least 0.")
    return sizes
