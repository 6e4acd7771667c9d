"""The tiers under the cache: host memory and, if the table has one, the disk."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfront._core._errors import InputError, whole_number
from jaxfront.embedding._cache._interface import BLOCK_ROWS
from jaxfront.embedding._host._disk import Disk
from jaxfront.embedding._host._entries import DISK, HOST
from jaxfront.embedding._host._index import Index
from jaxfront.embedding._host._pool import GrowingArray, Pool
from jaxfront.embedding._host._records import gather, scatter
from jaxfront.embedding._stats import Stats

# The records that go to the disk are the coldest of this many times as many.
_CANDIDATES_PER_SPILL = 8


class Overflow(NamedTuple):
    """Records beyond `host_rows` go into a file in `folder`."""

    host_rows: int
    folder: Path

    @classmethod
    def of(cls, host_rows: Any, disk: Any, shards: int) -> Self | None:
        """That of each of `shards`."""
        if host_rows is None and disk is None:
            return None
        if host_rows is None or not isinstance(disk, str | os.PathLike):
            raise InputError(
                f"host_rows is {host_rows!r} and disk is {disk!r}. Give both or neither: the rows beyond "
                "host_rows go into the folder disk."
            )
        return cls(whole_number("host_rows", host_rows, minimum=0) // shards, Path(disk))


class Host:
    """Holds the records that are not cached, and keeps their entries in the index true."""

    def __init__(self, index: Index, stats: Stats, width: int, overflow: Overflow | None) -> None:
        self._most_rows = overflow.host_rows if overflow else 0
        self.disk = Disk(overflow.folder, width) if overflow else None
        self._index, self._stats, self._width = index, stats, width
        self._lines, self._records = Pool(), GrowingArray(np.uint32, (width,))
        # Kept only over a disk: each line's place plus one, or 0, and where the search for cold lines is.
        self._owners, self._hand = GrowingArray(np.uint32), 0

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def records(self) -> np.ndarray:
        return self._records.array

    def reserve(self, more: int) -> None:
        self._records.reserve(self._lines.extent_after(more))
        if self.disk is not None:
            self._owners.reserve(len(self.records))

    def add(self, places: np.ndarray, records: np.ndarray) -> None:
        """Stores the records of keys that have none here or in the cache."""
        self.reserve(len(places))
        lines = self._lines.take(len(places))
        scatter(self.records, lines, 0, records)
        self._index.entries["tier"][places], self._index.entries["line"][places] = HOST, lines
        self.reassign(lines, places)

    def reassign(self, lines: np.ndarray, places: np.ndarray) -> None:
        """Notes whose records the lines now hold. A place of -1 frees its line."""
        self._lines.give_back(lines[places < 0])
        if self.disk is not None:
            self._owners.array[lines] = places + 1

    def free(self, lines: np.ndarray) -> None:
        self.reassign(lines, np.full(len(lines), -1))

    def fetch(self, places: np.ndarray) -> None:
        """Brings up those of the distinct keys' records that are on the disk."""
        if not self.disk:
            return
        lines = self._index.locate(places)[DISK]
        places, lines = places[lines >= 0], lines[lines >= 0]
        records = self.disk.read(lines)
        self.add(places, records)
        self.disk.remove(lines)
        self._stats.bytes_from_disk += records.nbytes

    def spill(self, now: int) -> None:
        """Moves the records with the lowest scores to the disk, until no more than `host_rows` are left."""
        while self.disk is not None and (excess := len(self) - self._most_rows) > 0:
            start = self._hand if self._hand < self._lines.extent else 0
            self._hand = start + _CANDIDATES_PER_SPILL * min(max(excess, 128), BLOCK_ROWS)
            lines = start + np.flatnonzero(self._owners.array[start : self._hand])
            places, entries = self._owners.array[lines].astype(np.int64) - 1, self._index.entries
            # A short last stretch gives up only its share, or its hot records would go too.
            share = min(excess, math.ceil(len(lines) * max(excess / len(self), 1 / _CANDIDATES_PER_SPILL)))
            coldest = np.argsort((entries["score"][places] - np.uint32(now)).view(np.int32))[:share]
            lines, places = lines[coldest], places[coldest]
            records = gather(self.records, lines, 0, self._width)
            entries["line"][places] = self.disk.add(records)
            entries["tier"][places] = DISK
            self.free(lines)
            self._stats.bytes_to_disk += records.nbytes
