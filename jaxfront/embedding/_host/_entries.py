"""What the index knows of each key, and the kernels that keep it. A handle of -1 is skipped."""

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch

# The tier that holds a key's record. A key that is still being counted for admission has none.
NOWHERE, CACHE, HOST, DISK = range(4)

ENTRY = np.dtype(
    [
        ("id", np.int64),
        ("feature", np.uint32),  # 0 in a free entry
        ("slot", np.uint32),  # The record's number within its tier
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
def add_uses(entries: np.ndarray, handles: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(handles)):
        prefetch(entries, handles[min(i + _AHEAD, len(handles) - 1)])
        if handles[i] >= 0:
            entries[handles[i]].frequency += counts[i]
            entries[handles[i]].changed = True


@kernel
def set_versions(entries: np.ndarray, handles: np.ndarray, version: int) -> None:
    for i in range(len(handles)):
        prefetch(entries, handles[min(i + _AHEAD, len(handles) - 1)])
        if handles[i] >= 0:
            entries[handles[i]].version = version
            entries[handles[i]].changed = True


@kernel
def locate(entries: np.ndarray, handles: np.ndarray, slots: np.ndarray) -> None:
    """Sets `slots[tier, i]` to the slot of the i-th key in the tier that holds it."""
    for i in range(len(handles)):
        prefetch(entries, handles[min(i + _AHEAD, len(handles) - 1)])
        if handles[i] >= 0:
            slots[entries[handles[i]].tier, i] = entries[handles[i]].slot


@kernel
def record_swaps(
    entries: np.ndarray, occupants: np.ndarray, handles: np.ndarray, slots: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Notes that host keys have swapped slots with the `occupants` of the cache's `slots`.

    `scores` are those of the victims. Returns the victims' handles, with -1 for a slot that was empty.
    """
    victims = np.empty(len(handles), np.int64)
    for i in range(len(handles)):
        victims[i] = occupants[slots[i]]
        occupants[slots[i]] = handles[i]
    for i in range(len(handles)):
        prefetch(entries, victims[min(i + _AHEAD, len(victims) - 1)])
        arrival = entries[handles[i]]
        if victims[i] >= 0:
            victim = entries[victims[i]]
            victim.tier = HOST
            victim.slot = arrival.slot
            victim.score = scores[i]
        arrival.tier = CACHE
        arrival.slot = slots[i]
    return victims
