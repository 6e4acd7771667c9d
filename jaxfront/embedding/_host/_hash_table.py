"""The hash table that maps keys to their handles.

It is `cells`, a uint32 array whose length is a power of two, probed linearly. A cell is 0, or holds a key's
handle plus one in the bits that number the cells, and more of the key's hash in the others. So a probe reads
hardly any key but the right one. Keys are stored once, as the first words of `stored[handle]`.
"""

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch
from jaxfront.embedding._hashes import PROBE_AHEAD, hash_key, hash_keys
from jaxfront.pallas.cache._layout import FEATURE, HIGH, KEY_WORDS, LOW


@kernel
def find(cells: np.ndarray, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns each key's handle, or -1."""
    mask = len(cells) - 1
    hashes = hash_keys(keys)
    # The first pass guesses from the cells alone, so that the second knows what to load ahead.
    handles = np.zeros(len(keys) + PROBE_AHEAD, np.int64)
    for i in range(len(keys)):
        prefetch(cells, hashes[i + PROBE_AHEAD] & mask)
        cell = hashes[i] & mask
        while cells[cell] != 0 and (cells[cell] ^ hashes[i]) > mask:
            cell = (cell + 1) & mask
        handles[i] = (cells[cell] & mask) - 1 if keys[i, FEATURE] != 0 else -1
    for i in range(len(keys)):
        prefetch(stored, handles[i + PROBE_AHEAD] * stored.shape[1])
        prefetch(stored, (handles[i + PROBE_AHEAD] + 1) * stored.shape[1] - 1)
        handle = handles[i]
        cell = hashes[i] & mask
        while handle >= 0 and not (
            stored[handle, LOW] == keys[i, LOW]
            and stored[handle, HIGH] == keys[i, HIGH]
            and stored[handle, FEATURE] == keys[i, FEATURE]
        ):
            handle = (cells[cell] & mask) - 1
            cell = (cell + 1) & mask
        handles[i] = handle
    return handles[: len(keys)]


@kernel
def insert(cells: np.ndarray, stored: np.ndarray, keys: np.ndarray, handles: np.ndarray) -> None:
    """Adds distinct absent keys under `handles`."""
    mask = len(cells) - 1
    hashes = hash_keys(keys)
    for i in range(len(keys)):
        prefetch(cells, hashes[i + PROBE_AHEAD] & mask)
        if keys[i, FEATURE] != 0:
            cell = hashes[i] & mask
            while cells[cell] != 0:
                cell = (cell + 1) & mask
            cells[cell] = hashes[i] & ~mask | handles[i] + 1
            for word in range(KEY_WORDS):
                stored[handles[i], word] = keys[i, word]


@kernel
def remove(cells: np.ndarray, stored: np.ndarray, handles: np.ndarray) -> None:
    """Removes the keys of distinct handles. Later cells move up into each gap, so no tombstone is left."""
    mask = len(cells) - 1
    for handle in handles:
        gap = hash_key(stored[handle, LOW], stored[handle, HIGH], stored[handle, FEATURE]) & mask
        while cells[gap] & mask != handle + 1:
            gap = (gap + 1) & mask
        cell = (gap + 1) & mask
        while cells[cell] != 0:
            other = (cells[cell] & mask) - 1
            home = hash_key(stored[other, LOW], stored[other, HIGH], stored[other, FEATURE])
            if (cell - home) & mask >= (cell - gap) & mask:
                cells[gap] = cells[cell]
                gap = cell
            cell = (cell + 1) & mask
        cells[gap] = 0
