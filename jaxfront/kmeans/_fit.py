"""Fitting centroids."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxfront._io.matrix._open import MatrixLike
from jaxfront.kmeans._lloyd._checkpoint import CheckpointFolder, CheckpointStore, checked_folder
from jaxfront.kmeans._lloyd._iteration import column_ranges
from jaxfront.kmeans._lloyd._problem import LloydOptions, Problem
from jaxfront.kmeans._lloyd._starts import BestStart, Starts
from jaxfront.kmeans._points._metric import Metric, metric_of_fit, with_metric
from jaxfront.kmeans._points._source import Source
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._predict import label_rows
from jaxfront.kmeans._results import Result, Step
from jaxfront.kmeans._seeding._samples import sample_for_fit
from jaxfront.kmeans._stream._placement import Placement
from jaxfront.kmeans._stream._row_stream import open_stream
from jaxfront.kmeans._stream._schedule import StreamOptions


def fit(
    data: MatrixLike,
    k: int,
    *,
    init: str | ArrayLike = "k-means++",
    n_init: int = 1,
    max_iter: int = 100,
    tol: float = 1e-4,
    seed: int = 0,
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

    An empty cluster takes the row that is farthest from its centroid, with all copies of that row. So integer
    weights and repeated rows give the same fit from the same centroids.

    The data is read once to check it, three more times for k-means++, once for each labelling, and twice more
    in an iteration that refills an empty cluster. Data that fits in `memory_nbytes` is read only once.

    Outside `memory_nbytes`, a fit holds 16 bytes a row, the samples, and about 50 bytes for each value of the
    centroids. Weights take 8 more bytes a row, and 24 for a moment. Several starts take 4. On a CPU, "xla"
    takes up to 32 MiB for its threads.

    Args:
        data: A path, a SciPy sparse matrix, or anything with `shape`, `dtype` and `[start:stop]`. A
            background thread slices it in rising order. With `mesh`, several do, one at a time and in no
            order. A sparse matrix is converted to CSR once and made dense a chunk at a time, so it takes as
            long as its dense form. A `jax.Array` on the device is not copied, nor for "cpu" is a C-contiguous
            NumPy array of float32 or float64. A sharded `jax.Array` passes through the host. Give a data
            frame as `np.asarray(frame[columns])`, and a PyTorch tensor as a NumPy array.
        k: The number of clusters. With fewer distinct rows than that, it warns and leaves some empty.
        init: "k-means++", "random" for k of the rows, or centroids [k, d]. k-means++ is greedy, and chooses
            among a sample of 8 to 16 rows a cluster, or 8,192 if that is more, which favours far rows. Under
            "euclidean" the seeds then move 7/8 of the way to the mean if that lowers the sample's inertia, as
            it does in many noisy columns. Outliers keep their seeds.
        n_init: The number of starts, of which the one with the least inertia is returned. The first is that
            of `n_init=1`.
        max_iter: The most centroid updates of a start. 0 only seeds and labels.
        tol: A start stops when no label changes, or when the centroids' squared moves add up to no more than
            `tol` times the variance within clusters, `inertia / (total weight * d)`. scikit-learn uses the
            total variance, which one outlier can inflate enough to stop a fit at once.
        seed: Decides the initial centroids and the sample.
        metric: "euclidean", which is the default, or "cosine". Under that, rows and centroids count at length
            one, so a squared distance is 2 - 2 cos. It must be named if `init` is from a cosine fit.
        weights: How much each row counts in seeding, sampling, means and inertia, [n]. A weight of 3 is as
            the row three times over. One under `2**-100` of the largest counts as 0.
        sample_rows: Fits on this many rows, drawn by weight and held in memory, and then labels all.
        checkpoint: A folder to save to after seeding and after each iteration. The same call resumes from it,
            to the same bits, after it has repeated the check of the data and one labelling. A resume may
            change the options from `callback` on, raise `n_init`, and raise `max_iter` until a second start
            has begun. Any other change is refused, as is data on which the saved centroids' inertia differs
            by more than 1e-9, relative.
        callback: Called with a `Step` after seeding and after each iteration, before the checkpoint is saved.
        memory_nbytes: Each device's budget for chunks. Three are in flight, and others that fit stay there.
            By default it is 256 MiB on a CPU, and half of a GPU's free memory.
        chunk_rows: The most rows that a device reads at once. By default a chunk takes a third of the budget,
            and 32 MiB at most.
        overlap: Whether the next chunks are read and copied while one is computed. Without it each device
            does one thing at a time, to the same bits, which shows what overlap gains.
        progress: Whether to show a bar on standard error.
        mesh: Devices to share the rows among, which changes no bit. If they span processes, all call this
            with the same arguments, and each reads and labels a range of the rows in proportion to its
            devices, though it decodes all of a Parquet or text file. Process 0 alone reads and writes the
            checkpoint. Without a mesh, JAX's default device does all the work, also under `jax.set_mesh`.
        axis_name: Uses only the devices along this axis of `mesh`, at the start of its other axes. Every
            process must have one of them.
        implementation: "cpu", "xla", "pallas", "pallas_interpreter" (for tests), or None for the fastest.
            "cpu" uses every core, or `NUMBA_NUM_THREADS`.

    Returns:
        The centroids of the best start, with their labels, sizes and inertia.

    Raises:
        InputError: For a bad option, or a checkpoint of another fit. For the first row that has NaN,
            infinity, a masked value, a value above 1e140, an integer above `2**53` or a negative weight, or
            under cosine only zeros. For data with no value above 1e-140.

    Example:
        >>> import numpy as np
        >>> from jaxfront import kmeans
        >>> x = np.float32([[0, 0], [0, 2], [9, 0], [9, 2]])
        >>> kmeans.fit(x, 2, init=x[[0, 2]]).centroids.tolist()
        [[0.0, 1.0], [9.0, 1.0]]
    """
    placement = Placement(mesh, axis_name)
    with placement.processes.together():
        options = LloydOptions(k, n_init, max_iter, tol, seed, callback)
        stream_options = StreamOptions(memory_nbytes, chunk_rows, overlap, progress, implementation)
        metric = metric_of_fit(init, metric)
        folder = checked_folder(checkpoint)
    with open_stream(data, placement, stream_options, cosine=metric == "cosine") as stream:
        with placement.processes.together():
            problem = Problem.checked(stream, weights, init, sample_rows, options)
        store = _agree_and_open_store(problem, weights, folder)
        best = _fit_sample(problem, store) if problem.sample_rows else Starts(problem, store).run()
        labels, inertia = _labels_and_inertia(problem, best)

    (sizes,) = placement.processes.total(_sizes(labels, options.k))
    if best.state.converged:
        _warn_of_empty_clusters(problem, labels, sizes)
    return Result(
        centroids=with_metric(best.state.centroids, stream.cosine),
        metric=metric,
        labels=labels,
        rows=stream.rows,
        sizes=sizes,
        inertia=inertia,
        iterations=best.state.iterations,
        converged=best.state.converged,
        steps=best.steps,
        resumed_at=store.saved.current.iterations if store and store.saved else None,
        implementation=stream.engines[0].implementation,
        kernel=max((engine.kernel for engine in stream.engines), key=len),  # "+portable" if any needed it.
        timings=stream.timeline.timings(),
    )


def _agree_and_open_store(
    problem: Problem, given_weights: ArrayLike | None, folder: CheckpointFolder | None
) -> CheckpointStore | None:
    """Refuses a problem that differs between the processes, or from the checkpoint's."""
    stream = problem.stream
    options = problem.options
    if folder is None and stream.processes.count == 1:
        return None
    description = problem.description(given_weights)
    stream.processes.agree(
        {
            **description,
            "max_iter": options.max_iter,
            "n_init": options.n_init,
            "implementation": stream.engines[0].implementation,
            "Having a checkpoint": folder is not None,
        }
    )
    return CheckpointStore(folder, description, options, stream.processes) if folder else None


def _fit_sample(problem: Problem, store: CheckpointStore | None) -> BestStart:
    """Fits on `sample_rows` rows that are held in memory. Their labels are not returned."""
    stream = problem.stream
    weights = problem.weights
    assert problem.sample_rows is not None
    column_ranges(stream)  # A bad row is refused under its own number, and before the work, not after.
    sample = sample_for_fit(stream, weights, problem.sample_rows, problem.options.seed)
    with contextlib.closing(stream.over(Source(stream.take("sample", sample.rows)))) as sampled:
        values = None if weights.values is None else sample.weights
        sampled_weights = Weights(len(sample.rows), sampled.rows, stream.processes, values, weights.exponent)
        best = Starts(dataclasses.replace(problem, stream=sampled, weights=sampled_weights), store).run()
    return best._replace(labels=None)


def _labels_and_inertia(problem: Problem, best: BestStart) -> tuple[np.ndarray, float]:
    """Those of all rows, from one more sweep if the best start has left none."""
    if best.labels is not None:
        return best.labels, best.state.inertia
    labels = np.empty(len(problem.stream.rows), np.int32)
    distances = np.empty(len(problem.stream.rows))
    label_rows(problem.stream, best.state.centroids, labels, distances)
    return labels, problem.weights.inertia(distances)


def _sizes(labels: np.ndarray, k: int) -> np.ndarray:
    """`bincount` in blocks, since it would copy all labels to int64."""
    step = max(1 << 16, k)
    blocks = (np.bincount(labels[at : at + step], minlength=k) for at in range(0, len(labels), step))
    return sum(blocks, np.zeros(k, np.int64))


def _warn_of_empty_clusters(problem: Problem, labels: np.ndarray, sizes: np.ndarray) -> None:
    used = np.count_nonzero(problem.weights.masses(labels, sizes))
    if used < problem.options.k:
        warnings.warn(
            f"The {'sample' if problem.sample_rows else 'data'} has only {used} distinct points, fewer than "
            f"k={problem.options.k}, so the other clusters are empty; give a smaller k.",
            stacklevel=3,
        )
