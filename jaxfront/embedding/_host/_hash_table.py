"""Hash tables of keys: the host index, and the one that finds a batch's distinct keys.

The index is `cells`, a uint32 array whose length is a power of two, probed linearly. A cell is 0, or holds
a key's place plus one in the bits that number the cells, and more of the key's hash in the others. So a
probe reads hardly any key but the right one. Keys are stored once, as the first words of `stored[place]`.
"""

import numpy as np

from jaxfront._core._splitmix import GOLDEN, finalise
from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch
from jaxfront.pallas.cache._layout import FEATURE, HIGH, KEY_WORDS, LOW

_AHEAD = 24

scramble = kernel(finalise)


@kernel
def _hash(low: np.uint32, high: np.uint32, feature: np.uint32) -> np.int64:
    word = np.uint64(high) << np.uint64(32) | np.uint64(low)
    return np.int64(np.uint32(scramble(word + np.uint64(feature) * GOLDEN)))


@kernel
def _hashes(keys: np.ndarray) -> np.ndarray:
    """Followed by zeros, so that a loop may look ahead."""
    hashes = np.zeros(len(keys) + _AHEAD, np.int64)
    for i in range(len(keys)):
        hashes[i] = _hash(keys[i, LOW], keys[i, HIGH], keys[i, FEATURE])
    return hashes


@kernel
def find(cells: np.ndarray, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns each key's place, or -1."""
    wrap, hashes = len(cells) - 1, _hashes(keys)
    # The first pass guesses from the cells alone, so that the second knows what to load ahead.
    places = np.zeros(len(keys) + _AHEAD, np.int64)
    for i in range(len(keys)):
        prefetch(cells, hashes[i + _AHEAD] & wrap)
        cell = hashes[i] & wrap
        while cells[cell] != 0 and (cells[cell] ^ hashes[i]) > wrap:
            cell = (cell + 1) & wrap
        places[i] = (cells[cell] & wrap) - 1 if keys[i, FEATURE] != 0 else -1
    for i in range(len(keys)):
        prefetch(stored, places[i + _AHEAD] * stored.shape[1])
        prefetch(stored, (places[i + _AHEAD] + 1) * stored.shape[1] - 1)
        place, cell = places[i], hashes[i] & wrap
        while place >= 0 and not (
            stored[place, LOW] == keys[i, LOW]
            and stored[place, HIGH] == keys[i, HIGH]
            and stored[place, FEATURE] == keys[i, FEATURE]
        ):
            place, cell = (cells[cell] & wrap) - 1, (cell + 1) & wrap
        places[i] = place
    return places[: len(keys)]


@kernel
def link(cells: np.ndarray, stored: np.ndarray, keys: np.ndarray, places: np.ndarray) -> None:
    """Adds distinct absent keys at `places`."""
    wrap, hashes = len(cells) - 1, _hashes(keys)
    for i in range(len(keys)):
        prefetch(cells, hashes[i + _AHEAD] & wrap)
        if keys[i, FEATURE] != 0:
            cell = hashes[i] & wrap
            while cells[cell] != 0:
                cell = (cell + 1) & wrap
            cells[cell] = hashes[i] & ~wrap | places[i] + 1
            for word in range(KEY_WORDS):
                stored[places[i], word] = keys[i, word]


@kernel
def unlink(cells: np.ndarray, stored: np.ndarray, places: np.ndarray) -> None:
    """Removes the keys at distinct places. Later cells move up into each gap, so no marker is left."""
    wrap = len(cells) - 1
    for place in places:
        gap = _hash(stored[place, LOW], stored[place, HIGH], stored[place, FEATURE]) & wrap
        while cells[gap] & wrap != place + 1:
            gap = (gap + 1) & wrap
        cell = (gap + 1) & wrap
        while cells[cell] != 0:
            other = (cells[cell] & wrap) - 1
            home = _hash(stored[other, LOW], stored[other, HIGH], stored[other, FEATURE])
            if (cell - home) & wrap >= (cell - gap) & wrap:
                cells[gap], gap = cells[cell], cell
            cell = (cell + 1) & wrap
        cells[gap] = 0


@kernel
def number_distinct(
    keys: np.ndarray, cells: np.ndarray, distinct: np.ndarray, counts: np.ndarray, positions: np.ndarray
) -> int:
    """Fills `distinct` and `counts` in order of first appearance, and returns how many keys there are.

    `cells` and `counts` come zeroed. `positions` gets each key's number, or -1 for no key.
    """
    wrap, hashes, total = len(cells) - 1, _hashes(keys), 0
    for i in range(len(keys)):
        prefetch(cells, hashes[i + _AHEAD] & wrap)
        low, high, feature = keys[i, LOW], keys[i, HIGH], keys[i, FEATURE]
        cell, at = hashes[i] & wrap, -1
        while feature != 0:
            at = cells[cell] - 1
            if at < 0:
                at, total = total, total + 1
                cells[cell] = total
                distinct[at, LOW], distinct[at, HIGH], distinct[at, FEATURE] = low, high, feature
            if distinct[at, LOW] == low and distinct[at, HIGH] == high and distinct[at, FEATURE] == feature:
                counts[at] += 1
                break
            cell = (cell + 1) & wrap
        positions[i] = at
    return total
