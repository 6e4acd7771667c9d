"""Speeds DECAY's clock up while it loses to LRU.

A long memory wins where popularity is steady. Where the hot set moves, it keeps dead ids in the place of live
ones, and no fixed half-life suits both. So an LRU cache shadows a few buckets, and we count the hits by which
it leads. Each step of that lead halves the half-life, which ages every score at once and soon makes DECAY
nearly an LRU too. The lead leaks away slowly, so DECAY tries its long memory again at a bounded cost.
"""

from typing import NamedTuple

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront.embedding._cache.cpu._kernels import buckets_of, evict, lookup
from jaxfront.embedding._cache.policy._names import LRU
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, PLANES, WAYS, Tick

_SHADOWED_BUCKETS = 16
# One hit, in the lead's units. Each key leaks one, so in the long run DECAY gives up a hit in 512 at most.
_HIT = 512
_MOST_DOUBLINGS = 7

# These three are for each shadowed bucket.
_LEAD_PER_DOUBLING = 4 * _HIT
_LEAST_LEAD = -16 * _HIT
# A lead that even the top speed does not stop, as when cached keys are deleted, is not kept for long.
_MOST_LEAD = 64 * _HIT


class Shadow(NamedTuple):
    """The LRU cache's directory, and its lead as `int64[1]`."""

    directory: np.ndarray
    lead: np.ndarray


def new_shadow(buckets: int) -> Shadow:
    directory = np.zeros((PLANES, min(buckets, _SHADOWED_BUCKETS), WAYS), np.uint32)
    return Shadow(directory, np.zeros(1, np.int64))


@kernel
def clock_speed(lead: int, buckets: int) -> int:
    """How many requests each request counts for on the clock."""
    step = _LEAD_PER_DOUBLING * min(buckets, _SHADOWED_BUCKETS)
    return 1 << min(max(-(-lead // step), 0), _MOST_DOUBLINGS)


@kernel
def compare_with_lru(shadow: Shadow, buckets: int, keys: np.ndarray, slots: np.ndarray, stamp: int) -> None:
    """Notes a lookup that gave `slots` in a cache of `buckets`. Keys that were not admitted are blank."""
    directory, leads = shadow
    shadowed = directory.shape[1]
    lead = leads[0]

    picked = buckets_of(keys, buckets)  # It becomes the positions of the keys in shadowed buckets.
    count = 0
    for i in range(len(keys)):
        if 0 <= picked[i] < shadowed:
            lead -= 1 + _HIT * (slots[i] >= 0)
            picked[count] = i
            count += 1
    if not count:
        return

    sample = np.empty((count, KEY_WORDS), np.uint32)
    stamps = np.empty(count, np.uint32)
    for i in range(count):
        stamps[i] = stamp
        for word in range(KEY_WORDS):
            sample[i, word] = keys[picked[i], word]
    tick = Tick(stamp, stamp)
    # Numba would compile `lookup` once more for a literal policy.
    found = lookup(directory, sample, stamps, tick, np.int64(LRU))  # type: ignore[arg-type]
    hits = 0
    for i in range(count):
        if found[i] >= 0:
            hits += 1
            sample[i, FEATURE] = 0
    if hits < count:
        evict(directory, sample, stamps, tick)
    leads[0] = min(max(lead + _HIT * hits, _LEAST_LEAD * shadowed), _MOST_LEAD * shadowed)
