"""What time it is for each policy, and what a use does to a score.

LRU's score is the stamp of the last use, and LFU's the number of uses, up to `MOST_USES`. DECAY's is log2 of
the sum of 2**time over all uses, with time in half-lives, so it ages without being rewritten.
"""

import numpy as np

from jaxfront._numba._internals import leading_zeros
from jaxfront._numba._jit import kernel
from jaxfront.embedding._cache.policy._names import DECAY, LFU, LRU
from jaxfront.pallas.cache._layout import Tick

MOST_USES = 2**31 - 2

# At its longest, since `_shadow` shortens it. A longer one gains at small sizes and loses at large ones.
HALF_LIFE_IN_CAPACITIES = 4

# DECAY is in fixed point, so that every implementation gets the same bits. With f in [0, 1]:
# 2**-f is about 1 - f * (EXP_LINEAR - EXP_SQUARE * f), and log2(1 + f) about f + LOG_BOW * f * (1 - f).
FRACTION_BITS = 12
ONE = 1 << FRACTION_BITS
EXP_LINEAR, EXP_SQUARE, LOG_BOW = 2751, 703, 1420
# No real score is this far ahead of now: one that seems to be is so old that time has wrapped round.
FURTHEST_AHEAD = 64 * ONE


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
    # log2(2**old + 2**fresh) = max(old, fresh) + log2(1 + 2**-gap), with both counted from now.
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
