"""The job of `jaxfront cluster`: fit or label, in a workdir that resumes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxfront import determinism, kmeans
from jaxfront._core._dispatch import choose
from jaxfront._core._errors import InputError
from jaxfront._io.matrix._table import TableRows
from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.store._csv_output import write_csv
from jaxfront._jobs.cluster._input import ClusterInput, pack_codebooks
from jaxfront._jobs.cluster._log import ClusterLog
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.cluster._sources import key_names
from jaxfront._run._progress import is_quiet, say
from jaxfront._run.options import _flags
from jaxfront._run.workdir._workdir import Workdir
from jaxfront.determinism._hash._digest import hex_digest
from jaxfront.determinism._log._environment import describe_environment
from jaxfront.kmeans._engines._op import ASSIGNMENT


@dataclasses.dataclass(frozen=True, eq=False)
class _Clustering:
    """`codes` is [rows, levels]. There are no `fits` if the centroids were given."""

    codebooks: list[np.ndarray]
    codes: np.ndarray
    inertia: float
    fits: list[kmeans.Result]


def cluster(data: ClusterInput, workdir: Workdir, *, mesh: Mesh | None = None) -> dict[str, Any]:
    """Runs or resumes the job, and returns its results. All of the mesh's processes call it."""
    options, environment = data.options, describe_environment()
    implementation = choose(ASSIGNMENT, options.implementation)
    if workdir.path.resolve() == Path(options.data or "").resolve():
        raise InputError("--workdir is --data, so the results would count as shards. Give another folder.")
    input, outputs = {"source": data.source, "sha256": data.sha256}, [workdir.centroids, workdir.labels]
    if isinstance(data.rows, TableRows):
        outputs.append(workdir.keyed_labels)

    def begin(step: int) -> None:
        workdir.begin("cluster", options, input, environment, step=step)

    def is_whole() -> bool:
        return _is_as_long(options, workdir) and all(path.exists() for path in outputs)

    with workdir.claim("cluster", options, input, [workdir.timeline, *outputs]):
        results = workdir.stored_results()
        if results is not None and workdir.on_first(is_whole):
            say(f"The run in {workdir.path} is finished. These are its stored results.")
            return results
        with workdir.processes.together():
            keys = {} if workdir.processes.index else _keys(data)
        with ClusterLog(workdir, begin) as log:
            found = _label(data, workdir, mesh) if options.centroids else _fit(data, workdir, mesh, log)
            labels = found.codes[:, 0] if len(found.codebooks) == 1 else found.codes
            arrays = {"centroids": pack_codebooks(found.codebooks), "labels": labels}
            seconds = log.finish(sum(fit.steps for fit in found.fits), arrays, found.fits)
        workdir.on_first(lambda: _write_outputs(workdir, keys, arrays, found.codes))
        results = {
            "data": data.source,
            "rows": data.rows.shape[0],
            "columns": data.rows.shape[1],
            "column_names": data.column_names,
            "dtype": data.rows.dtype.name,
            "metric": options.metric,
            **_describe(found),
            "implementation": implementation,
            "kernel": "+".join(dict.fromkeys(k for fit in found.fits for k in fit.kernel.split("+"))) or None,
            **(seconds if found.fits else dict.fromkeys(seconds)),
            "digest": hex_digest(determinism.digest(arrays)),
            "files": [path.name for path in outputs],
        }
        workdir.write_results(results)
        return results


def _is_as_long(options: ClusterOptions, workdir: Workdir) -> bool:
    stored = workdir.description()["flags"]
    return all(
        stored[name] == getattr(options, name) for name in _flags.with_role(options, _flags.Role.LENGTH)
    )


def _for_any_pass(options: ClusterOptions, mesh: Mesh | None) -> dict[str, Any]:
    return {
        "metric": options.metric,
        "memory_nbytes": options.memory_mib and options.memory_mib << 20,
        "chunk_rows": options.chunk_rows,
        "overlap": options.overlap,
        "implementation": options.implementation,
        "mesh": mesh,
        "progress": not is_quiet(),
    }


def _fit(data: ClusterInput, workdir: Workdir, mesh: Mesh | None, log: ClusterLog) -> _Clustering:
    options = data.options
    keywords = {name: getattr(options, name) for name in ("n_init", "max_iter", "tol", "seed", "sample_rows")}
    keywords |= _for_any_pass(options, mesh) | {"seeding_version": workdir.seeding_version}
    keywords |= {"weights": data.weights, "checkpoint": workdir.checkpoint, "callback": log.record}
    if data.codebooks:
        fit = kmeans.fit(data.rows, *options.ks, init=data.codebooks[0], **keywords)
        (codes,) = workdir.processes.joined(fit.labels[:, None])
        return _Clustering([fit.centroids], codes, fit.inertia, [fit])
    # Also for one level, so that a resume can add another.
    levels = kmeans.fit_residual(data.rows, options.ks, init=options.init, **keywords)
    (codes,) = workdir.processes.joined(levels.codes)
    return _Clustering(list(levels.centroids), codes, levels.inertia, list(levels.levels))


def _label(data: ClusterInput, workdir: Workdir, mesh: Mesh | None) -> _Clustering:
    codes, distances = kmeans.predict_residual(
        data.rows, data.codebooks, return_distances=True, **_for_any_pass(data.options, mesh)
    )
    codes, distances = workdir.processes.joined(codes, distances)
    inertia = math.fsum(distances if data.weights is None else distances * data.weights)
    return _Clustering(data.codebooks, codes, inertia, [])


def _write_outputs(
    workdir: Workdir, keys: dict[str, Any], arrays: dict[str, np.ndarray], codes: np.ndarray
) -> None:
    for path, name in ((workdir.centroids, "centroids"), (workdir.labels, "labels")):
        with atomic_write(path) as file:
            np.save(file, arrays[name])
    if keys:
        names = [f"level_{level}" for level in range(codes.shape[1])] if codes.shape[1] > 1 else ["cluster"]
        write_csv(workdir.keyed_labels, keys | dict(zip(names, codes.T, strict=True)))


def _keys(data: ClusterInput) -> dict[str, Any]:
    """The columns of labels.csv that say which row of a table this is."""
    if not isinstance(rows := data.rows, TableRows):
        return {}
    ids = key_names(data.trained, rows) if data.trained and data.options.names else rows.ids
    return {"feature": np.array(rows.feature_names, object)[rows.features], "id": ids}


def _describe(found: _Clustering) -> dict[str, Any]:
    levels, distinct = [], np.zeros(len(found.codes), np.int64)
    for level, (codebook, labels) in enumerate(zip(found.codebooks, found.codes.T, strict=True)):
        sizes = np.bincount(labels, minlength=len(codebook))
        # Numbers the distinct codes up to this level.
        distinct = (
            np.unique(distinct * np.int64(len(codebook)) + labels, return_inverse=True)[1]
            if level
            else labels
        )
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
