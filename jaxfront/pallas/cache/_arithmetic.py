"""The cache's hash, scores and priorities, for the kernels and the XLA reference alike.

All are elementwise and use only what Mosaic can lower. Nothing of Pallas is imported.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront.pallas.cache import _layout as layout
from jaxfront.pallas.cache._layout import FEATURE, FRACTION_BITS, HIGH, LOW, ONE, Tick


def _mix(word: jax.Array) -> jax.Array:
    word = (word ^ (word >> 16)) * np.uint32(layout.MIX_FIRST)
    word = (word ^ (word >> 15)) * np.uint32(layout.MIX_SECOND)
    return word ^ (word >> 16)


def bucket_of(words: Sequence[jax.Array] | jax.Array, buckets: int) -> jax.Array:
    """The buckets of keys, given as one array for each of their words."""
    word = _mix(_mix(_mix(words[FEATURE]) ^ words[HIGH]) ^ words[LOW])
    return lax.rem(word, np.uint32(buckets)).astype(jnp.int32)


def _log2_one_plus(fraction: jax.Array) -> jax.Array:
    return fraction + ((fraction * (ONE - fraction) >> FRACTION_BITS) * layout.LOG_BOW >> FRACTION_BITS)


def _since(scores: jax.Array, now: jax.Array | int) -> jax.Array:
    return lax.bitcast_convert_type(scores - now, jnp.int32)


def scores_after(policy: int, scores: jax.Array, counts: jax.Array, now: jax.Array | int) -> jax.Array:
    """Keys' scores after `counts` more uses. Before its first use, a key's score is 0."""
    if policy == layout.LRU:
        return jnp.full_like(scores, now)
    if policy == layout.LFU:
        return scores + jnp.minimum(counts, layout.MOST_USES - scores)
    zeros = lax.clz(counts)
    mantissa = (counts << zeros >> (31 - FRACTION_BITS)) & (ONE - 1)
    fresh = (31 - zeros.astype(jnp.int32)) * ONE + _log2_one_plus(mantissa.astype(jnp.int32))
    old = _since(scores, now)
    remembered = (scores != 0) & (old > -layout.FURTHEST_AHEAD) & (old < layout.FURTHEST_AHEAD)
    gap = jnp.abs(old - fresh)
    fraction = gap & (ONE - 1)
    slope = layout.EXP_LINEAR - (layout.EXP_SQUARE * fraction >> FRACTION_BITS)
    power = (ONE - (fraction * slope >> FRACTION_BITS)) >> jnp.minimum(gap >> FRACTION_BITS, 31)
    ahead = jnp.where(remembered, jnp.maximum(old, fresh) + _log2_one_plus(power), fresh)
    return now + ahead.astype(jnp.uint32)


def priorities(features: jax.Array, scores: jax.Array, stamps: jax.Array, tick: Tick) -> jax.Array:
    """Of slots with these words, the one with the least priority is evicted first."""
    priority = _since(scores, tick.now).clip(layout.EMPTY_PRIORITY + 1, layout.IN_USE_PRIORITY - 1)
    priority = jnp.where(stamps == tick.stamp, layout.IN_USE_PRIORITY, priority)
    return jnp.where(features == 0, layout.EMPTY_PRIORITY, priority)
