"""The cache's ops, in place on a C-contiguous directory. `jaxfront.pallas.cache._layout` defines them.

Each kernel takes its keys in order on one thread, so there is nothing to race.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch
from jaxfront.embedding._cache.cpu._bucket import (
    way_of_key,
    way_of_least_score,
    way_of_low_half,
    way_of_victim,
)
from jaxfront.pallas.cache._layout import (
    DECAY,
    EXP_LINEAR,
    EXP_SQUARE,
    FEATURE,
    FRACTION_BITS,
    FURTHEST_AHEAD,
    HALF_LIFE_IN_CAPACITIES,
    HIGH,
    KEY_WORDS,
    LFU,
    LOG_BOW,
    LOW,
    LRU,
    MIX_FIRST,
    MIX_SECOND,
    MOST_USES,
    ONE,
    PLANES,
    SCORE,
    STAMP,
    WAYS,
    Tick,
)

# How many keys ahead memory is asked for, and the words in a cache line.
_AHEAD, _LINE = 8, 16


@kernel
def mix(word: np.uint32) -> np.uint32:
    word = np.uint32((word ^ (word >> np.uint32(16))) * np.uint32(MIX_FIRST))
    word = np.uint32((word ^ (word >> np.uint32(15))) * np.uint32(MIX_SECOND))
    return np.uint32(word ^ (word >> np.uint32(16)))


@kernel
def tick_at(policy: int, lookups: int, requests: int, cache_rows: int) -> Tick:
    """The time of lookup number `lookups`, by which `requests` ids have been asked for, its own included."""
    now = lookups if policy == LRU else 0
    if policy == DECAY:
        half_life = HALF_LIFE_IN_CAPACITIES * cache_rows
        now = requests // half_life * ONE + requests % half_life * ONE // half_life + 1
    return Tick(lookups % 2**32, now % 2**32)


@kernel
def _log2_one_plus(fraction: int) -> int:
    return fraction + ((fraction * (ONE - fraction) >> FRACTION_BITS) * LOG_BOW >> FRACTION_BITS)


@kernel
def score_after(policy: int, score: np.uint32, count: np.uint32, now: int) -> np.uint32:
    """A key's score after `count` more uses. Before its first use, its score is 0."""
    if policy == LRU:
        return np.uint32(now)
    if policy == LFU:
        return np.uint32(np.minimum(np.int64(score) + np.int64(count), MOST_USES))
    exponent = 63 - leading_zeros(np.int64(count) | 1)
    fresh = exponent * ONE + _log2_one_plus((np.int64(count) << FRACTION_BITS >> exponent) & (ONE - 1))
    old = np.int64(np.int32(np.int64(score) - now))
    if score == 0 or not -FURTHEST_AHEAD < old < FURTHEST_AHEAD:
        return np.uint32(now + fresh)
    gap = abs(old - fresh)
    fraction = gap & (ONE - 1)
    power = ONE - (fraction * (EXP_LINEAR - (EXP_SQUARE * fraction >> FRACTION_BITS)) >> FRACTION_BITS)
    return np.uint32(now + max(old, fresh) + _log2_one_plus(power >> min(gap >> FRACTION_BITS, 31)))


@kernel
def scores_after(policy: int, scores: np.ndarray, counts: np.ndarray, now: int) -> np.ndarray:
    after = np.empty(len(scores), np.uint32)
    for i in range(len(scores)):
        after[i] = score_after(policy, scores[i], counts[i], now)
    return after


@kernel
def homes(keys: np.ndarray, buckets: int) -> np.ndarray:
    """Each key's bucket, or -1 for padding."""
    found, words = np.empty(len(keys), np.int64), keys.flat
    # With constant strides and no division, this loop is vectorised.
    for i in range(len(keys)):
        at = KEY_WORDS * i
        low, high, feature = words[at + LOW], words[at + HIGH], words[at + FEATURE]
        word = mix(np.uint32(mix(np.uint32(mix(feature) ^ high)) ^ low))
        found[i] = np.int64(word) if feature != 0 else -1
    for i in range(len(keys)):
        home = found[i] & (buckets - 1)
        if buckets & (buckets - 1):
            home = np.int64(np.uint32(found[i]) % np.uint32(buckets))
        found[i] = home | found[i] >> 63
    return found


# `find` and `evict` pass each key through three stages, `_AHEAD` keys apart, so that none waits for memory:
# ask for one plane of its bucket; guess a slot from it and ask for the slot's other planes; check the guess.


@kernel
def find(directory: np.ndarray, keys: np.ndarray) -> np.ndarray:
    n, plane = len(keys), directory.shape[1] * WAYS
    slots = homes(keys, directory.shape[1])
    for i in range(n + min(n, _AHEAD)):
        if i + _AHEAD < n:
            for word in range(0, WAYS + 1, _LINE):
                prefetch(directory, LOW * plane + slots[i + _AHEAD] * WAYS + word)
        if i < n and slots[i] >= 0:
            way = way_of_low_half(directory, slots[i], keys[i, LOW])
            slot = slots[i] = slots[i] * WAYS + way | -(way // WAYS)
            prefetch(directory, HIGH * plane + slot)
            prefetch(directory, FEATURE * plane + slot)
        j = i - min(n, _AHEAD)
        if j >= 0 and slots[j] >= 0:
            bucket, way = slots[j] // WAYS, slots[j] % WAYS
            high, feature = keys[j, HIGH], keys[j, FEATURE]
            if directory[HIGH, bucket, way] != high or directory[FEATURE, bucket, way] != feature:
                way = way_of_key(directory, bucket, keys[j, LOW], high, feature)
                slots[j] = bucket * WAYS + way if way < WAYS else -1
    return slots


@kernel
def lookup(
    directory: np.ndarray, keys: np.ndarray, counts: np.ndarray, tick: Tick, policy: int
) -> np.ndarray:
    slots, plane = find(directory, keys), directory.shape[1] * WAYS
    hits, count = np.empty(len(keys), np.int32), 0
    for i in range(len(keys)):
        hits[count] = i
        count += slots[i] >= 0
    for at in range(count):
        ahead = slots[hits[min(at + 4 * _AHEAD, count - 1)]]
        prefetch(directory, SCORE * plane + ahead)
        prefetch(directory, STAMP * plane + ahead)
        i = hits[at]
        bucket, way = slots[i] // WAYS, slots[i] % WAYS
        directory[SCORE, bucket, way] = score_after(
            policy, directory[SCORE, bucket, way], counts[i], tick.now
        )
        directory[STAMP, bucket, way] = tick.stamp
    return slots


@kernel
def evict(
    directory: np.ndarray, keys: np.ndarray, scores: np.ndarray, tick: Tick
) -> tuple[np.ndarray, np.ndarray]:
    n, plane = len(keys), directory.shape[1] * WAYS
    stamp, now = np.uint32(tick.stamp), np.uint32(tick.now)
    slots = homes(keys, directory.shape[1])
    victims = np.empty((n, KEY_WORDS + 1), np.uint32)
    for i in range(n + min(n, _AHEAD)):
        if i + _AHEAD < n:
            for word in range(0, WAYS + 1, _LINE):
                prefetch(directory, SCORE * plane + slots[i + _AHEAD] * WAYS + word)
        if i < n and slots[i] >= 0:
            guess = victims[i, 0] = way_of_least_score(directory, slots[i], now)
            for word in range(PLANES):
                prefetch(directory, word * plane + slots[i] * WAYS + guess)
        j = i - min(n, _AHEAD)
        if j < 0:
            continue
        bucket, way = slots[j], WAYS
        if bucket >= 0:
            # The keys in between have only put slots in use, so a guess that is still idle is still right.
            way = int(victims[j, 0])
            if way == WAYS or directory[STAMP, bucket, way] == stamp:
                way = way_of_victim(directory, bucket, stamp, now)
        slots[j] = bucket * WAYS + way if way < WAYS else -1
        for word in range(KEY_WORDS + 1):
            victims[j, word] = directory[word, bucket, way] if way < WAYS else np.uint32(0)
        if way < WAYS:
            for word in range(KEY_WORDS):
                directory[word, bucket, way] = keys[j, word]
            directory[SCORE, bucket, way], directory[STAMP, bucket, way] = scores[j], stamp
    return slots, victims
