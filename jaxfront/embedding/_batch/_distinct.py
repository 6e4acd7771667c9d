"""The distinct keys of a batch, padded to one of a few sizes."""

from typing import NamedTuple

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch
from jaxfront.embedding._hashes import PROBE_AHEAD, hash_keys
from jaxfront.pallas.cache._layout import FEATURE, HIGH, KEY_WORDS, LOW, WAYS

SMALL_BATCH = 8192
"""Up to this many ids, a batch is padded as if all were distinct, so that its shape never changes."""


class Distinct(NamedTuple):
    """Distinct keys in order of first appearance and how often each came, both padded with zeros."""

    keys: np.ndarray
    counts: np.ndarray
    positions: np.ndarray
    """Where each of the original keys went: past the end for one that was masked."""


def padded_size(distinct: int, *, total: int = 0) -> int:
    """The power of two to which so many keys are padded, if they are those of a batch of `total` ids.

    It depends on this batch alone. One that knew of earlier batches would change the shapes, and so the bits,
    after a resume.
    """
    return 1 << (max(WAYS, min(total, SMALL_BATCH), distinct) - 1).bit_length()


def deduplicate(keys: np.ndarray) -> Distinct:
    most = padded_size(len(keys))
    distinct = np.zeros((most, KEY_WORDS), np.uint32)
    counts = np.zeros(most, np.uint32)
    positions = np.empty(len(keys), np.int32)
    found = _number(keys, np.zeros(2 * most, np.uint32), distinct, counts, positions)
    size = padded_size(found, total=len(keys))
    positions[positions < 0] = size
    return Distinct(distinct[:size], counts[:size], positions)


@kernel
def _number(
    keys: np.ndarray, cells: np.ndarray, distinct: np.ndarray, counts: np.ndarray, positions: np.ndarray
) -> int:
    """Fills `distinct` and `counts` in order of first appearance, and returns how many keys there are.

    `cells` is a hash table of the keys' numbers plus one. It and `counts` come zeroed. `positions` gets each
    key's number, or -1 for no key.
    """
    mask = len(cells) - 1
    hashes = hash_keys(keys)
    total = 0
    for i in range(len(keys)):
        prefetch(cells, hashes[i + PROBE_AHEAD] & mask)
        low, high, feature = keys[i, LOW], keys[i, HIGH], keys[i, FEATURE]
        cell = hashes[i] & mask
        at = -1
        while feature != 0:
            at = cells[cell] - 1
            if at < 0:
                at = total
                total += 1
                cells[cell] = total
                distinct[at, LOW], distinct[at, HIGH], distinct[at, FEATURE] = low, high, feature
            if distinct[at, LOW] == low and distinct[at, HIGH] == high and distinct[at, FEATURE] == feature:
                counts[at] += 1
                break
            cell = (cell + 1) & mask
        positions[i] = at
    return total
