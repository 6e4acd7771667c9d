"""The answer to how long a collective takes."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Floats and a string for one payload, and arrays of their shape for an array of payloads.

    Attributes:
        seconds: The time of one call.
        source: "measured" at a size that was timed, "interpolated" between two, "extrapolated" outside them,
            and "analytical" from a `Network`.
        low, high: The error band in seconds, from held-out points. Both are None for an analytical answer and
            for a curve with too few sizes to hold any out.
    """

    seconds: Any
    source: Any
    low: Any = None
    high: Any = None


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
