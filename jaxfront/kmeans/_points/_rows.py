"""What a row means as a point, and which rows cannot be one."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxfront._core._errors import InputError
from jaxfront._io.matrix._in_memory import dense
from jaxfront._io.matrix._rows import real_dtype

LARGEST_VALUE = 1e140
"""Sums of squared distances between smaller values cannot overflow float64."""

_SMALLEST_SCALE = 1e-140


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """float32 if that holds every value of `dtype`, and float64 otherwise."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """`rows` at length one, in float64. A row with no direction becomes NaN."""
    rows = rows.astype(np.float64)
    with np.errstate(all="ignore"):
        squares = np.square(rows).sum(1, keepdims=True)
        has_direction = (squares > 1e-290) & (squares < np.inf)
        return rows / np.sqrt(np.where(has_direction, squares, np.nan))


def as_points(rows: np.ndarray, cosine: bool) -> np.ndarray:
    """`rows` in float64, and at length one under cosine."""
    return unit_rows(rows) if cosine else rows.astype(np.float64)


def digest(array: np.ndarray) -> str:
    """The SHA-256 of an array's values as little-endian float64."""
    return hashlib.sha256(np.ascontiguousarray(array, "<f8").data).hexdigest()


def check_rows(name: str, rows: np.ndarray, cosine: bool, first_row: int = 0) -> None:
    """Refuses the first of `rows` that is no point."""
    usable = np.abs(rows) <= min(LARGEST_VALUE, float(np.finfo(rows.dtype).max))
    bad = ~usable.all(1)
    if cosine:
        bad |= np.isnan(unit_rows(rows)[:, 0])
    if not bad.any():
        return
    row = int(bad.argmax())
    if usable[row].all():
        raise InputError(
            f"In {name}, row {first_row + row} has length zero, so it has no direction; "
            "drop it or use metric='euclidean'."
        )
    column = int(usable[row].argmin())
    value = rows[row, column]
    cause = (
        "is too large to square; rescale the data" if np.isfinite(value) else "is not finite; drop or fill it"
    )
    shown = "NaN" if np.isnan(value) else value
    raise InputError(f"In {name}, row {first_row + row} has {shown} in column {column}, which {cause}.")


def check_scale(name: str, largest: float) -> None:
    """Refuses values, of which `largest` is the largest magnitude, whose squared differences underflow."""
    if 0 < largest < _SMALLEST_SCALE:
        raise InputError(
            f"In {name}, no value exceeds {largest:.3g}, which is too small to square; rescale the data."
        )


def check_centroid_shape(name: str, shape: Sequence[int], columns: int) -> None:
    """Refuses centroids that do not match rows of `columns` columns."""
    if len(shape) != 2 or shape[0] < 1 or shape[1] != columns:
        raise InputError(
            f"{name} has shape {tuple(shape)}, but the data has {columns} columns; "
            f"give an array of shape (k, {columns})."
        )


def as_array(name: str, values: ArrayLike) -> np.ndarray:
    """`values` as a NumPy array of real numbers."""
    try:
        array = dense(name, values)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array; give rows of equal length.") from error
    real_dtype(name, array.dtype)
    return array


def checked_centroids(name: str, values: ArrayLike, columns: int, cosine: bool) -> np.ndarray:
    """A checked float64 copy of the user's centroids."""
    centroids = as_array(name, values).astype(np.float64)
    check_centroid_shape(name, centroids.shape, columns)
    check_rows(name, centroids, cosine)
    return centroids
