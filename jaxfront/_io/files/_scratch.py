"""Room on disk for rows and files that cannot be read where they lie.

The files have no names, and so cannot outlive the process.
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io.files._data_file import LONGEST_CALL_NBYTES, DataFile

_FOLDER_ON_DISK = "/var/tmp"  # /tmp is often held in memory.
_PIECE_NBYTES = 1 << 20


class Scratch:
    """A temporary `file` in `folder`, for a copy of `source`."""

    def __init__(self, file: BinaryIO, folder: str, source: str) -> None:
        self._file = file
        self._folder = folder
        self._source = source

    def write(self, offset: int, rows: np.ndarray) -> None:
        rest = rows.reshape(-1).view(np.uint8).data
        try:
            while rest:
                nbytes = os.pwrite(self._file.fileno(), rest[:LONGEST_CALL_NBYTES], offset)
                rest = rest[nbytes:]
                offset += nbytes
        except OSError as error:
            raise OSError(
                f"There is no room in {self._folder} for a copy of the rows of {self._source} "
                f"({error.strerror}). Set TMPDIR to a folder on a larger disk."
            ) from error

    def written(self) -> DataFile:
        """The file, for reading until the next `write`."""
        return DataFile(self._file, f"the copy of {self._source}")


@contextlib.contextmanager
def open_scratch(source: str) -> Iterator[Scratch]:
    """`source` is what will be copied, for messages."""
    with tempfile.TemporaryFile(dir=(folder := _folder()), buffering=0) as file:
        yield Scratch(file, folder, source)


@contextlib.contextmanager
def seekable(stream: io.BufferedReader, name: str = "the file") -> Iterator[BinaryIO]:
    """Gives `stream` or, if it comes from a pipe or a decompressor, a temporary copy called `name`."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile(dir=(folder := _folder()), buffering=0) as file:
        copy = Scratch(file, folder, name)
        end = 0
        while piece := stream.read(_PIECE_NBYTES):
            try:
                copy.write(end, np.frombuffer(piece, np.uint8))
            except OSError as error:  # Or the stream would take it for its own.
                raise InputError(str(error)) from None
            end += len(piece)
        file.name = name
        yield io.BufferedReader(file)


def _folder() -> str:
    on_disk = "TMPDIR" not in os.environ and os.access(_FOLDER_ON_DISK, os.W_OK)
    return _FOLDER_ON_DISK if on_disk else tempfile.gettempdir()
