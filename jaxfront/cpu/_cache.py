"""The cache's ops, in place on a NumPy directory. `jaxfront._cache_layout` defines them.

Each kernel takes its keys in order on one thread, so there is nothing to race.
"""

import math

import numpy as np

from jaxfront._cache_layout import (
    EMPTY_PRIORITY,
    EXP_LINEAR,
    EXP_SQUARE,
    FEATURE,
    FRACTION_BITS,
    FURTHEST_AHEAD,
    HIGH,
    IN_USE_PRIORITY,
    KEY_WORDS,
    LFU,
    LOG_BOW,
    LOW,
    LRU,
    MIX_FIRST,
    MIX_SECOND,
    MOST_USES,
    ONE,
    SCORE,
    STAMP,
    WAYS,
    Tick,
)
from jaxfront.cpu._jit import kernel


@kernel
def mix(word: np.uint32) -> np.uint32:
    word = np.uint32((word ^ (word >> np.uint32(16))) * np.uint32(MIX_FIRST))
    word = np.uint32((word ^ (word >> np.uint32(15))) * np.uint32(MIX_SECOND))
    return np.uint32(word ^ (word >> np.uint32(16)))


@kernel
def _buckets(keys: np.ndarray, buckets: int) -> np.ndarray:
    homes = np.empty(len(keys), np.uint32)
    for i in range(len(keys)):
        word = mix(np.uint32(mix(np.uint32(mix(keys[i, FEATURE]) ^ keys[i, HIGH])) ^ keys[i, LOW]))
        homes[i] = word % np.uint32(buckets)
    return homes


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
    mantissa, exponent = math.frexp(float(count))
    fresh = (exponent - 1) * ONE + _log2_one_plus(np.int64(mantissa * 2 * ONE) - ONE)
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
def find(directory: np.ndarray, keys: np.ndarray) -> np.ndarray:
    slots = np.full(len(keys), -1, np.int64)
    homes = _buckets(keys, directory.shape[1])
    for i in range(len(keys)):
        if keys[i, FEATURE] == 0:
            continue
        bucket, low = homes[i], keys[i, LOW]
        # A vector pass over the low halves alone settles nearly every key, on a third of the memory.
        last = np.int32(-1)
        for way in range(WAYS):
            last = max(last, np.int32(way if directory[LOW, bucket, way] == low else -1))
        for way in range(last, -1, -1):
            if (
                directory[LOW, bucket, way] == low
                and directory[HIGH, bucket, way] == keys[i, HIGH]
                and directory[FEATURE, bucket, way] == keys[i, FEATURE]
            ):
                slots[i] = bucket * WAYS + way
                break
    return slots


@kernel
def lookup(
    directory: np.ndarray, keys: np.ndarray, counts: np.ndarray, tick: Tick, policy: int
) -> np.ndarray:
    slots = find(directory, keys)
    for i in range(len(keys)):
        if slots[i] >= 0:
            bucket, way = divmod(slots[i], WAYS)
            score = directory[SCORE, bucket, way]
            directory[SCORE, bucket, way] = score_after(policy, score, counts[i], tick.now)
            directory[STAMP, bucket, way] = tick.stamp
    return slots


@kernel
def evict(
    directory: np.ndarray, keys: np.ndarray, scores: np.ndarray, tick: Tick
) -> tuple[np.ndarray, np.ndarray]:
    slots = np.full(len(keys), -1, np.int64)
    victims = np.zeros((len(keys), KEY_WORDS + 1), np.uint32)
    homes = _buckets(keys, directory.shape[1])
    for i in range(len(keys)):
        if keys[i, FEATURE] == 0:
            continue
        bucket = homes[i]
        # The way rides in the low bits, so that one vector minimum finds the victim and breaks ties.
        least = IN_USE_PRIORITY * WAYS
        for way in range(WAYS):
            ahead = np.int32(directory[SCORE, bucket, way] - np.uint32(tick.now))
            priority = min(max(int(ahead), EMPTY_PRIORITY + 1), IN_USE_PRIORITY - 1)
            priority = IN_USE_PRIORITY if directory[STAMP, bucket, way] == tick.stamp else priority
            priority = EMPTY_PRIORITY if directory[FEATURE, bucket, way] == 0 else priority
            least = min(least, priority * WAYS + way)
        if least == IN_USE_PRIORITY * WAYS:
            continue
        way = least & (WAYS - 1)
        slots[i] = bucket * WAYS + way
        for plane in range(KEY_WORDS + 1):
            victims[i, plane] = directory[plane, bucket, way]
            directory[plane, bucket, way] = keys[i, plane] if plane < KEY_WORDS else scores[i]
        directory[STAMP, bucket, way] = tick.stamp
    return slots, victims
