"""The host tier: a place for every key that the table has ever held."""

import contextlib
import mmap

import numpy as np

from jaxfront._cache_layout import KEY_WORDS
from jaxfront._errors import InputError
from jaxfront.cpu._index import empty_cells, place_keys

_MOST_KEYS = 2**32 - 2
_REINDEX_ROWS = 1 << 16


class _GrowingRows:
    """A zeroed uint32 matrix that grows by remapping its pages, so that no second copy is ever resident."""

    def __init__(self, rows: int, width: int) -> None:
        self._width = width
        self._pages = self._map(rows * width * 4)

    @staticmethod
    def _map(nbytes: int) -> mmap.mmap:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # Huge pages only make scattered reads faster.
            pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    def view(self) -> np.ndarray:
        return np.frombuffer(self._pages, np.uint32).reshape(-1, self._width)

    def grow(self, rows: int) -> None:
        nbytes = rows * self._width * 4
        try:
            self._pages.resize(nbytes)
        except (AttributeError, BufferError, SystemError):  # No `mremap` here, or a view is still alive.
            larger = self._map(nbytes)
            larger.write(self._pages)
            self._pages = larger


class HostTier:
    """Keys and records in order of arrival. While a key is cached, its record here is out of date."""

    def __init__(self, width: int) -> None:
        self._count = 0
        self._capacity = 1024
        self._keys = _GrowingRows(self._capacity, KEY_WORDS)
        self._records = _GrowingRows(self._capacity, width)
        self._cells = empty_cells(self._capacity)

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> np.ndarray:
        return self._keys.view()[: self._count]

    @property
    def records(self) -> np.ndarray:
        return self._records.view()[: self._count]

    def reserve(self, more: int) -> None:
        """Makes room for `more` keys. Callers do this first, so that running out of memory loses nothing."""
        needed = self._count + more
        if needed > _MOST_KEYS:
            raise InputError(f"A table holds at most {_MOST_KEYS:,} keys. Spread the features over several.")
        if needed > self._capacity:
            capacity = max(needed, self._capacity * 5 // 4)
            try:
                self._keys.grow(capacity)
                self._records.grow(capacity)
            except OSError as error:
                raise MemoryError(f"Host memory has no room for {capacity:,} embedding rows.") from error
            self._capacity = capacity
        if 2 * needed > len(self._cells):
            cells, keys = empty_cells(needed), self.keys
            for start in range(0, self._count, _REINDEX_ROWS):
                place_keys(cells, keys, start, keys[start : start + _REINDEX_ROWS], True)
            self._cells = cells

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's place, or -1."""
        return place_keys(self._cells, self._keys.view(), self._count, np.ascontiguousarray(keys), False)[0]

    def append(self, keys: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Adds distinct new keys, and returns their places."""
        self.reserve(len(keys))
        self._records.view()[self._count : self._count + len(keys)] = records
        places, self._count = place_keys(
            self._cells, self._keys.view(), self._count, np.ascontiguousarray(keys), True
        )
        return places
