"""The tier under the cache: host memory, which spills to the disk if the table has one."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxfront.embedding._cache.policy._policy import Policy
from jaxfront.embedding._host._disk import Disk
from jaxfront.embedding._host._entries import DISK, HOST
from jaxfront.embedding._host._index import Index
from jaxfront.embedding._records._fields import BLOCK_ROWS
from jaxfront.embedding._records._memory import Allocator, GrowingArray
from jaxfront.embedding._records._moves import gather, scatter
from jaxfront.embedding._shard._stats import Stats

# The records that go to the disk are the coldest of this many times as many.
_CANDIDATES_PER_SPILL = 8


class Spill(NamedTuple):
    """Records beyond `host_rows` go into a file in `folder`."""

    host_rows: int
    folder: Path


class Host:
    """Holds the records that are not cached, and keeps their entries in the index true."""

    def __init__(self, index: Index, stats: Stats, width: int, spill: Spill | None) -> None:
        self.disk = Disk(spill.folder, width) if spill else None
        self._most_rows = spill.host_rows if spill else 0
        self._index = index
        self._stats = stats
        self._width = width
        self._slots = Allocator()
        self._records = GrowingArray(np.uint32, (width,))
        # Kept only over a disk: each slot's handle plus one, or 0, and where the search for cold slots is.
        self._occupants = GrowingArray(np.uint32)
        self._cursor = 0

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def records(self) -> np.ndarray:
        return self._records.array

    def reserve(self, more: int) -> None:
        self._records.reserve(self._slots.extent_after(more))
        if self.disk is not None:
            self._occupants.reserve(len(self.records))

    def add(self, handles: np.ndarray, records: np.ndarray) -> None:
        """Stores the records of keys that have none here or in the cache."""
        self.reserve(len(handles))
        slots = self._slots.allocate(len(handles))
        scatter(self.records, slots, 0, records)
        self._index.entries["tier"][handles] = HOST
        self._index.entries["slot"][handles] = slots
        self.reassign(slots, handles)

    def reassign(self, slots: np.ndarray, handles: np.ndarray) -> None:
        """Notes whose records the slots now hold. A handle of -1 frees its slot."""
        self._slots.free(slots[handles < 0])
        if self.disk is not None:
            self._occupants.array[slots] = handles + 1

    def free(self, slots: np.ndarray) -> None:
        self.reassign(slots, np.full(len(slots), -1))

    def fetch(self, handles: np.ndarray) -> None:
        """Brings up those of the distinct keys' records that are on the disk."""
        if not self.disk:
            return
        slots = self._index.locate(handles)[DISK]
        is_on_disk = slots >= 0
        records = self.disk.read(slots[is_on_disk])
        self.add(handles[is_on_disk], records)
        self.disk.remove(slots[is_on_disk])
        self._stats.bytes_from_disk += records.nbytes

    def spill(self, policy: Policy) -> None:
        """Moves the records that `policy` ranks lowest to the disk, until at most `host_rows` are left."""
        while self.disk is not None and (excess := len(self) - self._most_rows) > 0:
            slots, handles = self._next_cold(policy, excess)
            records = gather(self.records, slots, 0, self._width)
            self._index.entries["slot"][handles] = self.disk.add(records)
            self._index.entries["tier"][handles] = DISK
            self.free(slots)
            self._stats.bytes_to_disk += records.nbytes

    def _next_cold(self, policy: Policy, excess: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots and handles of the coldest records in the next stretch of memory, `excess` at most."""
        start = self._cursor if self._cursor < self._slots.extent else 0
        self._cursor = start + _CANDIDATES_PER_SPILL * min(max(excess, 128), BLOCK_ROWS)
        slots = start + np.flatnonzero(self._occupants.array[start : self._cursor])
        handles = self._occupants.array[slots].astype(np.int64) - 1
        # A short last stretch gives up only its share, or its hot records would go too.
        share = min(excess, math.ceil(len(slots) * max(excess / len(self), 1 / _CANDIDATES_PER_SPILL)))
        coldest = policy.coldest_first(self._index.entries["score"][handles])[:share]
        return slots[coldest], handles[coldest]
