"""What the host knows of each key, and the kernels that keep it. A place of -1 is skipped."""

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch

# The tier that holds a key's record. A key that is still being counted for admission has none.
NOWHERE, CACHE, HOST, DISK = range(4)

ENTRY = np.dtype(
    [
        ("id", np.int64),
        ("feature", np.uint32),  # 0 in a free entry
        ("line", np.uint32),  # The record's number within its tier
        ("frequency", np.int64),
        ("version", np.int64),
        ("score", np.uint32),  # The policy's score, while the key is not cached
        ("tier", np.uint8),
        ("changed", np.bool_),  # Since the last checkpoint
        ("saved", np.bool_),  # The last checkpoint has this key.
    ],
    align=True,
)

_AHEAD = 24


@kernel
def add_uses(entries: np.ndarray, places: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(places)):
        prefetch(entries, places[min(i + _AHEAD, len(places) - 1)])
        if places[i] >= 0:
            entries[places[i]].frequency += counts[i]
            entries[places[i]].changed = True


@kernel
def set_versions(entries: np.ndarray, places: np.ndarray, version: int) -> None:
    for i in range(len(places)):
        prefetch(entries, places[min(i + _AHEAD, len(places) - 1)])
        if places[i] >= 0:
            entries[places[i]].version = version
            entries[places[i]].changed = True


@kernel
def locate(entries: np.ndarray, places: np.ndarray, lines: np.ndarray) -> None:
    """Sets `lines[tier, i]` to the line of the i-th key in the tier that holds it."""
    for i in range(len(places)):
        prefetch(entries, places[min(i + _AHEAD, len(places) - 1)])
        if places[i] >= 0:
            lines[entries[places[i]].tier, i] = entries[places[i]].line


@kernel
def trade(
    entries: np.ndarray, owners: np.ndarray, places: np.ndarray, slots: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Notes that host keys have swapped lines with the owners of `slots`, whose scores those were.

    Returns the places of the keys that left the cache, with -1 for a slot that was empty.
    """
    victims = np.empty(len(places), np.int64)
    for i in range(len(places)):
        victims[i], owners[slots[i]] = owners[slots[i]], places[i]
    for i in range(len(places)):
        prefetch(entries, victims[min(i + _AHEAD, len(victims) - 1)])
        arrival = entries[places[i]]
        if victims[i] >= 0:
            victim = entries[victims[i]]
            victim.tier, victim.line, victim.score = HOST, arrival.line, scores[i]
        arrival.tier, arrival.line = CACHE, slots[i]
    return victims
