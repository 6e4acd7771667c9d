"""Finds the files behind a path, and the reader for each."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._shard_checks import DoubtfulShardsError
from jaxfront._io._shards import TABULAR_SUFFIXES, find_shards
from jaxfront._io.matrix._binary import OPENERS, open_binary
from jaxfront._io.matrix._rows import Reading, Stacked, StoredMatrix
from jaxfront._io.matrix._table import open_table
from jaxfront._io.matrix._tabular import decoded_tables
from jaxfront._io.store._checkpoint import MANIFEST

_OTHER_ARRAYS = (
    (rb"(?s)PK\x03\x04.{26}[^\0]*\.npy", "a .npz archive; unzip it, and give one of its .npy files"),
    (rb"(?s)PK\x03\x04.{26}[^\0]*data\.pkl|\x80[\x02-\x05]", "a pickle; save it as .npy or safetensors"),
    (rb"\x89HDF", "HDF5; save it as .npy or, from Python, give an h5py dataset as the data"),
)


@contextlib.contextmanager
def open_stored(
    path: str | os.PathLike[str],
    reading: Reading,
    notes: list[str],
    advance: Callable[[int], object] = lambda rows: None,
) -> Iterator[StoredMatrix]:
    """Opens a file, a folder of shards, a pattern or a saved table.

    `notes` gets what was left out. `advance` is told of rows that are decoded while it opens.
    """
    name = os.fspath(path)
    with contextlib.ExitStack() as stack:
        try:
            if os.path.isfile(os.path.join(name, MANIFEST)):
                matrix: StoredMatrix = stack.enter_context(open_table(name, reading))
            else:
                shards = _open_shards(stack, shard_paths(name, reading, notes), reading, notes, advance)
                matrix = Stacked(shards) if len(shards) > 1 else next(iter(shards.values()))
                matrix.paths = list(shards)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
        notes[:] = dict.fromkeys(notes)  # Shards are alike.
        matrix.name = name
        yield matrix


def _open_shards(
    stack: contextlib.ExitStack,
    paths: list[str],
    reading: Reading,
    notes: list[str],
    advance: Callable[[int], object],
) -> dict[str, StoredMatrix]:
    shards: dict[str, StoredMatrix] = {}
    for path in paths:
        if not stat.S_ISREG(os.stat(path).st_mode):
            continue  # Looking into a pipe would use up its start.
        file, opener = stack.enter_context(open_binary(path))
        if opener:
            shards[path] = opener(file, reading, notes)
        else:
            _refuse_other_arrays(path, file.read(512))
        if len(paths) > 1 and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            file.close()  # Unlike an unpacked copy, it can be opened again.
    if tabular := [path for path in paths if path not in shards]:
        shards |= stack.enter_context(decoded_tables(tabular, reading, notes, advance))
    return {path: shards[path] for path in paths if path in shards}


def _refuse_other_arrays(name: str, start: bytes) -> None:
    for signature, problem in _OTHER_ARRAYS:
        if re.match(signature, start):
            raise InputError(f"{name} is {problem}.")


def shard_paths(name: str, reading: Reading, notes: list[str]) -> list[str]:
    try:
        shards = find_shards(name, (*OPENERS, *TABULAR_SUFFIXES), checked=reading.strict, notes=notes)
    except DoubtfulShardsError as error:
        raise InputError(f"{error} {spell('strict', False)} takes the shards unchecked.") from None
    return [shard.path for shard in shards]
