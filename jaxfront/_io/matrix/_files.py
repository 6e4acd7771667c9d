"""Finds the files behind a path, and the reader for each."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io.files._scratch import seekable
from jaxfront._io.files._stream import codec_of, open_stream
from jaxfront._io.matrix import _formats
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import Stacked, StoredMatrix
from jaxfront._io.matrix._saved_table import open_table
from jaxfront._io.matrix.binary._ann import CROPPED
from jaxfront._io.matrix.binary._npy import read_array
from jaxfront._io.matrix.decoded._decode import decoded_tables
from jaxfront._io.shards._checks import DoubtfulShardsError
from jaxfront._io.shards._find import TABULAR_SUFFIXES, find_shards
from jaxfront._io.store._checkpoint import MANIFEST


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
        file, opener = stack.enter_context(_open_binary(path))
        if opener:
            shards[path] = opener(file, reading, notes)
        else:
            _formats.refuse_other_arrays(path, file.read(512))
        if len(paths) > 1 and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            file.close()  # Unlike an unpacked copy, it can be opened again.
    if tabular := [path for path in paths if path not in shards]:
        shards |= stack.enter_context(decoded_tables(tabular, reading, notes, advance))
    return {path: shards[path] for path in paths if path in shards}


@contextlib.contextmanager
def _open_binary(path: str) -> Iterator[tuple[BinaryIO, _formats.Opener | None]]:
    """Gives a regular file and, if its format is binary, its opener. Only such a file is unpacked."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO = stack.enter_context(open(path, "rb"))
        head = os.pread(file.fileno(), 16, 0)
        # A count of rows may look like the mark of a compression.
        has_binary_name = CROPPED.sub("", path.lower()).endswith(tuple(_formats.BINARY))
        if codec_of(head) and not has_binary_name:
            with open_stream(path) as (stream, _):
                head = stream.peek()
                if _formats.binary_opener(path, head):
                    file = stack.enter_context(seekable(stream, path))
        yield file, _formats.binary_opener(path, head)


def load_npy(path: str) -> np.ndarray:
    """The whole array in a .npy file, which may be compressed and have any shape."""
    with _open_binary(path) as (file, _):
        return read_array(file)


def shard_paths(name: str, reading: Reading, notes: list[str]) -> list[str]:
    """The files behind `name`, in the order of their rows."""
    try:
        shards = find_shards(name, (*_formats.BINARY, *TABULAR_SUFFIXES), checked=reading.strict, notes=notes)
    except DoubtfulShardsError as error:
        raise InputError(f"{error} {spell('strict', False)} takes the shards unchecked.") from None
    return [shard.path for shard in shards]
