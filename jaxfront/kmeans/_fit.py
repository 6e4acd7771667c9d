"""Fitting centroids."""

import contextlib
import os
import warnings
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._memory import require_memory
from jaxfront._core._mesh import checked_shards
from jaxfront._io.matrix._open import MatrixLike
from jaxfront.kmeans._lloyd._checkpoint import Store, checked_folder, digest
from jaxfront.kmeans._lloyd._iteration import column_ranges
from jaxfront.kmeans._lloyd._random import Draw, priority_sample
from jaxfront.kmeans._lloyd._starts import Plan, Starts
from jaxfront.kmeans._points._metric import marked, metric_of_fit
from jaxfront.kmeans._points._rows import Metric, check_rows, given_centroids, is_cosine
from jaxfront.kmeans._points._source import Source
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._predict import label_rows
from jaxfront.kmeans._results import Result, Step
from jaxfront.kmeans._stream._lanes import Lanes, open_lanes, processes_of
from jaxfront.kmeans._stream._pipeline import Budget


def fit(
    data: MatrixLike,
    k: int,
    *,
    init: str | ArrayLike = "k-means++",
    n_init: int = 1,
    max_iter: int = 100,
    tol: float = 1e-4,
    seed: int = 0,
    seeding_version: int | None = None,
    metric: Metric | None = None,
    weights: ArrayLike | None = None,
    sample_rows: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[Step], object] | None = None,
    memory_nbytes: int | None = None,
    chunk_rows: int | None = None,
    overlap: bool = True,
    progress: bool = False,
    mesh: Mesh | None = None,
    axis_name: str | None = None,
    implementation: str | None = None,
) -> Result:
    """Clusters the rows of `data` with Lloyd's algorithm, reading them a chunk at a time.

        result = kmeans.fit("vectors.npy", 1024)

    Args:
      data: A path, a sparse matrix, or anything with `shape`, `dtype` and `[start:stop]`. Another thread
        slices it.
      k: The number of clusters. With fewer distinct rows than that, it warns and leaves some empty.
      init: "k-means++", "random" for k of the rows, or centroids [k, d].
      n_init: The number of starts, of which the one with the least inertia is returned.
      max_iter: The most centroid updates of a start.
      tol: It stops when no label changes, or when the centroids' squared moves add up to no more than `tol`
        times the variance within clusters, inertia / (total weight * d).
      seed: Decides the initial centroids and the sample.
      seeding_version: Pins k-means++ to one version, whose centroids later releases keep. By default it is
        the checkpoint's, or else the newest.
      metric: "euclidean", which is the default, or "cosine". Under that, rows and centroids count at length
        one, so a squared distance is 2 - 2 cos. It must be named if `init` is from a cosine fit.
      weights: How much each row counts, [n]. A weight of 3 is as the row three times over.
      sample_rows: Fits on this many random rows, held in memory, and then labels all.
      checkpoint: A folder to save to after each step. The same call resumes from it, to the same bits.
      callback: Called with a `Step` after seeding and after each iteration, before the checkpoint is saved.
      memory_nbytes: Each device's budget for chunks. Three are in flight, and others that fit stay there.
      chunk_rows: The most rows read at once. By default it follows from the budget. Neither changes a bit.
      overlap: Whether the next chunks are read and copied while one is computed. Without it each device does
        one thing at a time, to the same bits, which shows what overlap gains.
      progress: Whether to show a bar on standard error.
      mesh: Devices to share the rows among, which changes no bit. If they span processes, all call this with
        the same arguments, and each reads and labels its own range of the rows.
      axis_name: The one axis of `mesh` to use. By default, all.
      implementation: "cpu", "xla", "pallas", "pallas_interpreter" (for tests), or None for the fastest.
    """
    shards = checked_shards(mesh, axis_name)
    processes = processes_of(shards)
    with processes.together():
        plan = Plan(k, n_init, max_iter, tol, seed, callback, seeding_version)
        budget = Budget(memory_nbytes, chunk_rows, overlap)
        metric = metric_of_fit(init, metric)
        cosine, folder = is_cosine(metric), None if checkpoint is None else checked_folder(checkpoint)
    with contextlib.ExitStack() as stack:
        whole = stack.enter_context(open_lanes(data, shards, cosine, budget, progress, implementation))
        source = whole.source
        with processes.together():
            all_weights = Weights.checked(weights, source.rows, whole.rows, processes)
            sample_rows = _checked_rows(plan.k, all_weights, sample_rows)
            require_room(plan.k, source.columns)
            require_memory(4 * len(whole.rows), "The labels", "share the rows among more processes")
            require_memory((sample_rows or 0) * source.row_nbytes, "The sample", "give fewer sample_rows")
            start = _checked_init(init, plan, source, cosine)
        store = None
        if folder or processes.count > 1:
            problem = {
                "shape": [source.rows, source.columns],
                "dtype": source.dtype.name,
                "k": plan.k,
                "init": start if isinstance(start, str) else digest(start),
                "seed": plan.seed,
                "tol": plan.tol,
                "metric": metric,
                "weights": None if weights is None else digest(np.asarray(weights)),
                "sample_rows": sample_rows,
            }
            others = {name: getattr(plan, name) for name in ("max_iter", "n_init", "seeding_version")}
            setup = {"implementation": whole.engines[0].implementation, "Having a checkpoint": bool(folder)}
            processes.agree(problem | others | setup)
            store = Store(folder, problem, plan.max_iter, plan.n_init, processes) if folder else None
        saved = store.load() if store else None
        if saved and plan.seeding_version not in (None, saved.seeding_version):
            raise InputError(
                f"The checkpoint at {folder} has seeding_version={saved.seeding_version}, but this fit has "
                f"{plan.seeding_version}. Leave it out, or give another checkpoint folder."
            )

        lanes, fitted_weights = whole, all_weights
        if sample_rows is not None:
            lanes, fitted_weights = _sample(whole, all_weights, sample_rows, plan.seed)
            stack.callback(lanes.close)
        starts = Starts(lanes, fitted_weights, plan, start, store)
        best = starts.best(saved)
        labels, inertia = starts.labels, best.inertia
        if labels is None or lanes is not whole:
            labels, distances = np.empty(len(whole.rows), np.int32), np.empty(len(whole.rows))
            label_rows(whole, best.centroids, labels, distances)
            inertia = all_weights.inertia(distances)
    (sizes,) = processes.total(_sizes(labels, plan.k))
    if best.converged and (used := np.count_nonzero(all_weights.masses(labels, sizes))) < plan.k:
        warnings.warn(
            f"The {'data' if lanes is whole else 'sample'} has only {used} distinct points, fewer than "
            f"k={plan.k}, so the other clusters are empty; give a smaller k.",
            stacklevel=2,
        )
    return Result(
        centroids=marked(best.centroids, cosine),
        metric=metric,
        labels=labels,
        rows=whole.rows,
        sizes=sizes,
        inertia=inertia,
        iterations=best.iterations,
        converged=best.converged,
        steps=starts.steps,
        resumed_at=saved.current.iterations if saved else None,
        implementation=whole.engines[0].implementation,
        kernel=max((engine.kernel for engine in whole.engines), key=len),
        timings=whole.timeline.timings(),
    )


def require_room(k: int, columns: int) -> None:
    """For float32 centroids and their 64-bit sums."""
    require_memory(12 * k * columns, f"{k:,} centroids of {columns:,} columns", "give a smaller k")


def _checked_rows(k: int, weights: Weights, sample_rows: int | None) -> int | None:
    """Refuses too few rows for k clusters. Returns the size of the sample, if it leaves any row out."""
    if k > weights.rows:
        raise InputError(
            f"k is {k}, but the data has only {weights.rows} rows; give a smaller k or more rows."
        )
    if k > weights.counted:
        raise InputError(
            f"k is {k}, but only {weights.counted} rows have weights above zero; give a smaller k."
        )
    if sample_rows is None:
        return None
    sample_rows = whole_number("sample_rows", sample_rows, minimum=k)
    return sample_rows if sample_rows < weights.counted else None


def _checked_init(init: str | ArrayLike, plan: Plan, source: Source, cosine: bool) -> str | np.ndarray:
    if isinstance(init, str):
        if init not in ("k-means++", "random"):
            raise InputError(f"init is {init!r}; give 'k-means++', 'random' or an array of centroids.")
        return init
    centroids = given_centroids("init", init, source.columns, cosine)
    if len(centroids) != plan.k:
        raise InputError(f"init has {len(centroids)} centroids, but k is {plan.k}; make them agree.")
    if plan.n_init > 1:
        raise InputError(f"n_init is {plan.n_init}, but given centroids make every start the same; give 1.")
    if not cosine:
        with np.errstate(over="ignore"):
            check_rows(f"init as {source.dtype}", centroids.astype(source.dtype), cosine)
    return centroids


def _sample(whole: Lanes, weights: Weights, size: int, seed: int) -> tuple[Lanes, Weights]:
    """Lanes over rows drawn in proportion to their weights, and the weights that those then stand for."""
    column_ranges(whole)  # A bad row is refused under its own number, and before the work, not after.
    rows, copies = priority_sample(whole.rows, whole.processes, size, weights.of, seed, Draw.FIT_SAMPLE)
    stands_for = None if weights.values is None else copies * weights.of(rows)
    lanes = whole.over(Source(whole.take("sample", rows)))
    return lanes, Weights(size, lanes.rows, lanes.processes, stands_for, weights.exponent)


def _sizes(labels: np.ndarray, k: int) -> np.ndarray:
    """`bincount` in blocks, since it would copy all labels to int64."""
    step = max(1 << 16, k)
    blocks = (np.bincount(labels[at : at + step], minlength=k) for at in range(0, len(labels), step))
    return sum(blocks, np.zeros(k, np.int64))
