"""The host's index of every key: its frequency, its version, and where its record is."""

from collections.abc import Iterator

import numpy as np

from jaxfront.embedding._host import _hash_table as table
from jaxfront.embedding._host._entries import DISK, ENTRY, NOWHERE, locate
from jaxfront.embedding._host._pool import GrowingArray, Pool
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS

_SCAN_ENTRIES = 1 << 16


class Index:
    """A key keeps its place, the number of its entry, until it is removed.

    Attributes:
        removed: Blocks of the keys that the last checkpoint has and that were removed since.
    """

    def __init__(self) -> None:
        self._places, self._entries = Pool(), GrowingArray(ENTRY)
        self._cells = np.zeros(1024, np.uint32)
        self.removed: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._places)

    @property
    def entries(self) -> np.ndarray:
        return self._entries.array

    @property
    def _words(self) -> np.ndarray:
        return self.entries.view(np.uint32).reshape(len(self.entries), -1)

    def keys(self, places: np.ndarray) -> np.ndarray:
        return self._words[places, :KEY_WORDS]

    def scan(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields all keys' places and copies of their entries, in blocks."""
        for start in range(0, self._places.extent, _SCAN_ENTRIES):
            places = start + np.flatnonzero(self.entries["feature"][start : start + _SCAN_ENTRIES])
            yield places, self.entries.take(places)

    def reserve(self, more: int) -> None:
        """Makes room for `more` keys. Callers do this first, so that running out of memory loses nothing."""
        extent = self._places.extent_after(more)
        self._entries.reserve(extent)
        if 4 * extent > 3 * len(self._cells):
            # The new cells take no memory until they are written, and by then the old ones are gone.
            self._cells = np.zeros(1 << ((4 * extent - 1) // 3).bit_length(), np.uint32)
            for start in range(0, self._places.extent, _SCAN_ENTRIES):
                keys = self._words[start : start + _SCAN_ENTRIES]
                table.link(self._cells, self._words, keys, start + np.arange(len(keys)))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's place, or -1."""
        return table.find(self._cells, self._words, keys)

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Returns the distinct keys' places. An unseen key gets an entry of zeros."""
        places = self.find(keys)
        unseen = np.flatnonzero((places < 0) & (keys[:, FEATURE] != 0))
        if len(unseen):
            self.reserve(len(unseen))
            places[unseen] = new = self._places.take(len(unseen))
            table.link(self._cells, self._words, keys.take(unseen, axis=0), new)
        return places

    def remove(self, places: np.ndarray) -> None:
        if len(saved := places[self.entries["saved"][places]]):
            self.removed.append(self.keys(saved))
        self._places.give_back(places)
        table.unlink(self._cells, self._words, places)
        self._words[places] = 0

    def locate(self, places: np.ndarray) -> np.ndarray:
        """Returns `[tiers, n]`: each key's line in the tier that holds its record, and -1 in the others."""
        lines = np.full((DISK + 1, len(places)), -1)
        locate(self.entries, places, lines)
        return lines

    def most_frequent(self, count: int) -> np.ndarray:
        """The places of the `count` most frequent keys that have a record, most frequent first."""

        def best(places: np.ndarray) -> np.ndarray:
            return places[np.argsort(-self.entries["frequency"][places], kind="stable")[:count]]

        candidates, bar = [np.empty(0, np.int64)], -1
        for places, entries in self.scan():
            candidates.append(places[(entries["tier"] != NOWHERE) & (entries["frequency"] > bar)])
            if sum(map(len, candidates)) >= 2 * count:
                candidates = [best(np.concatenate(candidates))]
                bar = self.entries["frequency"][candidates[0][-1]]
        return best(np.concatenate(candidates))

    def mark_saved(self) -> None:
        """A checkpoint now holds everything."""
        for places, _ in self.scan():
            self.entries["changed"][places], self.entries["saved"][places] = False, True
        self.removed = []
