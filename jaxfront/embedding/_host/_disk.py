"""The disk tier: records in a scratch file."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.embedding._host._pool import Pool


class Disk:
    """The file has no name, so the system frees it however the process ends.

    It is read and written by system calls: through a memory map, a full disk would be a crash.
    """

    def __init__(self, folder: Path, width: int) -> None:
        self._folder, self._width, self._record_nbytes = folder, width, 4 * width
        self._lines = Pool()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(
                f"disk is {folder}, which cannot be used: {error.strerror}. Give a folder."
            ) from error
        weakref.finalize(self, self._file.close)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def __len__(self) -> int:
        return len(self._lines)

    def _runs(self, lines: np.ndarray) -> Iterator[list[int]]:
        """For each run of neighbouring lines: its bytes' start and stop among all, and its file offset."""
        starts = np.flatnonzero(np.diff(lines, prepend=-2) != 1)
        stops = np.append(starts[1:], len(lines))[: len(starts)]
        yield from (np.stack([starts, stops, lines[starts]], axis=1) * self._record_nbytes).tolist()

    def _transfer(self, call: Callable[..., int], lines: np.ndarray, records: np.ndarray) -> None:
        data, descriptor = records.reshape(-1).view(np.uint8).data, self._file.fileno()
        try:
            for start, stop, offset in self._runs(lines):
                while start < stop:
                    if not (done := call(descriptor, [data[start:stop]], offset)):
                        raise OSError(None, "The file ends early")
                    start, offset = start + done, offset + done
        except OSError as error:
            raise OSError(
                error.errno, f"The disk tier failed: {error.strerror}", str(self._folder)
            ) from error

    def expect(self, lines: np.ndarray) -> None:
        """Has the system start reading all these lines at once. Any thread may call it, with any lines."""
        if hasattr(os, "posix_fadvise"):
            for start, stop, offset in self._runs(np.sort(lines)):
                os.posix_fadvise(self._file.fileno(), offset, stop - start, os.POSIX_FADV_WILLNEED)

    def read(self, lines: np.ndarray) -> np.ndarray:
        self.expect(lines)
        ordered, positions = np.unique(lines, return_inverse=True)
        records = np.empty((len(ordered), self._width), np.uint32)
        self._transfer(os.preadv, ordered, records)
        return records.take(positions, axis=0)

    def add(self, records: np.ndarray) -> np.ndarray:
        """Stores records and returns their lines, or raises and keeps none."""
        lines = np.sort(self._lines.take(len(records)))
        try:
            self._transfer(os.pwritev, lines, records)
        except OSError:
            self.remove(lines)
            raise
        return lines

    def remove(self, lines: np.ndarray) -> None:
        self._lines.give_back(lines)
