"""The cache's hash and priorities, for the kernels and the XLA reference alike.

All are elementwise and use only what Mosaic can lower. Nothing of Pallas is imported.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront.pallas.cache._layout import (
    EMPTY_PRIORITY,
    FEATURE,
    HIGH,
    IN_USE_PRIORITY,
    LOW,
    MIX_FIRST,
    MIX_SECOND,
    Tick,
)


class Scoring(NamedTuple):
    """All that a kernel knows of an eviction policy.

    Attributes:
        after: Maps keys' scores, their numbers of uses and `Tick.now` to their new scores.
        reads_scores: If false, `after` uses only the shape of the old scores, so they need not be loaded.
    """

    after: Callable[[jax.Array, jax.Array, jax.Array | int], jax.Array]
    reads_scores: bool


def _mix(word: jax.Array) -> jax.Array:
    word = (word ^ (word >> 16)) * np.uint32(MIX_FIRST)
    word = (word ^ (word >> 15)) * np.uint32(MIX_SECOND)
    return word ^ (word >> 16)


def bucket_of(words: Sequence[jax.Array] | jax.Array, buckets: int) -> jax.Array:
    """The buckets of keys, given as one array for each of their words."""
    word = _mix(_mix(_mix(words[FEATURE]) ^ words[HIGH]) ^ words[LOW])
    return lax.rem(word, np.uint32(buckets)).astype(jnp.int32)


def since(scores: jax.Array, now: jax.Array | int) -> jax.Array:
    """How far scores are ahead of `now`, even if either has wrapped round."""
    return lax.bitcast_convert_type(scores - now, jnp.int32)


def priorities(features: jax.Array, scores: jax.Array, stamps: jax.Array, tick: Tick) -> jax.Array:
    """Of slots with these words, the one with the least priority is evicted first."""
    priority = since(scores, tick.now).clip(EMPTY_PRIORITY + 1, IN_USE_PRIORITY - 1)
    priority = jnp.where(stamps == tick.stamp, IN_USE_PRIORITY, priority)
    return jnp.where(features == 0, EMPTY_PRIORITY, priority)
