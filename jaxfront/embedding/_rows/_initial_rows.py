"""Initial embedding rows from an integer hash, so that they are the same on every machine and version.

Checkpoints rely on these exact values for the ids that they have not seen.
"""

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront.embedding._cache.cpu._kernels import mix
from jaxfront.embedding._host._hash_table import scramble
from jaxfront.pallas.cache._layout import FEATURE, HIGH, LOW

# The mean and the standard deviation of a sum of four uniform 16-bit integers.
_MEAN = 2 * (2**16 - 1)
_DEVIATION = ((2**32 - 1) / 3) ** 0.5


@kernel
def key_seeds(keys: np.ndarray, seed: np.uint64) -> np.ndarray:
    """Returns uint32 `[n, 2]`: 64 bits for each key, distinct for the ids of one feature."""
    seeds = np.empty((len(keys), 2), np.uint32)
    for i in range(len(keys)):
        salt = scramble(scramble(seed) + np.uint64(keys[i, FEATURE]))
        word = scramble(salt + scramble(np.uint64(keys[i, HIGH]) << np.uint64(32) | np.uint64(keys[i, LOW])))
        seeds[i, 0], seeds[i, 1] = word, word >> np.uint64(32)
    return seeds


@kernel
def bell_rows(seeds: np.ndarray, dim: int, deviation: float) -> np.ndarray:
    """Returns float32 `[n, dim]`, nearly normal: each value is a scaled sum of four uniform integers.

    The one rounding is that of a single product, which no library or instruction set can change.
    """
    rows = np.empty((len(seeds), dim), np.float32)
    scale = np.float32(deviation / _DEVIATION)
    for i in range(len(seeds)):
        start, salt = seeds[i, 0], seeds[i, 1]
        for column in range(dim):
            first = mix(np.uint32(mix(np.uint32(start + 2 * column)) ^ salt))
            second = mix(np.uint32(mix(np.uint32(start + 2 * column + 1)) ^ salt))
            total = (first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16)
            rows[i, column] = np.float32(np.int32(total - _MEAN)) * scale
    return rows
