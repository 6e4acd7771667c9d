"""The cache's ops, in place on a C-contiguous directory. `jaxfront.pallas.cache._layout` defines them.

Each kernel takes its keys in order on one thread, so there is nothing to race.
"""

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch
from jaxfront.embedding._cache.cpu._bucket import (
    way_of_key,
    way_of_least_score,
    way_of_low_half,
    way_of_victim,
)
from jaxfront.embedding._cache.policy._scores import score_after
from jaxfront.embedding._hashes import mix32
from jaxfront.pallas.cache._layout import FEATURE, HIGH, KEY_WORDS, LOW, PLANES, SCORE, STAMP, WAYS, Tick

_AHEAD = 8  # How many keys ahead memory is asked for
_CACHE_LINE_WORDS = 16


@kernel
def buckets_of(keys: np.ndarray, buckets: int) -> np.ndarray:
    """Each key's bucket, or -1 for padding."""
    found = np.empty(len(keys), np.int64)
    words = keys.flat
    # With constant strides and no division, this loop is vectorised.
    for i in range(len(keys)):
        at = KEY_WORDS * i
        low, high, feature = words[at + LOW], words[at + HIGH], words[at + FEATURE]
        word = mix32(np.uint32(mix32(np.uint32(mix32(feature) ^ high)) ^ low))
        found[i] = np.int64(word) if feature != 0 else -1
    for i in range(len(keys)):
        home = found[i] & (buckets - 1)
        if buckets & (buckets - 1):  # It is no power of two.
            home = np.int64(np.uint32(found[i]) % np.uint32(buckets))
        found[i] = home | found[i] >> 63  # Padding stays -1.
    return found


# `find` and `evict` pass each key through three stages, `_AHEAD` keys apart, so that none waits for memory:
# ask for one plane of its bucket; guess a slot from it and ask for the slot's other planes; check the guess.


@kernel
def find(directory: np.ndarray, keys: np.ndarray) -> np.ndarray:
    n = len(keys)
    plane = directory.shape[1] * WAYS
    slots = buckets_of(keys, directory.shape[1])
    for i in range(n + min(n, _AHEAD)):
        if i + _AHEAD < n:
            for word in range(0, WAYS + 1, _CACHE_LINE_WORDS):
                prefetch(directory, LOW * plane + slots[i + _AHEAD] * WAYS + word)
        if i < n and slots[i] >= 0:
            way = way_of_low_half(directory, slots[i], keys[i, LOW])
            slot = slots[i] = slots[i] * WAYS + way | -(way // WAYS)  # -1 if no way matched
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
    plane = directory.shape[1] * WAYS
    slots = find(directory, keys)
    hits = np.empty(len(keys), np.int32)
    count = 0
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
    n = len(keys)
    plane = directory.shape[1] * WAYS
    stamp, now = np.uint32(tick.stamp), np.uint32(tick.now)
    slots = buckets_of(keys, directory.shape[1])
    victims = np.empty((n, KEY_WORDS + 1), np.uint32)
    for i in range(n + min(n, _AHEAD)):
        if i + _AHEAD < n:
            for word in range(0, WAYS + 1, _CACHE_LINE_WORDS):
                prefetch(directory, SCORE * plane + slots[i + _AHEAD] * WAYS + word)
        if i < n and slots[i] >= 0:
            guess = victims[i, 0] = way_of_least_score(directory, slots[i], now)
            for word in range(PLANES):
                prefetch(directory, word * plane + slots[i] * WAYS + guess)
        j = i - min(n, _AHEAD)
        if j < 0:
            continue
        bucket = slots[j]
        way = WAYS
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
            directory[SCORE, bucket, way] = scores[j]
            directory[STAMP, bucket, way] = stamp
    return slots, victims
