"""Labelling a stream of rows."""

from collections.abc import Iterator
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxfront._errors import InputError
from jaxfront.io._matrix import MatrixLike, open_matrix
from jaxfront.kmeans._chunks import Chunks
from jaxfront.kmeans._engine import Engine, open_engine
from jaxfront.kmeans._space import Metric, check_rows, given_centroids, is_cosine


def label_chunks(
    chunks: Chunks, engine: Engine, centroids: np.ndarray
) -> Iterator[tuple[slice, Any, np.ndarray, np.ndarray]]:
    """One pass over the data: each chunk's span, the engine's copy of it, its labels and its distances."""
    search = engine.searcher(centroids)
    for span, rows in chunks:
        chunk = engine.put(rows)
        labels, distances = search(chunk)
        if not np.isfinite(distances).all():
            check_rows("data", rows, engine.cosine, span.start)
        yield span, chunk, labels, distances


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
    chunk_rows: int | None = None,
    implementation: str | None = None,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Labels each row of `data` with its nearest centroid, a chunk at a time.

    Args:
      data, metric, chunk_rows, implementation: As for `fit`.
      centroids: [k, d].
      out: Where to write the labels: an integer array of shape [n], a memory map for instance.
      return_distances: Whether to return the float64 squared distances too.

    Returns:
      The labels, in `out` or a new int32 array, or (labels, distances).
    """
    cosine = is_cosine(metric)
    with open_matrix(data) as matrix:
        chunks = Chunks(matrix, chunk_rows)
        centres = given_centroids("centroids", centroids, chunks.columns, cosine)
        if out is None:
            out = np.empty(chunks.rows, np.int32)
        _check_out(out, chunks.rows, len(centres))
        all_distances = np.empty(chunks.rows if return_distances else 0)
        with open_engine(implementation, chunks.columns, cosine) as engine:
            for span, _, labels, distances in label_chunks(chunks, engine, centres):
                out[span] = labels
                if return_distances:
                    all_distances[span] = distances
    return (out, all_distances) if return_distances else out


def _check_out(out: Any, rows: int, k: int) -> None:
    shape, dtype = getattr(out, "shape", None), getattr(out, "dtype", None)
    if (
        shape != (rows,)
        or not isinstance(dtype, np.dtype)
        or dtype.kind not in "iu"
        or np.iinfo(dtype).max < k - 1
    ):
        raise InputError(
            f"out has shape {shape} and dtype {dtype}; give an array of shape ({rows},) whose integers "
            f"reach {k - 1}."
        )
    try:
        out[:0] = 0
    except (TypeError, ValueError) as error:
        raise InputError(
            f"out is a read-only {type(out).__name__}; give a NumPy array that can be written."
        ) from error
