"""The centroids that `--centroids` or `--init` gives: their file's layout, their metric and their columns.

A codebook is the centroids of one level.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io._messages import listed, shown
from jaxfront._io.matrix._files import shard_paths
from jaxfront._io.matrix.decoded._decode import read_column_names
from jaxfront._io.tabular._columns import name_key
from jaxfront._jobs.cluster._files import CENTROIDS
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.cluster._side_files import read_side_file
from jaxfront._jobs.cluster._sources import run_behind
from jaxfront._run.workdir._workdir import Workdir


class GivenCentroids(NamedTuple):
    """`column_names` are known from a header or from the run that fitted them, and `metric` from that run."""

    codebooks: list[np.ndarray]
    column_names: Sequence[str] | None = None
    metric: str | None = None

    def in_order_of(self, names: Sequence[str] | None) -> list[np.ndarray]:
        """The codebooks, with their columns in the order of the data's."""
        order = _column_order(self.column_names, names)
        if not order:
            return self.codebooks
        return [np.ascontiguousarray(level[:, order]) for level in self.codebooks]


def read_centroids(options: ClusterOptions) -> GivenCentroids:
    """There are no codebooks if neither flag names a file or a workdir."""
    path = options.centroids or options.init_path
    if not path:
        return GivenCentroids([])
    flag = "--centroids" if options.centroids else "--init"
    run = run_behind(path, flag, strict=options.strict)
    if run and run.path.samefile(path):
        if run.description()["command"] != "cluster":
            raise InputError(f"{flag} is a workdir, {path}, that has no centroids. Give one of cluster.")
        path = str(run.path / CENTROIDS)
    array, matrix, _ = read_side_file(path, flag, options.reading)
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{flag} has shape {array.shape}. Give [k, columns], or [levels, k, columns].")
    names = _fitted_columns(run) if run else matrix.column_names if matrix else None
    return GivenCentroids(
        _unpack_codebooks(array),
        column_names=names if names and len(names) == array.shape[-1] else None,
        metric=run.description()["flags"].get("metric") if run else None,
    )


def pack_codebooks(codebooks: Sequence[np.ndarray]) -> np.ndarray:
    """[k, d] for one level. For more, [levels, k, d], in which a level with fewer centroids ends in NaN."""
    k = max(map(len, codebooks))
    levels = [np.pad(level, ((0, k - len(level)), (0, 0)), constant_values=np.nan) for level in codebooks]
    return levels[0] if len(levels) == 1 else np.stack(levels)


def _unpack_codebooks(array: np.ndarray) -> list[np.ndarray]:
    array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if array.ndim == 2:
        return [array]
    codebooks = []
    for level in array:
        padding = np.isnan(level[::-1]).all(axis=1).argmin()
        codebooks.append(level[: len(level) - padding])
    return codebooks


def settled(options: ClusterOptions, given: GivenCentroids) -> ClusterOptions:
    """With the `k` and the `metric` that the centroids decide."""
    k = options.k
    if options.init_path:
        ks = tuple(map(len, given.codebooks))
        if len(ks) > 1 or options.ks not in ((), ks):
            raise InputError(
                f"--init has {' + '.join(map(str, ks))} centroids. Give one level's, and as many as --k."
            )
        k = str(ks[0])
    return dataclasses.replace(options, k=k, metric=_metric(options, given))


def _metric(options: ClusterOptions, given: GivenCentroids) -> str:
    """Centroids label rightly only by the metric that they were fitted with."""
    fitted = given.metric
    if options.centroids and options.strict:
        if fitted and options.metric not in (None, fitted):
            raise InputError(
                f"--metric is {options.metric}, and the centroids were fitted with {fitted}. Leave --metric "
                "out, or give --nostrict."
            )
        # Centroids of length 1 give the first level the same labels by either metric, but not the others.
        has_unit_length = np.allclose(np.linalg.norm(given.codebooks[0], axis=1), 1, atol=1e-3)
        if len(given.codebooks) > 1 and has_unit_length and not (fitted or options.metric):
            raise InputError(
                "--centroids does not say which metric it was fitted with, and its first level has length 1, "
                "as with cosine. Give --metric=cosine or --metric=euclidean."
            )
    return options.metric or fitted or "euclidean"


def _fitted_columns(run: Workdir) -> list[str] | None:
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


def _column_order(fitted: Sequence[str] | None, names: Sequence[str] | None) -> list[int] | None:
    """For each column of the data, the centroids' column of that name. None if positions are all there is."""
    if not fitted or not names or list(fitted) == list(names):
        return None
    for key in (str, name_key):
        places = {key(name): index for index, name in enumerate(fitted)}
        if len(places) == len(fitted) and sorted(places) == sorted(map(key, names)):
            return [places[key(name)] for name in names]
    if _are_placeholders(fitted) or _are_placeholders(names):
        return None
    raise InputError(
        f"The centroids have the columns {listed(list(map(shown, fitted)))}, and --data has "
        f"{listed(list(map(shown, names)))}. Choose the same ones with --select, or give --nostrict to match "
        "the columns by position."
    )


def _are_placeholders(names: Sequence[str]) -> bool:
    """Whether these are what pandas, R or Spark call columns that have no names."""
    numbers = [re.sub(r"\A(V|X|_c|column_?)", "", name) for name in names]
    return any(numbers == list(map(str, range(first, first + len(names)))) for first in (0, 1))
