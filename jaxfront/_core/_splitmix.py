"""SplitMix64 (Steele, Lea and Flood, 2014). Initial rows, shards and KMeans's draws depend on its bits."""

from typing import Any

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def finalise(word: Any) -> Any:
    """A bijection of uint64, for an array or, in a Numba kernel, for one word."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))
