"""Recognises a path in another run's workdir, and takes a trained table and its names from there."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._io.matrix._saved_table import TableRows
from jaxfront._jobs.cluster._files import CENTROIDS, LABELS
from jaxfront._run._job import Jobs, TrainsTable
from jaxfront._run.workdir._workdir import Workdir

if TYPE_CHECKING:
    import pyarrow as pa


def run_behind(path: str, flag: str, *, strict: bool) -> Workdir | None:
    """The run whose workdir or output `path` is. If `strict`, it must be finished."""
    real = Path(os.path.realpath(path))
    run = Workdir(real if Workdir(real).environment.exists() else real.parent)
    parts = (run.path, run.checkpoint, run.path / CENTROIDS, run.path / LABELS)
    if not run.environment.exists() or real not in parts:
        return None
    if strict and not run.results.exists():
        try:
            run.finished_results()
        except InputError as error:
            raise InputError(
                f"{flag}: to use an unfinished run as it stands, give --nostrict. {error}"
            ) from None
    return run


def data_path(data: str, run: Workdir | None) -> str:
    """A workdir stands for the table that was trained in it, never for its files as shards."""
    if run is None or not run.path.samefile(data):
        return data
    if run.description()["command"] != "train":
        raise InputError(f"--data is a workdir, {data}, that has no table. Give one of its files.")
    return str(run.checkpoint)


def key_names(run: Workdir, rows: TableRows, jobs: Jobs) -> pa.Array:
    """The name of each row of the table that a run has trained, whose ids only number them."""
    import pyarrow as pa

    job = jobs.get(run.description()["command"])
    if not isinstance(job, TrainsTable):
        raise InputError(f"The run in {run.path} does not say what its ids stand for. Give --nonames.")
    names = job.id_names(run, rows.feature_names)
    parts = [names[name].take(rows.ids[rows.features == i]) for i, name in enumerate(rows.feature_names)]
    return pa.concat_arrays([part.cast(pa.large_string()) for part in parts])
