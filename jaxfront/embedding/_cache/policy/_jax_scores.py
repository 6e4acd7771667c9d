"""`_scores.score_after` in JAX, bit for bit. It is elementwise, and uses only what Mosaic can lower."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.embedding._cache.policy._names import LFU, LRU
from jaxfront.embedding._cache.policy._scores import (
    EXP_LINEAR,
    EXP_SQUARE,
    FRACTION_BITS,
    FURTHEST_AHEAD,
    LOG_BOW,
    MOST_USES,
    ONE,
)
from jaxfront.pallas.cache._arithmetic import Scoring, since


def scoring(policy: int) -> Scoring:
    """A policy as the Pallas kernel takes it."""
    return Scoring(functools.partial(scores_after, policy), reads_scores=policy != LRU)


def _log2_one_plus(fraction: jax.Array) -> jax.Array:
    return fraction + ((fraction * (ONE - fraction) >> FRACTION_BITS) * LOG_BOW >> FRACTION_BITS)


def scores_after(policy: int, scores: jax.Array, counts: jax.Array, now: jax.Array | int) -> jax.Array:
    """Keys' scores after `counts` more uses. Before its first use, a key's score is 0."""
    if policy == LRU:
        return jnp.full_like(scores, now)
    if policy == LFU:
        return scores + jnp.minimum(counts, MOST_USES - scores)
    zeros = lax.clz(counts)
    mantissa = (counts << zeros >> (31 - FRACTION_BITS)) & (ONE - 1)
    fresh = (31 - zeros.astype(jnp.int32)) * ONE + _log2_one_plus(mantissa.astype(jnp.int32))
    old = since(scores, now)
    remembered = (scores != 0) & (old > -FURTHEST_AHEAD) & (old < FURTHEST_AHEAD)
    gap = jnp.abs(old - fresh)
    fraction = gap & (ONE - 1)
    slope = EXP_LINEAR - (EXP_SQUARE * fraction >> FRACTION_BITS)
    power = (ONE - (fraction * slope >> FRACTION_BITS)) >> jnp.minimum(gap >> FRACTION_BITS, 31)
    ahead = jnp.where(remembered, jnp.maximum(old, fresh) + _log2_one_plus(power), fresh)
    return now + ahead.astype(jnp.uint32)
