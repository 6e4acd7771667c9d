"""Fitting centroids."""

import dataclasses
import math
import numbers
import warnings

import numpy as np
from numpy.typing import ArrayLike

from jaxfront._errors import InputError, whole_number
from jaxfront.io._matrix import MatrixLike, open_matrix
from jaxfront.kmeans import _seeding
from jaxfront.kmeans._chunks import Chunks
from jaxfront.kmeans._engine import open_engine
from jaxfront.kmeans._fixed_point import exact_sum
from jaxfront.kmeans._lloyd import Lloyd, survey
from jaxfront.kmeans._space import Metric, check_rows, given_centroids, is_cosine, unit_rows


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """What `fit` found. Labels, sizes and inertia belong to these centroids.

    Attributes:
      centroids: [k, d] float32, or float64 for data that float32 would round. Of length one under cosine.
      labels: Each row's nearest centroid, int32 [n].
      sizes: The number of rows in each cluster, int64 [k].
      inertia: The sum of the rows' squared distances to their centroids.
      iterations: The number of centroid updates.
      converged: Whether it stopped for a reason other than `max_iter`.
      implementation: "cpu" or "xla".
      kernel: What screened the distances: "vnni", "portable", "vnni+portable" if int8 was too coarse for
        some rows, or "xla".
    """

    centroids: np.ndarray
    labels: np.ndarray
    sizes: np.ndarray
    inertia: float
    iterations: int
    converged: bool
    implementation: str
    kernel: str


def fit(
    data: MatrixLike,
    k: int,
    *,
    init: str | ArrayLike = "k-means++",
    max_iter: int = 100,
    tol: float = 1e-4,
    seed: int = 0,
    metric: Metric = "euclidean",
    chunk_rows: int | None = None,
    implementation: str | None = None,
) -> Result:
    """Clusters the rows of `data` with Lloyd's algorithm, reading them a chunk at a time.

        result = kmeans.fit("vectors.npy", 1024)

    Args:
      data: A `.npy` path, or anything with `shape`, `dtype` and `[start:stop]`.
      k: The number of clusters. With fewer distinct rows than that, it warns and leaves some empty.
      init: "k-means++", "random" for k of the rows, or centroids [k, d].
      max_iter: The most centroid updates.
      tol: It stops when no label changes, or when the centroids' squared moves add up to no more than `tol`
        times the variance within clusters, inertia / (n * d).
      seed: Decides the initial centroids.
      metric: Under "cosine", rows and centroids count at length one, so a squared distance is 2 - 2 cos.
      chunk_rows: The most rows read at once, 32 MiB of them by default. It changes no bit of the result.
      implementation: "cpu", "xla", or None for the fastest.
    """
    k = whole_number("k", k, minimum=1, maximum=2**31 - 1)
    max_iter = whole_number("max_iter", max_iter, minimum=0)
    seed = whole_number("seed", seed, minimum=0, maximum=2**64 - 1)
    if not isinstance(tol, numbers.Real) or not 0 <= float(tol) < math.inf:
        raise InputError(f"tol is {tol!r}; give a finite number of at least 0.")
    cosine = is_cosine(metric)
    with open_matrix(data) as matrix:
        chunks = Chunks(matrix, chunk_rows)
        if k > chunks.rows:
            raise InputError(
                f"k is {k}, but the data has only {chunks.rows} rows; give a smaller k or more rows."
            )
        start = _checked_init(init, k, chunks, cosine)
        with open_engine(implementation, chunks.columns, cosine) as engine:
            number_format = survey(chunks, engine)
            if isinstance(start, str):
                if start == "random":
                    start = _seeding.random_rows(chunks, k, seed)
                else:
                    start = _seeding.kmeans_plus_plus(chunks, engine, k, seed)
            centroids = (unit_rows(start) if cosine else start).astype(chunks.dtype)
            lloyd = Lloyd(chunks, engine, number_format, centroids)
            iterations, converged = _iterate(lloyd, max_iter, float(tol) / (chunks.rows * chunks.columns))
    if lloyd.out_of_points():
        warnings.warn(
            f"The data has only {np.count_nonzero(lloyd.sizes)} distinct points, fewer than k={k}, so the "
            "other clusters are empty; give a smaller k.",
            stacklevel=2,
        )
    return Result(
        centroids=lloyd.centroids,
        labels=lloyd.labels,
        sizes=lloyd.sizes,
        inertia=exact_sum(lloyd.distances),
        iterations=iterations,
        converged=converged,
        implementation=engine.implementation,
        kernel=engine.kernel,
    )


def _checked_init(init: str | ArrayLike, k: int, chunks: Chunks, cosine: bool) -> str | np.ndarray:
    if isinstance(init, str):
        if init not in ("k-means++", "random"):
            raise InputError(f"init is {init!r}; give 'k-means++', 'random' or an array of centroids.")
        return init
    centroids = given_centroids("init", init, chunks.columns, cosine)
    if len(centroids) != k:
        raise InputError(f"init has {len(centroids)} centroids, but k is {k}; make them agree.")
    if not cosine:
        with np.errstate(over="ignore"):
            check_rows(f"init as {chunks.dtype}", centroids.astype(chunks.dtype), cosine)
    return centroids


def _iterate(lloyd: Lloyd, max_iter: int, shift_per_inertia: float) -> tuple[int, bool]:
    """Returns the number of updates, and whether they converged."""
    lloyd.relabel(last=max_iter == 0)
    iterations, converged = 0, lloyd.out_of_points()
    while iterations < max_iter and not converged:
        shift = lloyd.update()
        iterations += 1
        changed = lloyd.relabel(last=iterations == max_iter)
        if not lloyd.sizes.all():
            converged = lloyd.out_of_points()
        else:
            converged = not changed or (
                shift_per_inertia > 0 and shift <= shift_per_inertia * exact_sum(lloyd.distances)
            )
    return iterations, converged
