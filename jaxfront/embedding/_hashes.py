"""Integer hashes, for Numba kernels. Initial rows are made of the first two, so those must never change."""

import numpy as np

from jaxfront._core._splitmix import GOLDEN, finalise
from jaxfront._numba._jit import kernel
from jaxfront.pallas.cache._layout import FEATURE, HIGH, LOW, MIX_FIRST, MIX_SECOND

PROBE_AHEAD = 24
"""How many keys ahead a loop over a hash table asks for memory."""

mix64 = kernel(finalise)


@kernel
def mix32(word: np.uint32) -> np.uint32:
    word = np.uint32((word ^ (word >> np.uint32(16))) * np.uint32(MIX_FIRST))
    word = np.uint32((word ^ (word >> np.uint32(15))) * np.uint32(MIX_SECOND))
    return np.uint32(word ^ (word >> np.uint32(16)))


@kernel
def hash_key(low: np.uint32, high: np.uint32, feature: np.uint32) -> np.int64:
    """The low half of SplitMix64's result. The high half picks the key's shard."""
    word = np.uint64(high) << np.uint64(32) | np.uint64(low)
    return np.int64(np.uint32(mix64(word + np.uint64(feature) * GOLDEN)))


@kernel
def hash_keys(keys: np.ndarray) -> np.ndarray:
    """Each key's hash, and then `PROBE_AHEAD` zeros, so that a loop may look ahead."""
    hashes = np.zeros(len(keys) + PROBE_AHEAD, np.int64)
    for i in range(len(keys)):
        hashes[i] = hash_key(keys[i, LOW], keys[i, HIGH], keys[i, FEATURE])
    return hashes
