"""Speeds DECAY's clock up while it loses to LRU.

A long memory wins where popularity is steady. Where the hot set moves, it keeps dead ids in the place of live
ones, and no fixed half-life suits both. So an LRU cache shadows a few buckets, and the hits by which it
leads are a debt. Each step of debt halves the half-life, which ages every score at once and soon makes
DECAY an LRU too. The debt is forgiven slowly, so DECAY tries its long memory again at a bounded cost.

This runs on the host for every implementation of the cache, which sees only the ticks.
"""

from typing import NamedTuple

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront.embedding._cache.cpu._kernels import evict, homes, lookup
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, LRU, PLANES, WAYS, Tick

_SHADOWED_BUCKETS = 16
# Debt is counted so that each key forgives 1: in the long run DECAY gives up at most one hit in 512.
_HIT = 512
# For each shadowed bucket: the debt that doubles the speed, and the most credit that a good spell earns.
_STEP, _MOST_CREDIT = 4 * _HIT, 16 * _HIT
_MOST_DOUBLINGS = 7
# Debt that even the top speed does not stop, as when cached keys are deleted, is not kept for long.
_MOST_DEBT = 64 * _HIT


class Pace(NamedTuple):
    """The shadow's directory, and the debt as `int64[1]`."""

    shadow: np.ndarray
    debt: np.ndarray


def new_pace(buckets: int) -> Pace:
    return Pace(np.zeros((PLANES, min(buckets, _SHADOWED_BUCKETS), WAYS), np.uint32), np.zeros(1, np.int64))


@kernel
def speed(debt: int, buckets: int) -> int:
    """How many requests each request counts for on the clock."""
    step = _STEP * min(buckets, _SHADOWED_BUCKETS)
    return 1 << min(max(-(-debt // step), 0), _MOST_DOUBLINGS)


@kernel
def compare_with_lru(pace: Pace, buckets: int, keys: np.ndarray, slots: np.ndarray, stamp: int) -> None:
    """Notes a lookup that gave `slots` in a cache of `buckets`. Keys that were not admitted are blank."""
    shadow, debt = pace
    shadowed, owed, count = shadow.shape[1], debt[0], 0
    picked = homes(keys, buckets)
    for i in range(len(keys)):
        if 0 <= picked[i] < shadowed:
            owed -= 1 + _HIT * (slots[i] >= 0)
            picked[count] = i
            count += 1
    if not count:
        return
    sample, stamps = np.empty((count, KEY_WORDS), np.uint32), np.empty(count, np.uint32)
    for i in range(count):
        stamps[i] = stamp
        for word in range(KEY_WORDS):
            sample[i, word] = keys[picked[i], word]
    tick, hits = Tick(stamp, stamp), 0
    found = lookup(shadow, sample, stamps, tick, np.int64(LRU))
    for i in range(count):
        if found[i] >= 0:
            hits += 1
            sample[i, FEATURE] = 0
    if hits < count:
        evict(shadow, sample, stamps, tick)
    debt[0] = min(max(owed + _HIT * hits, -_MOST_CREDIT * shadowed), _MOST_DEBT * shadowed)
