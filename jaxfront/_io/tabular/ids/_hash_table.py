"""A hash table that numbers byte strings by first appearance.

Arrow has none that outlives a call, so it would hash the known strings again for every block.

The table is `slots`, an int64 array whose length is a power of two, probed linearly. A slot is 0, or holds 31
bits of a string's hash above its number plus one. So a probe reads hardly any string but the right one, and
growing reads none.
"""

from typing import NamedTuple

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch

MOST_STRINGS = 1 << 30  # Twice as many slots are all that 31 bits of hash can address.
_AHEAD = 16  # How many strings ahead a kernel prefetches.
_NUMBER_BITS = (1 << 32) - 1


class Strings(NamedTuple):
    """Laid out as Arrow's: string i is `text[offsets[i] : offsets[i + 1]]`."""

    offsets: np.ndarray
    text: np.ndarray


class HashTable:
    """Has numbered `count` strings so far."""

    def __init__(self) -> None:
        self.count = 0
        self._known = Strings(np.zeros(1, np.int64), np.empty(0, np.uint8))
        self._slots = np.zeros(1, np.int64)

    @property
    def nbytes(self) -> int:
        """The memory that it has filled."""
        return 8 * self.count + int(self._known.offsets[self.count]) + self._slots.nbytes

    def known(self) -> Strings:
        """The strings, in the order of their numbers."""
        offsets = self._known.offsets[: self.count + 1]
        return Strings(offsets, self._known.text[: offsets[-1]])

    def number(self, strings: Strings, out: np.ndarray) -> None:
        """Writes each string's number to `out`, and remembers those that are new."""
        self._make_room(len(out), strings.offsets[-1] - strings.offsets[0])
        # Numba would compile the kernels again for the buffers that Arrow lets it write.
        strings.offsets.flags.writeable = strings.text.flags.writeable = False
        hashes = _hash(strings)
        guesses = _guess(self._slots, hashes)
        self.count = _number(strings, hashes, guesses, self._slots, self._known, self.count, out)

    def _make_room(self, strings: int, nbytes: int) -> None:
        if (least_slots := 2 * (self.count + strings)) > len(self._slots):
            larger = np.zeros(1 << (least_slots - 1).bit_length(), np.int64)
            _rehash(self._slots, larger)
            self._slots = larger
        offsets, text = self._known
        self._known = Strings(
            with_room(offsets, self.count + 1, strings), with_room(text, offsets[self.count], nbytes)
        )


def with_room(array: np.ndarray, used: int, more: int) -> np.ndarray:
    """`array`, or a longer one with the same start. Its end takes no memory until it is written."""
    if used + more <= len(array):
        return array
    longer = np.empty(2 * (used + more), array.dtype)
    longer[:used] = array[:used]
    return longer


@kernel
def _hash(strings: Strings) -> np.ndarray:
    """31 bits of FNV-1a, after a product that spreads its last byte upwards."""
    offsets, text = strings
    hashes = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(hashes)):
        word = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[i], offsets[i + 1]):
            word = (word ^ np.uint64(text[np.uint64(at)])) * np.uint64(0x100000001B3)
        hashes[i] = ((word ^ (word >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)
    return hashes


@kernel
def _guess(slots: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Each string's likely number, from the slots alone, or 0. It tells `_number` what to prefetch."""
    wrap = len(slots) - 1
    guesses = np.empty(len(hashes), np.int64)
    for i in range(len(hashes)):
        prefetch(slots, hashes[min(i + _AHEAD, len(hashes) - 1)] & wrap)
        slot = hashes[i] & wrap
        while slots[slot] != 0 and slots[slot] >> 32 != hashes[i]:
            slot = (slot + 1) & wrap
        guesses[i] = (slots[slot] & _NUMBER_BITS) - (slots[slot] != 0)
    return guesses


@kernel
def _number(
    strings: Strings,
    hashes: np.ndarray,
    guesses: np.ndarray,
    slots: np.ndarray,
    known: Strings,
    count: int,
    out: np.ndarray,
) -> int:
    """Fills `out`, appends the new strings to the `count` that are `known`, and returns the new count."""
    offsets, text = strings
    known_offsets, known_text = known
    wrap = len(slots) - 1
    for i in range(len(out)):
        if i + 2 * _AHEAD < len(out):
            prefetch(slots, hashes[i + _AHEAD] & wrap)
            prefetch(known_offsets, guesses[i + 2 * _AHEAD])
            prefetch(known_text, known_offsets[guesses[i + _AHEAD]])
            prefetch(known_text, known_offsets[guesses[i + _AHEAD]] + 32)
        start = offsets[i]
        length = offsets[i + 1] - start
        slot = hashes[i] & wrap
        while slots[slot] != 0:
            if slots[slot] >> 32 == hashes[i]:
                end = known_offsets[slots[slot] & _NUMBER_BITS]
                if end - known_offsets[(slots[slot] & _NUMBER_BITS) - 1] == length:
                    differences = 0
                    for at in range(length):
                        differences |= text[np.uint64(start + at)] ^ known_text[np.uint64(end - length + at)]
                    if differences == 0:
                        break
            slot = (slot + 1) & wrap
        if slots[slot] == 0:
            for at in range(length):
                known_text[known_offsets[count] + at] = text[start + at]
            known_offsets[count + 1] = known_offsets[count] + length
            count += 1
            slots[slot] = hashes[i] << 32 | count
        out[i] = (slots[slot] & _NUMBER_BITS) - 1
    return count


@kernel
def _rehash(old: np.ndarray, new: np.ndarray) -> None:
    """Enters every string of a table in a larger, empty one."""
    wrap = len(new) - 1
    for i in range(len(old)):
        if old[i] != 0:
            slot = (old[i] >> 32) & wrap
            while new[slot] != 0:
                slot = (slot + 1) & wrap
            new[slot] = old[i]
