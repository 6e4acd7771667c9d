"""The work of `cluster`: fit or label, and write the centroids and the labels."""

import dataclasses
import math
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfront import determinism, kmeans
from jaxfront._io.matrix._saved_table import TableRows
from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.store._csv_output import write_csv
from jaxfront._jobs.cluster._centroids import pack_codebooks
from jaxfront._jobs.cluster._files import CENTROIDS, KEYED_LABELS, LABELS
from jaxfront._jobs.cluster._input import ClusterInput
from jaxfront._jobs.cluster._log import ClusterLog
from jaxfront._jobs.cluster._options import ClusterFlags
from jaxfront._jobs.cluster._sources import key_names
from jaxfront._run._outcome import Results
from jaxfront._run._progress import is_quiet
from jaxfront._run._runner import Run

ClusterRun = Run[ClusterFlags, ClusterInput]
_Columns = dict[str, np.ndarray | pa.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class _Clustering:
    """`codes` is [rows, levels]. There are no `fits` if the centroids were given."""

    codebooks: list[np.ndarray]
    codes: np.ndarray
    inertia: float
    fits: list[kmeans.Result]


def cluster(run: ClusterRun) -> Results:
    """Runs or resumes the job. All of the mesh's processes call it."""
    options = run.options
    data = run.data
    processes = run.launch.processes
    with processes.together():
        keys = {} if processes.index else _keys(run)
    with ClusterLog(run) as log:
        found = _label(run) if options.centroids else _fit(run, log)
        labels = found.codes[:, 0] if len(found.codebooks) == 1 else found.codes
        arrays = {"centroids": pack_codebooks(found.codebooks), "labels": labels}
        seconds = log.finish(sum(fit.steps for fit in found.fits), arrays, found.fits)
    run.workdir.on_first(lambda: _write_outputs(run, keys, arrays, found.codes))
    kernels = dict.fromkeys(kernel for fit in found.fits for kernel in fit.kernel.split("+"))
    return {
        "data": data.source,
        "rows": data.rows.shape[0],
        "columns": data.rows.shape[1],
        "column_names": data.column_names,
        "dtype": data.rows.dtype.name,
        "metric": options.metric,
        **_describe(found),
        "implementation": kmeans.choose_implementation(options.implementation).implementation,
        "kernel": "+".join(kernels) or None,
        **(seconds if found.fits else dict.fromkeys(seconds)),
        "digest": determinism.hex_digest(determinism.digest(arrays)),
    }


def _pass_options(run: ClusterRun) -> dict[str, Any]:
    """KMeans's keywords for any pass over the rows."""
    options = run.options
    return {
        "metric": options.metric,
        "memory_nbytes": options.memory_mib and options.memory_mib << 20,
        "chunk_rows": options.chunk_rows,
        "overlap": options.overlap,
        "implementation": options.implementation,
        "mesh": run.launch.mesh,
        "progress": not is_quiet(),
    }


def _fit(run: ClusterRun, log: ClusterLog) -> _Clustering:
    options = run.options
    data = run.data
    processes = run.launch.processes
    keywords = _pass_options(run)
    keywords |= {
        name: getattr(options, name) for name in ("n_init", "max_iter", "tol", "seed", "sample_rows")
    }
    keywords |= {"weights": data.weights, "checkpoint": run.workdir.checkpoint, "callback": log.record}
    if data.codebooks:
        fit = kmeans.fit(data.rows, *options.ks, init=data.codebooks[0], **keywords)
        (codes,) = processes.joined(fit.labels[:, None])
        return _Clustering([fit.centroids], codes, fit.inertia, [fit])
    # Also for one level, so that a resume can add another.
    levels = kmeans.fit_residual(data.rows, options.ks, init=options.init, **keywords)
    (codes,) = processes.joined(levels.codes)
    return _Clustering(list(levels.centroids), codes, levels.inertia, list(levels.levels))


def _label(run: ClusterRun) -> _Clustering:
    data = run.data
    codes, distances = kmeans.predict_residual(
        data.rows, data.codebooks, return_distances=True, **_pass_options(run)
    )
    codes, distances = run.launch.processes.joined(codes, distances)
    inertia = math.fsum(distances if data.weights is None else distances * data.weights)
    return _Clustering(data.codebooks, codes, inertia, [])


def _write_outputs(run: ClusterRun, keys: _Columns, arrays: dict[str, np.ndarray], codes: np.ndarray) -> None:
    folder = run.workdir.path
    for name, array in ((CENTROIDS, arrays["centroids"]), (LABELS, arrays["labels"])):
        with atomic_write(folder / name) as file:
            np.save(file, array)
    if keys:
        names = [f"level_{level}" for level in range(codes.shape[1])] if codes.shape[1] > 1 else ["cluster"]
        write_csv(folder / KEYED_LABELS, keys | dict(zip(names, codes.T, strict=True)))


def _keys(run: ClusterRun) -> _Columns:
    """The columns of labels.csv that say which row of a table this is."""
    rows = run.data.rows
    trained = run.data.trained
    if not isinstance(rows, TableRows):
        return {}
    ids = key_names(trained, rows, run.jobs) if trained and run.options.names else rows.ids
    return {"feature": np.array(rows.feature_names, object)[rows.features], "id": ids}


def _describe(found: _Clustering) -> Results:
    levels = []
    distinct = found.codes[:, 0]  # Numbers each row's code, up to the level
    for level, (codebook, labels) in enumerate(zip(found.codebooks, found.codes.T, strict=True)):
        sizes = np.bincount(labels, minlength=len(codebook))
        if level:
            _, distinct = np.unique(distinct * np.int64(len(codebook)) + labels, return_inverse=True)
        fit = found.fits[level] if found.fits else None
        levels.append(
            {
                "k": len(codebook),
                **{name: fit and getattr(fit, name) for name in ("inertia", "iterations", "converged")},
                "smallest": int(sizes.min()),
                "median": float(np.median(sizes)),
                "largest": int(sizes.max()),
                "distinct_codes": int(np.count_nonzero(np.bincount(distinct))),
            }
        )
    return {
        "inertia": found.inertia,
        "iterations": sum(fit.iterations for fit in found.fits),
        "converged": all(fit.converged for fit in found.fits) if found.fits else None,
        "levels": levels,
    }
