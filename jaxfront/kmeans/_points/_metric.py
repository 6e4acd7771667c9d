"""Which metric centroids are used under: the caller's, or else the one that they were fitted with."""

from typing import Literal, SupportsIndex, get_args

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.kmeans._points._source import Source

Metric = Literal["euclidean", "cosine"]

_CENTROID_TOLERANCE = 5e-3  # They may have been stored as bfloat16, or as short decimals.
_ROW_TOLERANCE = 1e-5
_BLOCK_VALUES = 1 << 18


class CosineCentroids(np.ndarray):
    """Centroids that were fitted under cosine. Slices and copies stay so, and what is computed is plain."""

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray:
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """A pickle holds a plain array, so that it loads without this package."""
        return self.view(np.ndarray).__reduce_ex__(protocol)


def with_metric(centroids: np.ndarray, cosine: bool) -> np.ndarray:
    """A fit's centroids as the user gets them, in a type that tells their metric."""
    return centroids.view(CosineCentroids) if cosine else centroids


def _are_from_cosine_fit(centroids: object) -> bool:
    """The type alone would not do, since `np.zeros_like` and its kin hand it on to other values."""
    return isinstance(centroids, CosineCentroids) and _have_length_one(centroids, _CENTROID_TOLERANCE)


def metric_of(centroids: object, metric: Metric | None) -> Metric:
    """`metric`, checked, or for None the centroids' own."""
    if metric is None:
        return "cosine" if _are_from_cosine_fit(centroids) else "euclidean"
    if metric not in get_args(Metric):
        raise InputError(f"metric is {metric!r}; give 'euclidean' or 'cosine'.")
    return metric


def metric_of_fit(init: object, metric: Metric | None) -> Metric:
    """A fit may go on under the metric of `init` or start from it under the other, so it must say which."""
    if metric is None and _are_from_cosine_fit(init):
        raise InputError(
            "init was fitted with metric='cosine', and this fit names no metric; give metric='cosine' or "
            "metric='euclidean'."
        )
    return metric_of(init, metric)


def refuse_if_perhaps_cosine(centroids: np.ndarray, source: Source, rows: range) -> None:
    """Refuses to guess the metric of plain centroids that look as if a cosine fit had made and saved them.

    On rows of length one the two metrics agree.
    """
    if not _have_length_one(centroids, _CENTROID_TOLERANCE):
        return
    step = max(1, _BLOCK_VALUES // source.columns)
    buffer = np.empty((min(step, len(rows)), source.columns), source.dtype)
    for start in rows[::step]:
        block = buffer[: rows.stop - start]
        source.read_into(start, block)
        if not _have_length_one(block, _ROW_TOLERANCE):
            raise InputError(
                f"The centroids have length one, as after a fit with metric='cosine', but the rows of "
                f"{source.name} do not; give the metric of the fit, metric='cosine' or metric='euclidean'."
            )


def _have_length_one(rows: np.ndarray, tolerance: float) -> bool:
    """A row with NaN passes, to be refused later by its number."""
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(np.asarray(rows, np.float64), axis=-1)
    return not (np.abs(lengths - 1) > tolerance).any()
