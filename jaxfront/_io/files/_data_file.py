"""Reads bytes at known places in a file. `pread`, unlike a memory map, leaves nothing resident."""

import contextlib
import os
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError

LONGEST_CALL_NBYTES = 1 << 30
"""Some systems refuse to read or write 2 GiB in one call."""


class _Stamp(NamedTuple):
    """What changes when a file is written to."""

    nbytes: int
    modified_ns: int


class DataFile:
    """A file that any thread may read, and that must not change meanwhile.

    Once `file` is closed, each read opens it again, so that a folder may have more shards than a process
    may have open files.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._path = os.path.abspath(name)
        self._stamp = _stamp(file)
        self.name = name
        self.nbytes = self._stamp.nbytes

    def read_into(self, offset: int, out: np.ndarray) -> None:
        """Fills the C-contiguous `out` with the bytes from `offset` on."""
        rest = out.reshape(-1).view(np.uint8).data
        try:
            with self._opened() as file:
                while rest and (nbytes := os.preadv(file.fileno(), [rest[:LONGEST_CALL_NBYTES]], offset)):
                    rest = rest[nbytes:]
                    offset += nbytes
                stamp = _stamp(file)
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}. Check the file.") from error
        if rest or stamp != self._stamp:
            change = "truncated" if stamp.nbytes < self.nbytes else "changed"
            raise InputError(f"{self.name} was {change} while it was being read. Start again.")

    def _opened(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return open(self._path, "rb", 0) if self._file.closed else contextlib.nullcontext(self._file)


def _stamp(file: BinaryIO) -> _Stamp:
    status = os.fstat(file.fileno())
    return _Stamp(status.st_size, status.st_mtime_ns)
