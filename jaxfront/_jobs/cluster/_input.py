"""What `jaxfront cluster` reads: the rows, and perhaps their weights and some centroids."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn, cast

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._spelling import spelling
from jaxfront._io.matrix._files import open_stored
from jaxfront._io.matrix._rows import StoredMatrix
from jaxfront._io.matrix._saved_table import TableRows
from jaxfront._jobs.cluster._centroids import read_centroids, settled
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.cluster._side_files import say_notes
from jaxfront._jobs.cluster._sources import data_path, run_behind
from jaxfront._jobs.cluster._weights import read_weights
from jaxfront._run._progress import progress
from jaxfront._run.options._flags import as_flag
from jaxfront._run.workdir._workdir import Workdir

if TYPE_CHECKING:
    from tqdm import tqdm

_BLOCK_NBYTES = 1 << 22
_CENTROID_VALUE_NBYTES = 12  # What `kmeans.fit` needs at least


@dataclasses.dataclass(frozen=True, eq=False)
class ClusterInput:
    """`options` has the defaults that the files decide.

    `codebooks` are any given centroids, by level, with their columns in the data's order. `trained` is the
    run of `train` whose table the rows are.
    """

    options: ClusterOptions
    rows: StoredMatrix
    weights: np.ndarray | None
    codebooks: list[np.ndarray]
    source: str
    sha256: str
    column_names: Sequence[str] | None
    trained: Workdir | None

    @property
    def is_table(self) -> bool:
        """Whether the rows are those of an embedding table."""
        return isinstance(self.rows, TableRows)


@contextlib.contextmanager
def open_input(options: ClusterOptions) -> Iterator[ClusterInput]:
    """Reads the centroids first, since decoding the rows may take long."""
    options = options.checked()
    data = cast(str, options.data)
    given = read_centroids(options)
    options = settled(options, given)
    run = run_behind(data, "--data", strict=options.strict)
    notes: list[str] = []
    with contextlib.ExitStack() as stack:
        with _bar("Decoding") as bar, spelling(as_flag):
            rows = stack.enter_context(open_stored(data_path(data, run), options.reading, notes, bar.update))
        say_notes(data, notes)
        codebooks = given.in_order_of(rows.column_names) if options.strict else given.codebooks
        _check_shapes(options, rows, codebooks)
        weights = read_weights(options, rows)
        paths = (data, options.weights, options.centroids or options.init_path)
        yield ClusterInput(
            options=options,
            rows=rows,
            weights=weights,
            codebooks=codebooks,
            source=" and ".join(dict.fromkeys(os.path.basename(path) for path in paths if path)),
            sha256=_checksum(options, rows, weights, codebooks),
            column_names=rows.column_names or given.column_names,
            trained=run if isinstance(rows, TableRows) else None,
        )


def _bar(what: str, rows: int | None = None) -> "tqdm[NoReturn]":
    """Shows only if the work takes a while."""
    return progress(what, total=rows, unit=" rows", unit_scale=True, delay=2)


def _check_shapes(options: ClusterOptions, rows: StoredMatrix, codebooks: list[np.ndarray]) -> None:
    count, columns = rows.shape
    if not count:
        raise InputError(f"{options.data} has no rows. Give a file that has some.")
    if (k := max(options.ks, default=0)) > count:
        raise InputError(f"--k is {options.k}, but --data has only {count:,} rows. Give fewer clusters.")
    require_memory(
        _CENTROID_VALUE_NBYTES * k * columns, f"{k:,} centroids of {columns:,} columns", "give a smaller k"
    )
    if codebooks and codebooks[0].shape[1] != columns:
        raise InputError(
            f"The centroids have {codebooks[0].shape[1]} columns, and --data has {columns}. Make them agree."
        )


def _checksum(
    options: ClusterOptions, rows: StoredMatrix, weights: np.ndarray | None, codebooks: list[np.ndarray]
) -> str:
    """Covers the values and their type, which neither the file's format nor its split into shards changes."""
    count, columns = rows.shape
    start = "labels" if options.centroids else "given" if codebooks else options.init
    arrays = [np.empty(0) if weights is None else weights, *codebooks]
    names = []
    if isinstance(rows, TableRows):
        names = rows.feature_names
        arrays += [rows.features, rows.ids]
    described = [
        start,
        names,
        rows.dtype.name,
        rows.shape,
        *((array.dtype.name, array.shape) for array in arrays),
    ]
    digest = hashlib.sha256(json.dumps(described).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    buffer = np.empty((max(1, _BLOCK_NBYTES // (columns * rows.dtype.itemsize)), columns), rows.dtype)
    with _bar("Checksum", count) as bar:
        for first in range(0, count, len(buffer)):
            block = buffer[: count - first]
            rows.read_into(first, block)
            digest.update(block.view(np.uint8).data)
            bar.update(len(block))
    return digest.hexdigest()
