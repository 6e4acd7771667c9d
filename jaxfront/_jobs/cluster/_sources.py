"""What `jaxfront cluster` takes from other runs: a trained table with its names, or centroids."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._io.matrix._files import shard_paths
from jaxfront._io.matrix._table import TableRows
from jaxfront._io.matrix._tabular import read_column_names
from jaxfront._io.store._csv_output import read_text_column
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.input._data import interactions_of
from jaxfront._run._progress import say
from jaxfront._run.workdir._workdir import Workdir

if TYPE_CHECKING:
    import pyarrow as pa


def run_behind(path: str, flag: str, *, strict: bool) -> Workdir | None:
    """The run whose workdir or output `path` is. If `strict`, it must be finished."""
    real = Path(os.path.realpath(path))
    run = Workdir(real if Workdir(real).environment.exists() else real.parent)
    if not run.environment.exists() or real not in (run.path, run.checkpoint, run.centroids, run.labels):
        return None
    if strict and not run.results.exists():
        try:
            run.finished_results()
        except InputError as error:
            raise InputError(
                f"{flag}: to use an unfinished run as it stands, give --nostrict. {error}"
            ) from None
    return run


def fitted_columns(run: Workdir) -> list[str] | None:
    """The names of the columns of a run's centroids. Where its results do not say, its data does."""
    results = run.stored_results() or {}
    if "column_names" in results:
        return results["column_names"]
    with contextlib.suppress(InputError):  # The data has gone, or is no table.
        options = run.stored_options(ClusterOptions)
        first = shard_paths(options.data or "", options.reading, [])[0]
        if os.path.isfile(first):
            return read_column_names(first, options.reading)
    return None


def key_names(run: Workdir, rows: TableRows) -> pa.Array:
    """The user or item of each row. The ids in the table of `train` only number them."""
    import pyarrow as pa

    try:
        names = _names_in_data(run)
    except InputError as error:
        if rows.feature_names != ["item"] or not run.clusters.exists():
            raise InputError(
                f"The names of the users and items of {run.path} are in its data, which cannot be had. "
                f"{error} Put it back, or give --nonames to number them as they first appear there."
            ) from None
        names = {"item": read_text_column(run.clusters, "item")}
        if len(names["item"]) != run.finished_results()["items"]:
            raise InputError(f"{run.clusters} has been edited. Restore it, or give --nonames.") from None
    parts = [names[name].take(rows.ids[rows.features == i]) for i, name in enumerate(rows.feature_names)]
    return pa.concat_arrays([part.cast(pa.large_string()) for part in parts])


def _names_in_data(run: Workdir) -> dict[str, pa.Array]:
    options = run.stored_options(TrainOptions)
    if options.data and os.path.exists(options.data) and not _is_stored(options.data):
        raise InputError(f"{options.data} was a pipe.")
    say(f"Reading the names from the data of {run.path}")
    data = interactions_of(options)
    if data.checksum() != run.description()["input"]["sha256"]:
        raise InputError(f"{data.source} has changed since.")
    return {"user": data.user_names, "item": data.item_names}


def _is_stored(path: str) -> bool:
    return os.path.isfile(path) or os.path.isdir(path)
