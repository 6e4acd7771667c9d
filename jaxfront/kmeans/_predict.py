"""Labelling a stream of rows."""

import threading
from typing import Any, Literal, overload

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import checked_shards
from jaxfront._io.matrix._open import MatrixLike
from jaxfront.kmeans._lloyd._checkpoint import digest
from jaxfront.kmeans._points._metric import metric_of, refuse_if_perhaps_cosine
from jaxfront.kmeans._points._rows import Metric, check_scale, given_centroids, is_cosine
from jaxfront.kmeans._stream._lanes import Lanes, open_lanes, processes_of
from jaxfront.kmeans._stream._pipeline import Budget


def label_rows(lanes: Lanes, centroids: np.ndarray, labels: Any, distances: np.ndarray | None) -> None:
    """One sweep that fills `labels`, and `distances` if given, and refuses bad rows."""
    with lanes.timeline.computing("update"):
        searches = lanes.searchers(centroids)
    writing = threading.Lock()  # `labels` may be the user's own kind of array.

    def label(lane: int, span: slice, chunk: Any) -> None:
        found, squares = searches[lane](chunk)
        if not squares.max() < np.inf:
            lanes.pipelines[lane].check(span, chunk)
        with writing:
            labels[span] = found
        if distances is not None:
            distances[span] = squares

    lanes.sweep("label", label)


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
    out: Any = None,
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

    Args:
      data, memory_nbytes, chunk_rows, overlap, progress, mesh, axis_name, implementation: As for
        `fit`. Among several processes, each gets the labels of its own rows, those that `fit` gives it.
      centroids: [k, d].
      metric: By default that of the fit that returned `centroids`, and "euclidean" for any other array. It
        must be named for distances from such an array's centroids of length one to rows of other lengths.
      out: Where to write the labels: an integer array of shape [n], a memory map for instance.
      return_distances: Whether to return the float64 squared distances too.

    Returns:
      The labels, in `out` or a new int32 array, or (labels, distances).
    """
    shards = checked_shards(mesh, axis_name)
    processes = processes_of(shards)
    with processes.together():
        chosen = metric_of(centroids, metric)
        cosine, budget = is_cosine(chosen), Budget(memory_nbytes, chunk_rows, overlap)
    with open_lanes(data, shards, cosine, budget, progress, implementation, cyclic=False) as lanes:
        with processes.together():
            centres = given_centroids("centroids", centroids, lanes.source.columns, cosine)
            out = checked_out(out, (len(lanes.rows),), len(centres))
            if not cosine:
                check_scale("centroids", np.abs(centres).max())
            if metric is None and not cosine and return_distances:  # The labels are the same either way.
                refuse_if_perhaps_cosine(centres, lanes.source, lanes.rows)
        if processes.count > 1:
            shape = [lanes.source.rows, lanes.source.columns]
            processes.agree({"shape": shape, "metric": chosen, "The centroids' digest": digest(centres)})
        distances = np.empty(len(lanes.rows)) if return_distances else None
        label_rows(lanes, centres, out, distances)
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
