"""The disk tier: records in a scratch file."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.embedding._records._memory import Allocator


class Disk:
    """The file has no name, so the system frees it however the process ends.

    It is read and written by system calls: through a memory map, a full disk would be a crash.
    """

    def __init__(self, folder: Path, width: int) -> None:
        self._folder = folder
        self._width = width
        self._record_nbytes = 4 * width
        self._slots = Allocator()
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
        return len(self._slots)

    def _runs(self, slots: np.ndarray) -> Iterator[list[int]]:
        """For each run of neighbouring slots: its bytes' start and stop among all, and its file offset."""
        starts = np.flatnonzero(np.diff(slots, prepend=-2) != 1)
        stops = np.append(starts[1:], len(slots))[: len(starts)]
        yield from (np.stack([starts, stops, slots[starts]], axis=1) * self._record_nbytes).tolist()

    def _transfer(
        self, call: Callable[[int, list[memoryview], int], int], slots: np.ndarray, records: np.ndarray
    ) -> None:
        data = records.reshape(-1).view(np.uint8).data
        descriptor = self._file.fileno()
        try:
            for start, stop, offset in self._runs(slots):
                while start < stop:
                    if not (done := call(descriptor, [data[start:stop]], offset)):
                        raise OSError(None, "The file ends early")
                    start += done
                    offset += done
        except OSError as error:
            raise OSError(
                error.errno, f"The disk tier failed: {error.strerror}", str(self._folder)
            ) from error

    def read_ahead(self, slots: np.ndarray) -> None:
        """Has the system start reading all these slots at once. Any thread may call it, with any slots."""
        if hasattr(os, "posix_fadvise"):
            for start, stop, offset in self._runs(np.sort(slots)):
                os.posix_fadvise(self._file.fileno(), offset, stop - start, os.POSIX_FADV_WILLNEED)

    def read(self, slots: np.ndarray) -> np.ndarray:
        self.read_ahead(slots)
        ordered, positions = np.unique(slots, return_inverse=True)
        records = np.empty((len(ordered), self._width), np.uint32)
        self._transfer(os.preadv, ordered, records)
        return records.take(positions, axis=0)

    def add(self, records: np.ndarray) -> np.ndarray:
        """Stores records and returns their slots, or raises and keeps none."""
        slots = np.sort(self._slots.allocate(len(records)))
        try:
            self._transfer(os.pwritev, slots, records)
        except OSError:
            self.remove(slots)
            raise
        return slots

    def remove(self, slots: np.ndarray) -> None:
        self._slots.free(slots)
