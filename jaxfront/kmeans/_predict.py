"""Labelling a stream of rows."""

from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxfront._errors import InputError
from jaxfront.io._matrix import MatrixLike
from jaxfront.kmeans._pipeline import Budget, Pipeline, open_pipeline
from jaxfront.kmeans._space import Metric, given_centroids, is_cosine


def label_rows(pipeline: Pipeline, centroids: np.ndarray, labels: Any, distances: np.ndarray | None) -> None:
    """One sweep that fills `labels`, and `distances` if given, and refuses bad rows."""
    with pipeline.timeline.computing("update"):
        search = pipeline.engine.searcher(centroids)
    for span, chunk in pipeline.sweep("label"):
        found, squares = search(chunk)
        if not squares.max() < np.inf:
            pipeline.check(span, chunk)
        labels[span] = found
        if distances is not None:
            distances[span] = squares


@overload
def predict(
    data: MatrixLike, centroids: ArrayLike, *, return_distances: Literal[False] = False, **options: Any
) -> np.ndarray: ...


@overload
def predict(
    data: MatrixLike, centroids: ArrayLike, *, return_distances: Literal[True], **options: Any
) -> tuple[np.ndarray, np.ndarray]: ...


def predict(  # type: ignore[misc]
    data: MatrixLike,
    centroids: ArrayLike,
    *,
    metric: Metric = "euclidean",
    out: Any = None,
    return_distances: bool = False,
    memory_nbytes: int | None = None,
    chunk_rows: int | None = None,
    progress: bool = False,
    implementation: str | None = None,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Labels each row of `data` with its nearest centroid, a chunk at a time.

    Args:
      data, metric, memory_nbytes, chunk_rows, progress, implementation: As for `fit`.
      centroids: [k, d].
      out: Where to write the labels: an integer array of shape [n], a memory map for instance.
      return_distances: Whether to return the float64 squared distances too.

    Returns:
      The labels, in `out` or a new int32 array, or (labels, distances).
    """
    cosine, budget = is_cosine(metric), Budget(memory_nbytes, chunk_rows)
    with open_pipeline(data, cosine, budget, progress, implementation, cyclic=False) as pipeline:
        rows = pipeline.source.rows
        centres = given_centroids("centroids", centroids, pipeline.source.columns, cosine)
        out = checked_out(out, (rows,), len(centres))
        distances = np.empty(rows) if return_distances else None
        label_rows(pipeline, centres, out, distances)
    return out if distances is None else (out, distances)


def checked_out(out: Any, needed: tuple[int, ...], k: int) -> Any:
    """`out` if it can take labels of k clusters in the shape `needed`, or a new array for None."""
    if out is None:
        return np.empty(needed, np.int32)
    shape, dtype = getattr(out, "shape", None), getattr(out, "dtype", None)
    if (
        shape != needed
        or not isinstance(dtype, np.dtype)
        or dtype.kind not in "iu"
        or np.iinfo(dtype).max < k - 1
    ):
        raise InputError(
            f"out has shape {shape} and dtype {dtype}; give an array of shape {needed} whose integers "
            f"reach {k - 1}."
        )
    try:
        out[:0] = 0
    except (TypeError, ValueError) as error:
        raise InputError(
            f"out is a read-only {type(out).__name__}; give a NumPy array that can be written."
        ) from error
    return out
