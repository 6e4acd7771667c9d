"""Labelling a stream of rows."""

import threading
from typing import Any, Literal, overload

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError
from jaxfront._io.matrix._open import MatrixLike
from jaxfront.kmeans._engines._interface import Chunk
from jaxfront.kmeans._points._metric import Metric, metric_of, refuse_if_perhaps_cosine
from jaxfront.kmeans._points._rows import check_scale, checked_centroids, digest
from jaxfront.kmeans._stream._placement import Placement
from jaxfront.kmeans._stream._row_stream import RowStream, open_stream
from jaxfront.kmeans._stream._schedule import StreamOptions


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
    metric: Metric | None = None,
    out: np.ndarray | None = None,
    return_distances: bool = False,
    memory_nbytes: int | None = None,
    chunk_rows: int | None = None,
    overlap: bool = True,
    progress: bool = False,
    mesh: Mesh | None = None,
    axis_name: str | None = None,
    implementation: str | None = None,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Labels each row of `data` with its nearest centroid, a chunk at a time.

    A label is exact: its float64 squared distance is within 1e-5, relative, of the least. Ties go to the
    lowest index.

    Args:
        data: As for `fit`.
        centroids: [k, d].
        metric: By default that of the fit that returned `centroids`, and "euclidean" for any other array. It
            must be named for distances from such an array's centroids of length one to rows of other lengths.
        out: Where to write the labels: an integer array of shape [n], a memory map for instance.
        return_distances: Whether to return the float64 squared distances too.
        memory_nbytes, chunk_rows, overlap, progress, axis_name, implementation: As for `fit`.
        mesh: As for `fit`. Each process gets the labels of its own rows, those that `fit` gives it.

    Returns:
        The labels, in `out` or a new int32 array. With `return_distances`, `(labels, distances)`.

    Raises:
        InputError: For a bad option, or a row or a centroid that `fit` would refuse.

    Example:
        >>> import numpy as np
        >>> from jaxfront import kmeans
        >>> kmeans.predict(np.float32([[1, 1], [8, 0]]), [[0, 1], [9, 1]]).tolist()
        [0, 1]
    """
    placement = Placement(mesh, axis_name)
    processes = placement.processes
    with processes.together():
        chosen_metric = metric_of(centroids, metric)
        options = StreamOptions(memory_nbytes, chunk_rows, overlap, progress, implementation)
    with open_stream(data, placement, options, cosine=chosen_metric == "cosine", cyclic=False) as stream:
        source = stream.source
        with processes.together():
            checked = checked_centroids("centroids", centroids, source.columns, stream.cosine)
            labels = checked_out(out, (len(stream.rows),), len(checked))
            if not stream.cosine:
                check_scale("centroids", np.abs(checked).max())
                if metric is None and return_distances:  # The labels are the same under either metric.
                    refuse_if_perhaps_cosine(checked, source, stream.rows)
        if processes.count > 1:
            shape = [source.rows, source.columns]
            processes.agree(
                {"shape": shape, "metric": chosen_metric, "The centroids' digest": digest(checked)}
            )
        distances = np.empty(len(stream.rows)) if return_distances else None
        label_rows(stream, checked, labels, distances)
    return labels if distances is None else (labels, distances)


def label_rows(
    stream: RowStream, centroids: np.ndarray, labels: np.ndarray, distances: np.ndarray | None
) -> None:
    """One sweep that fills `labels`, and `distances` if given, and refuses bad rows."""
    with stream.timeline.computing("update"):
        searches = stream.searchers(centroids)
    writing = threading.Lock()  # `labels` may be the user's own kind of array.

    def label(device: int, span: slice, chunk: Chunk) -> None:
        chunk_labels, chunk_distances = searches[device](chunk)
        if not chunk_distances.max() < np.inf:
            stream.refuse_bad_rows(device, span, chunk)
        with writing:
            labels[span] = chunk_labels
        if distances is not None:
            distances[span] = chunk_distances

    stream.sweep("label", label)


def checked_out(out: np.ndarray | None, needed: tuple[int, ...], k: int) -> np.ndarray:
    """`out` if it can take labels of k clusters in the shape `needed`, or a new array for None."""
    if out is None:
        return np.empty(needed, np.int32)
    shape = getattr(out, "shape", None)
    dtype = getattr(out, "dtype", None)
    holds_labels = isinstance(dtype, np.dtype) and dtype.kind in "iu" and np.iinfo(dtype).max >= k - 1
    if shape != needed or not holds_labels:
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
