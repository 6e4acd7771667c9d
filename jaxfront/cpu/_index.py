"""The host index: an open-addressing hash table from a key to its place in an array of keys.

`cells` is a uint32 array whose length is a power of two, at least twice the number of keys. A cell holds
a place plus one, or 0. Keys are stored once, in `stored`, in the order in which they first came.
"""

import numpy as np

from jaxfront._cache_layout import FEATURE, HIGH, KEY_WORDS, LOW
from jaxfront.cpu._jit import kernel
from jaxfront.cpu._prefetch import prefetch

_AHEAD = 8


@kernel
def scramble(word: np.uint64) -> np.uint64:
    """SplitMix64's finaliser, a bijection."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def place_keys(
    cells: np.ndarray, stored: np.ndarray, count: int, keys: np.ndarray, insert: bool
) -> tuple[np.ndarray, int]:
    """Returns each key's place, or -1, and the new count. With `insert`, absent keys are appended."""
    n, wrap = len(keys), len(cells) - 1
    homes = np.zeros(n + 2 * _AHEAD, np.int64)
    for i in range(n):
        word = np.uint64(keys[i, HIGH]) << np.uint64(32) | np.uint64(keys[i, LOW])
        word += np.uint64(keys[i, FEATURE]) * np.uint64(0x9E3779B97F4A7C15)
        homes[i] = np.int64(scramble(word)) & wrap
    places = np.empty(n, np.int64)
    for i in range(n):
        prefetch(cells, homes[i + 2 * _AHEAD])
        prefetch(stored, (np.int64(cells[homes[i + _AHEAD]]) - 1) * KEY_WORDS)
        low, high, feature = keys[i, LOW], keys[i, HIGH], keys[i, FEATURE]
        cell, place = homes[i], np.int64(-1)
        while feature != 0:
            place = np.int64(cells[cell]) - 1
            if place < 0:
                if insert:
                    place = np.int64(count)
                    count += 1
                    cells[cell] = count
                    stored[place, LOW], stored[place, HIGH], stored[place, FEATURE] = low, high, feature
                break
            if (
                stored[place, LOW] == low
                and stored[place, HIGH] == high
                and stored[place, FEATURE] == feature
            ):
                break
            cell = (cell + 1) & wrap
        places[i] = place
    return places, count


def empty_cells(capacity: int) -> np.ndarray:
    """The cells of an index with room for `capacity` keys."""
    return np.zeros(1 << (2 * max(capacity, 1) - 1).bit_length(), np.uint32)
