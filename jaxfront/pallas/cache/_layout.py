"""The embedding cache's layout, which every implementation of its ops shares.

Everything is uint32, so that it crosses to a device without `jax_enable_x64`.

- **Keys** are `[n, 3]`: the id's `LOW` and `HIGH` halves and the `FEATURE`'s tag. Tag 0 is no key:
  padding in a batch, or an empty slot, whose other planes are zero too.
- **The directory** is `[PLANES, buckets, WAYS]`: each slot's key, its `SCORE`, and the `STAMP` of the last
  lookup that used it. A bucket of one plane is one GPU register vector. A key may live only in bucket
  `mix(mix(mix(tag) ^ high) ^ low) % buckets`, and slot `bucket * WAYS + way` indexes the records.
- **A record** is `[width]` words that move between the tiers as one: the row, and then its optimizer state.

The ops:

- `find` gives each key's slot, or -1.
- `lookup` does too, and for each hit stamps the slot and adds the key's uses to its score.
- `evict` takes absent keys in order. Each gets the slot of its bucket with the least priority,
  `int32(score - now)`: an empty slot before any other, the lowest way among equals, and never one that has
  this lookup's stamp. It returns the slots (-1 where there was no room) and what they held, as `[n, 4]`
  keys and scores (zeros where nothing left).

Scores and stamps may wrap round. They steer only which rows are cached, never a result.
"""

import hashlib
from typing import NamedTuple

WAYS = 128

LOW, HIGH, FEATURE, SCORE, STAMP = range(5)
KEY_WORDS = 3
PLANES = 5

# `mix` is Wellons's lowbias32: xor-shift by 16, multiply, xor-shift by 15, multiply, xor-shift by 16.
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B

EMPTY_PRIORITY, IN_USE_PRIORITY = -(2**31), 2**31 - 1

# LRU's score is the stamp of the last use, and LFU's the number of uses, up to MOST_USES. DECAY's is
# log2 of the sum of 2**time over all uses, with time in half-lives, so it ages without being rewritten.
LRU, LFU, DECAY = range(3)
POLICIES = {"lru": LRU, "lfu": LFU, "decay": DECAY}
MOST_USES = 2**31 - 2
# At its longest: the table shortens it while it loses to LRU.
# A longer one gains at small sizes and loses at large ones.
HALF_LIFE_IN_CAPACITIES = 4

# DECAY is in fixed point, so that every implementation gets the same bits. With f in [0, 1]:
# 2**-f is about 1 - f * (EXP_LINEAR - EXP_SQUARE * f), and log2(1 + f) about f + LOG_BOW * f * (1 - f).
FRACTION_BITS = 12
ONE = 1 << FRACTION_BITS
EXP_LINEAR, EXP_SQUARE, LOG_BOW = 2751, 703, 1420
# No real score is this far ahead of now: one that seems to be is so old that time has wrapped round.
FURTHEST_AHEAD = 64 * ONE


def feature_tag(name: str) -> int:
    """A hash of the name, so that it needs no agreement between tables. It is never 0."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little") or 1


class Tick(NamedTuple):
    """When a lookup happens. Both fields are below 2**32."""

    stamp: int
    """The number of the lookup."""
    now: int
    """The policy's time: the stamp under LRU, 0 under LFU, and fixed-point half-lives under DECAY."""
