"""A hash table that numbers byte strings by first appearance, and outlives the call that fills it.

Strings are laid out as Arrow's: number i is `text[offsets[i] : offsets[i + 1]]`. The table is `cells`, an
int64 array whose length is a power of two, probed linearly. A cell is 0, or holds 31 bits of a string's hash
above its number plus one. So a probe reads hardly any string but the right one, and growing reads none.
"""

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch

_AHEAD = 16
_LOW = (1 << 32) - 1


@kernel
def number_strings(
    offsets: np.ndarray,
    text: np.ndarray,
    cells: np.ndarray,
    known_offsets: np.ndarray,
    known_text: np.ndarray,
    known: int,
    numbers: np.ndarray,
) -> int:
    """Fills `numbers`, appends the unseen strings to the `known` ones, and returns how many are known then.

    The caller has made room for every string to be unseen.
    """
    total, wrap = len(numbers), len(cells) - 1
    hashes, guesses = np.empty(total, np.int64), np.empty(total, np.int64)
    for i in range(total):
        word = np.uint64(0xCBF29CE484222325)  # FNV-1a, and a product that spreads its last byte upwards.
        for at in range(offsets[i], offsets[i + 1]):
            word = (word ^ np.uint64(text[np.uint64(at)])) * np.uint64(0x100000001B3)
        hashes[i] = ((word ^ (word >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)
    # This pass guesses from the cells alone, so that the next knows what to load ahead.
    for i in range(total):
        prefetch(cells, hashes[min(i + _AHEAD, total - 1)] & wrap)
        cell = hashes[i] & wrap
        while cells[cell] != 0 and cells[cell] >> 32 != hashes[i]:
            cell = (cell + 1) & wrap
        guesses[i] = (cells[cell] & _LOW) - (cells[cell] != 0)
    for i in range(total):
        if i + 2 * _AHEAD < total:
            prefetch(cells, hashes[i + _AHEAD] & wrap)
            prefetch(known_offsets, guesses[i + 2 * _AHEAD])
            prefetch(known_text, known_offsets[guesses[i + _AHEAD]])
            prefetch(known_text, known_offsets[guesses[i + _AHEAD]] + 32)
        start, length, cell = offsets[i], offsets[i + 1] - offsets[i], hashes[i] & wrap
        while cells[cell] != 0:
            if cells[cell] >> 32 == hashes[i]:
                end = known_offsets[cells[cell] & _LOW]
                if end - known_offsets[(cells[cell] & _LOW) - 1] == length:
                    differences = 0
                    for at in range(length):
                        differences |= text[np.uint64(start + at)] ^ known_text[np.uint64(end - length + at)]
                    if differences == 0:
                        break
            cell = (cell + 1) & wrap
        if cells[cell] == 0:
            for at in range(length):
                known_text[known_offsets[known] + at] = text[start + at]
            known_offsets[known + 1] = known_offsets[known] + length
            known += 1
            cells[cell] = hashes[i] << 32 | known
        numbers[i] = (cells[cell] & _LOW) - 1
    return known


@kernel
def move_cells(old: np.ndarray, new: np.ndarray) -> None:
    """Enters every string of a table in a larger, empty one."""
    wrap = len(new) - 1
    for i in range(len(old)):
        if old[i] != 0:
            cell = (old[i] >> 32) & wrap
            while new[cell] != 0:
                cell = (cell + 1) & wrap
            new[cell] = old[i]
