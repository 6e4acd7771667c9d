"""What `jaxfront cluster` reads: the rows, and perhaps their weights and some centroids."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from jaxfront._errors import InputError
from jaxfront._io._stream import suffix_of
from jaxfront._io.matrix._binary import load_npy
from jaxfront._io.matrix._files import open_stored
from jaxfront._io.matrix._rows import Reading, SharedReading, StoredMatrix
from jaxfront._io.matrix._table import TableRows
from jaxfront.kmeans._fit import require_room
from jaxfront.runs._cluster_options import ClusterOptions
from jaxfront.runs._progress import progress, say
from jaxfront.runs._workdir import Workdir

_BLOCK_NBYTES = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False)
class ClusterInput:
    """`options` has the defaults that the files decide. `codebooks` are any given centroids, by level."""

    options: ClusterOptions
    rows: StoredMatrix
    weights: np.ndarray | None
    codebooks: list[np.ndarray]
    source: str
    sha256: str


@contextlib.contextmanager
def open_input(options: ClusterOptions) -> Iterator[ClusterInput]:
    options = options.checked()
    data, given = cast(str, options.data), options.centroids or options.init_path
    kind = SharedReading if given or options.weights else Reading
    reading = kind(options.select, options.delimiter, options.encoding, options.header, options.decimal)
    codebooks = (
        _read_codebooks(given, "--centroids" if options.centroids else "--init", reading) if given else []
    )
    options = _settled(options, given, codebooks)
    notes: list[str] = []
    with contextlib.ExitStack() as stack:
        with _bar("Decoding") as bar:
            rows = stack.enter_context(open_stored(_table_of_run(data), reading, notes, bar.update))
        _say_notes(data, notes)
        _check_shapes(options, rows, codebooks)
        weights = _read_weights(options, reading, rows.shape[0])
        source = " and ".join(dict.fromkeys(os.path.basename(p) for p in (data, options.weights, given) if p))
        start = "labels" if options.centroids else "given" if codebooks else options.init
        arrays = [np.empty(0) if weights is None else weights, *codebooks]
        yield ClusterInput(options, rows, weights, codebooks, source, _checksum(rows, start, arrays))


def _bar(what: str, rows: int | None = None) -> Any:
    """Shows only if the work takes a while."""
    return progress(what, total=rows, unit=" rows", unit_scale=True, delay=2)


def _say_notes(path: str, notes: list[str]) -> None:
    for note in notes:
        say(f"{os.path.basename(path)}: {note}")


def _table_of_run(path: str) -> str:
    """A workdir stands for the table that was trained in it, never for its files as shards."""
    workdir = Workdir(path)
    if not workdir.environment.exists():
        return path
    if workdir.description()["command"] != "train":
        raise InputError(f"--data is a workdir, {path}, that has no table. Give one of its files.")
    return str(workdir.checkpoint)


def _read_whole(path: str, flag: str, reading: Reading) -> np.ndarray:
    notes: list[str] = []
    try:
        if suffix_of(path) == ".npy" and os.path.isfile(path) and reading.select is None:
            array = load_npy(path, notes)
        else:
            with open_stored(path, reading, notes) as matrix:
                array = matrix[:]
    except InputError as error:
        raise InputError(f"{flag}: {_about(flag, str(error))}") from None
    _say_notes(path, [_about(flag, note) for note in notes])
    return array


def _about(flag: str, message: str) -> str:
    """The readers name --select, which describes --data."""
    if flag == "--weights":
        return message.replace("--select", "--weights_select")
    return f"{message} For {flag}, save those alone." if "--select" in message else message


def _read_beside_data(
    path: str, flag: str, of_data: Reading, select: str | None = None, *, one_column: bool = False
) -> np.ndarray:
    """The flags that describe text count for this file only if it cannot be read without them."""
    own, shared = SharedReading(select), dataclasses.replace(of_data, select=select)
    if own != shared:
        with contextlib.suppress(InputError):
            array = _read_whole(path, flag, own)
            if not one_column or array.shape[1:] in ((), (1,)):
                return array
    return _read_whole(path, flag, shared)


def _read_weights(options: ClusterOptions, of_data: Reading, rows: int) -> np.ndarray | None:
    path, select = options.weights, options.weights_select
    if path is None:
        return None
    if path == options.data:
        weights = _read_whole(path, "--weights", dataclasses.replace(of_data, select=select))
    else:
        weights = _read_beside_data(path, "--weights", of_data, select, one_column=True)
    if weights.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"--weights has shape {weights.shape}, and --data has {rows:,} rows. Give one number a row; "
            "--weights_select picks a column, and --delimiter=';' keeps decimal commas in theirs."
        )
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


def _read_codebooks(path: str, flag: str, of_data: Reading) -> list[np.ndarray]:
    workdir = Workdir(path)
    array = _read_beside_data(str(workdir.centroids) if workdir.environment.exists() else path, flag, of_data)
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{flag} has shape {array.shape}. Give [k, columns], or [levels, k, columns].")
    array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if array.ndim == 2:
        return [array]
    return [level[: len(level) - np.isnan(level[::-1]).all(axis=1).argmin()] for level in array]


def _settled(options: ClusterOptions, given: str | None, codebooks: list[np.ndarray]) -> ClusterOptions:
    metric = options.metric
    if given and not metric:
        maker = Workdir(given if os.path.isdir(given) else os.path.dirname(given))
        if given in (str(maker.path), str(maker.centroids)) and maker.environment.exists():
            metric = maker.description()["flags"].get("metric")
    k = options.k
    if options.init_path:
        ks = tuple(map(len, codebooks))
        if len(ks) > 1 or options.ks not in ((), ks):
            raise InputError(
                f"--init has {' + '.join(map(str, ks))} centroids. Give one level's, and as many as --k."
            )
        k = str(ks[0])
    return dataclasses.replace(options, k=k, metric=metric or "euclidean")


def _check_shapes(options: ClusterOptions, rows: StoredMatrix, codebooks: list[np.ndarray]) -> None:
    count, columns = rows.shape
    if not count:
        raise InputError(f"{options.data} has no rows. Give a file that has some.")
    if max(options.ks, default=0) > count:
        raise InputError(f"--k is {options.k}, but --data has only {count:,} rows. Give fewer clusters.")
    require_room(max(options.ks, default=0), columns)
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
