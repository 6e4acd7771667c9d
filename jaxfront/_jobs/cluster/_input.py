"""What `jaxfront cluster` reads: the rows, and perhaps their weights and some centroids."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, cast

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._spelling import spelling
from jaxfront._io.files._stream import suffix_of
from jaxfront._io.matrix._files import load_npy, open_stored
from jaxfront._io.matrix._options import Reading, SharedReading
from jaxfront._io.matrix._rows import StoredMatrix
from jaxfront._io.matrix._saved_table import TableRows
from jaxfront._jobs.cluster._files import CENTROIDS
from jaxfront._jobs.cluster._matching import check_same_keys, column_order
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.cluster._sources import fitted_columns, run_behind
from jaxfront._run._progress import progress, say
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


class _Beside(NamedTuple):
    """A file that is read whole. Unless it is a .npy file, `matrix` describes it, and is closed."""

    array: np.ndarray
    matrix: StoredMatrix | None
    reading: Reading


@contextlib.contextmanager
def open_input(options: ClusterOptions) -> Iterator[ClusterInput]:
    options = options.checked()
    data = cast(str, options.data)
    given = options.centroids or options.init_path
    flag = "--centroids" if options.centroids else "--init"
    fitter = run_behind(given, flag, strict=options.strict) if given else None
    codebooks, fitted = _read_codebooks(given, fitter, flag, options) if given else ([], None)
    options = _settled(options, fitter, codebooks)
    run = run_behind(data, "--data", strict=options.strict)
    notes: list[str] = []
    with contextlib.ExitStack() as stack:
        with _bar("Decoding") as bar, spelling(as_flag):
            rows = stack.enter_context(open_stored(_path_of(data, run), options.reading, notes, bar.update))
        _say_notes(data, notes)
        if options.strict and (order := column_order(fitted, rows.column_names)):
            codebooks = [np.ascontiguousarray(level[:, order]) for level in codebooks]
        _check_shapes(options, rows, codebooks)
        weights = _read_weights(options, rows)
        source = " and ".join(dict.fromkeys(os.path.basename(p) for p in (data, options.weights, given) if p))
        start = "labels" if options.centroids else "given" if codebooks else options.init
        sha256 = _checksum(rows, start, [np.empty(0) if weights is None else weights, *codebooks])
        names = rows.column_names or fitted
        trained = run if isinstance(rows, TableRows) else None
        yield ClusterInput(options, rows, weights, codebooks, source, sha256, names, trained)


def _bar(what: str, rows: int | None = None) -> "tqdm[NoReturn]":
    """Shows only if the work takes a while."""
    return progress(what, total=rows, unit=" rows", unit_scale=True, delay=2)


def _say_notes(path: str, notes: list[str]) -> None:
    for note in notes:
        say(f"{os.path.basename(path)}: {note}")


def _path_of(data: str, run: Workdir | None) -> str:
    """A workdir stands for the table that was trained in it, never for its files as shards."""
    if run is None or not run.path.samefile(data):
        return data
    if run.description()["command"] != "train":
        raise InputError(f"--data is a workdir, {data}, that has no table. Give one of its files.")
    return str(run.checkpoint)


def _read_whole(path: str, flag: str, reading: Reading) -> _Beside:
    def as_own_flag(option: str, value: object) -> str:
        return as_flag("weights_select" if (flag, option) == ("--weights", "select") else option, value)

    def with_remedy(message: str) -> str:
        remedy = f"--select is for --data, so save the right columns of {flag} alone, or give --nostrict."
        return f"{message} {remedy}" if "--select" in message else message

    notes: list[str] = []
    try:
        if suffix_of(path) == ".npy" and os.path.isfile(path) and reading.select is None:
            return _Beside(load_npy(path), None, reading)
        with spelling(as_own_flag), open_stored(path, reading, notes) as matrix:
            array = matrix[:]
    except InputError as error:
        raise InputError(f"{flag}: {with_remedy(str(error))}") from None
    _say_notes(path, [note.partition("; --select")[0] for note in notes])
    return _Beside(array, matrix, reading)


def _read_beside_data(
    path: str, flag: str, of_data: Reading, select: str | None = None, rows: int | None = None
) -> _Beside:
    """The flags that describe text count for this file only if it cannot be read without them.

    With `rows`, it should be one column of that length, which leaves no doubt about its last row.
    """
    own = SharedReading(select, footer=None if rows is None else 0, strict=of_data.strict)
    shared = dataclasses.replace(of_data, select=select)
    with contextlib.suppress(InputError):
        if os.path.isfile(path) or os.path.isdir(path) or "*" in path:  # A pipe can be read only once.
            found = _read_whole(path, flag, own)
            if rows is None or found.array.shape in ((rows,), (rows, 1)):
                return found
    return _read_whole(path, flag, shared)


def _read_weights(options: ClusterOptions, data: StoredMatrix) -> np.ndarray | None:
    path, select, rows = options.weights, options.weights_select, data.shape[0]
    if path is None:
        return None
    if path == options.data:
        reading = dataclasses.replace(options.reading, select=select, footer=options.footer or 0)
        weights, matrix = _read_whole(path, "--weights", reading).array, None
    else:
        weights, matrix, reading = _read_beside_data(path, "--weights", options.reading, select, rows)
    if weights.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"--weights has shape {weights.shape}, and --data has {rows:,} rows. Give one number a row; "
            "--weights_select picks a column, and --delimiter=';' keeps decimal commas in theirs."
        )
    if matrix and options.strict:
        check_same_keys(data, options.reading, matrix, reading)
    weights = weights.reshape(rows).astype(np.float64)
    if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise InputError(
            f"In --weights, row {bad[0]} is {weights[bad[0]]}. Give finite numbers of at least 0."
        )
    return weights


def pack_codebooks(codebooks: Sequence[np.ndarray]) -> np.ndarray:
    """[k, d] for one level. For more, [levels, k, d], in which a level with fewer centroids ends in NaN."""
    k = max(map(len, codebooks))
    levels = [np.pad(level, ((0, k - len(level)), (0, 0)), constant_values=np.nan) for level in codebooks]
    return levels[0] if len(levels) == 1 else np.stack(levels)


def _read_codebooks(
    path: str, fitter: Workdir | None, flag: str, options: ClusterOptions
) -> tuple[list[np.ndarray], Sequence[str] | None]:
    """Each level's centroids, and the names of their columns."""
    if fitter and fitter.path.samefile(path):
        if fitter.description()["command"] != "cluster":
            raise InputError(f"{flag} is a workdir, {path}, that has no centroids. Give one of cluster.")
        path = str(fitter.path / CENTROIDS)
    array, matrix, _ = _read_beside_data(path, flag, options.reading)
    names = fitted_columns(fitter) if fitter else matrix.column_names if matrix else None
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{flag} has shape {array.shape}. Give [k, columns], or [levels, k, columns].")
    names = names if names and len(names) == array.shape[-1] else None
    array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if array.ndim == 2:
        return [array], names
    return [level[: len(level) - np.isnan(level[::-1]).all(axis=1).argmin()] for level in array], names


def _metric(options: ClusterOptions, fitter: Workdir | None, codebooks: list[np.ndarray]) -> str:
    """Centroids label rightly only by the metric that they were fitted with."""
    fitted = fitter.description()["flags"].get("metric") if fitter else None
    if options.centroids and options.strict:
        if fitted and options.metric not in (None, fitted):
            raise InputError(
                f"--metric is {options.metric}, and the centroids were fitted with {fitted}. Leave --metric "
                "out, or give --nostrict."
            )
        # Centroids of length 1 give the first level the same labels by either metric, but not the others.
        has_unit_length = np.allclose(np.linalg.norm(codebooks[0], axis=1), 1, atol=1e-3)
        if len(codebooks) > 1 and has_unit_length and not (fitted or options.metric):
            raise InputError(
                "--centroids does not say which metric it was fitted with, and its first level has length 1, "
                "as with cosine. Give --metric=cosine or --metric=euclidean."
            )
    return options.metric or fitted or "euclidean"


def _settled(options: ClusterOptions, fitter: Workdir | None, codebooks: list[np.ndarray]) -> ClusterOptions:
    k = options.k
    if options.init_path:
        ks = tuple(map(len, codebooks))
        if len(ks) > 1 or options.ks not in ((), ks):
            raise InputError(
                f"--init has {' + '.join(map(str, ks))} centroids. Give one level's, and as many as --k."
            )
        k = str(ks[0])
    return dataclasses.replace(options, k=k, metric=_metric(options, fitter, codebooks))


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


def _checksum(rows: StoredMatrix, start: str, arrays: Sequence[np.ndarray]) -> str:
    """Covers the values and their type, which neither the file's format nor its split into shards changes."""
    count, columns = rows.shape
    names = []
    if isinstance(rows, TableRows):
        names, arrays = rows.feature_names, [*arrays, rows.features, rows.ids]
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
