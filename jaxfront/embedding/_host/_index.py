"""The host's index of every key: its frequency, its version, and where its record is."""

from collections.abc import Iterator

import numpy as np

from jaxfront.embedding._host import _hash_table
from jaxfront.embedding._host._entries import DISK, ENTRY, NOWHERE, locate
from jaxfront.embedding._records._memory import Allocator, GrowingArray
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS

_SCAN_ENTRIES = 1 << 16


class Index:
    """An `ENTRY` for each key, and the hash table that finds it.

    Attributes:
        removed: Blocks of the keys that the last checkpoint has and that were removed since.
    """

    def __init__(self) -> None:
        self._handles = Allocator()
        self._entries = GrowingArray(ENTRY)
        self._cells = np.zeros(1024, np.uint32)
        self.removed: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._handles)

    @property
    def entries(self) -> np.ndarray:
        return self._entries.array

    @property
    def _words(self) -> np.ndarray:
        return self.entries.view(np.uint32).reshape(len(self.entries), -1)

    def keys(self, handles: np.ndarray) -> np.ndarray:
        return self._words[handles, :KEY_WORDS]

    def scan(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields all keys' handles and copies of their entries, in blocks."""
        for start in range(0, self._handles.extent, _SCAN_ENTRIES):
            handles = start + np.flatnonzero(self.entries["feature"][start : start + _SCAN_ENTRIES])
            yield handles, self.entries.take(handles)

    def reserve(self, more: int) -> None:
        """Makes room for `more` keys. Callers do this first, so that running out of memory loses nothing."""
        extent = self._handles.extent_after(more)
        self._entries.reserve(extent)
        if 4 * extent > 3 * len(self._cells):
            # The new cells take no memory until they are written, and by then the old ones are gone.
            self._cells = np.zeros(1 << ((4 * extent - 1) // 3).bit_length(), np.uint32)
            for start in range(0, self._handles.extent, _SCAN_ENTRIES):
                keys = self._words[start : start + _SCAN_ENTRIES]
                _hash_table.insert(self._cells, self._words, keys, start + np.arange(len(keys)))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's handle, or -1."""
        return _hash_table.find(self._cells, self._words, keys)

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Returns the distinct keys' handles. An unseen key gets an entry of zeros."""
        handles = self.find(keys)
        unseen = np.flatnonzero((handles < 0) & (keys[:, FEATURE] != 0))
        if len(unseen):
            self.reserve(len(unseen))
            handles[unseen] = new = self._handles.allocate(len(unseen))
            _hash_table.insert(self._cells, self._words, keys.take(unseen, axis=0), new)
        return handles

    def remove(self, handles: np.ndarray) -> None:
        if len(saved := handles[self.entries["saved"][handles]]):
            self.removed.append(self.keys(saved))
        self._handles.free(handles)
        _hash_table.remove(self._cells, self._words, handles)
        self._words[handles] = 0

    def locate(self, handles: np.ndarray) -> np.ndarray:
        """Returns `[tiers, n]`: each key's slot in the tier that holds its record, and -1 in the others."""
        slots = np.full((DISK + 1, len(handles)), -1)
        locate(self.entries, handles, slots)
        return slots

    def most_frequent(self, count: int) -> np.ndarray:
        """The handles of the `count` most frequent keys that have a record, most frequent first."""

        def best(handles: np.ndarray) -> np.ndarray:
            return handles[np.argsort(-self.entries["frequency"][handles], kind="stable")[:count]]

        candidates = [np.empty(0, np.int64)]
        threshold = -1
        for handles, entries in self.scan():
            candidates.append(handles[(entries["tier"] != NOWHERE) & (entries["frequency"] > threshold)])
            if sum(map(len, candidates)) >= 2 * count:
                candidates = [best(np.concatenate(candidates))]
                threshold = self.entries["frequency"][candidates[0][-1]]
        return best(np.concatenate(candidates))

    def mark_saved(self) -> None:
        """A checkpoint now holds everything."""
        for handles, _ in self.scan():
            self.entries["changed"][handles] = False
            self.entries["saved"][handles] = True
        self.removed = []
