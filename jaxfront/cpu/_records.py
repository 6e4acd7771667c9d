"""Moves columns of scattered records, in the cache or in the host tier. A place of -1 is skipped.

Column numbers are cast to unsigned because Numba's test for a negative index stops vectorisation.
"""

import numpy as np

from jaxfront._cache_layout import FREQUENCY_WORD
from jaxfront.cpu._jit import kernel
from jaxfront.cpu._prefetch import prefetch

_AHEAD = 8
_LINE_WORDS = 16


@kernel
def _prefetch_columns(records: np.ndarray, place: int, start: int, width: int) -> None:
    for word in range(0, width + _LINE_WORDS - 1, _LINE_WORDS):
        prefetch(records, place * records.shape[1] + start + min(word, width - 1))


@kernel
def _load(records: np.ndarray, places: np.ndarray, start: int, words: np.ndarray) -> None:
    n, width = words.shape
    for i in range(n):
        if places[i] < 0:
            words[i] = 0
            continue
        _prefetch_columns(records, places[min(i + _AHEAD, n - 1)], start, width)
        for word in range(width):
            words[i, word] = records[places[i], np.uint64(start + word)]


@kernel
def _store(records: np.ndarray, places: np.ndarray, start: int, words: np.ndarray) -> None:
    n, width = words.shape
    for i in range(n):
        if places[i] >= 0:
            _prefetch_columns(records, places[min(i + _AHEAD, n - 1)], start, width)
            for word in range(width):
                records[places[i], np.uint64(start + word)] = words[i, word]


@kernel
def add_frequencies(records: np.ndarray, places: np.ndarray, counts: np.ndarray) -> None:
    """Adds each count to its record's 64-bit frequency."""
    for i in range(len(places)):
        prefetch(records, places[min(i + 2 * _AHEAD, len(places) - 1)] * records.shape[1] + FREQUENCY_WORD)
        if places[i] >= 0:
            total = np.int64(records[places[i], FREQUENCY_WORD]) + counts[i]
            records[places[i], FREQUENCY_WORD] = total
            records[places[i], FREQUENCY_WORD + 1] += total >> 32


def gather(records: np.ndarray, places: np.ndarray, start: int, width: int) -> np.ndarray:
    """Returns the columns as a new array, with zeros for skipped places.

    It is aligned to 64 bytes, so that JAX on a CPU takes it without a copy.
    """
    size = len(places) * width
    spare = np.empty(size + _LINE_WORDS, np.uint32)
    words = spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(len(places), width)
    _load(records, places, start, words)
    return words


def scatter(records: np.ndarray, places: np.ndarray, start: int, values: np.ndarray) -> None:
    """Stores `values`, of any 32-bit type, in the columns from `start` on."""
    _store(records, places, start, np.ascontiguousarray(values).view(np.uint32))
