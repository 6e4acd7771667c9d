"""The users' and items' names of a finished run, whose table only numbers them."""

import os
from collections.abc import Sequence

import pyarrow as pa

from jaxfront._core._errors import InputError
from jaxfront._io.store._csv_output import read_text_column
from jaxfront._jobs.train._files import CLUSTERS
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.input._data import interactions_of
from jaxfront._run._progress import say
from jaxfront._run.workdir._workdir import Workdir


def id_names(workdir: Workdir, features: Sequence[str]) -> dict[str, pa.Array]:
    """From the run's data. If that has gone, the workdir still has the items'."""
    clusters = workdir.path / CLUSTERS
    try:
        return _names_in_data(workdir)
    except InputError as error:
        if list(features) != ["item"] or not clusters.exists():
            raise InputError(
                f"The names of the users and items of {workdir.path} are in its data, which cannot be had. "
                f"{error} Put it back, or give --nonames to number them as they first appear there."
            ) from None
    items = read_text_column(clusters, "item")
    if len(items) != workdir.finished_results()["items"]:
        raise InputError(f"{clusters} has been edited. Restore it, or give --nonames.")
    return {"item": items}


def _names_in_data(workdir: Workdir) -> dict[str, pa.Array]:
    options = workdir.stored_options(TrainOptions)
    path = options.data
    if path and os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise InputError(f"{path} was a pipe.")
    say(f"Reading the names from the data of {workdir.path}")
    data = interactions_of(options)
    if data.checksum() != workdir.description()["input"]["sha256"]:
        raise InputError(f"{data.source} has changed since.")
    return {"user": data.user_names, "item": data.item_names}
