"""The cache's ops as pure XLA functions. `jaxfront.pallas.cache._layout` defines them.

Every scatter writes each slot at most once, so its result does not depend on the order of the writes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront._core._scatter import set_distinct
from jaxfront.embedding._cache.policy._jax_scores import scores_after
from jaxfront.pallas.cache._arithmetic import bucket_of, priorities
from jaxfront.pallas.cache._layout import (
    FEATURE,
    IN_USE_PRIORITY,
    KEY_WORDS,
    PLANES,
    SCORE,
    STAMP,
    WAYS,
    Tick,
)


def _bucket_and_way(directory: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A slot of -1 gets a bucket past the end, which is not written."""
    return jnp.where(slots < 0, directory.shape[1], slots // WAYS), slots % WAYS


def find(directory: jax.Array, keys: jax.Array) -> jax.Array:
    bucket = bucket_of(keys.T, directory.shape[1])
    matches = keys[:, FEATURE, None] != 0
    for plane in range(KEY_WORDS):
        matches &= directory[plane, bucket] == keys[:, plane, None]
    way = jnp.where(matches, jnp.arange(WAYS, dtype=jnp.int32)[None], -1).max(axis=1)
    return jnp.where(way < 0, -1, bucket * WAYS + way)


def lookup(
    directory: jax.Array, keys: jax.Array, counts: jax.Array, tick: Tick, policy: int
) -> tuple[jax.Array, jax.Array]:
    slots = find(directory, keys)
    bucket, way = _bucket_and_way(directory, slots)
    scores = scores_after(policy, directory[SCORE, bucket, way], counts, tick.now)
    directory = set_distinct(directory, (SCORE, bucket, way), scores)
    return set_distinct(directory, (STAMP, bucket, way), jnp.full_like(scores, tick.stamp)), slots


def _arrival_ranks(bucket: jax.Array) -> jax.Array:
    """For each key, how many keys before it share its bucket."""
    position = jnp.arange(len(bucket), dtype=jnp.int32)
    ordered, order = lax.sort_key_val(bucket, position, is_stable=True)
    run_start = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), position, 0))
    return set_distinct(jnp.zeros_like(position), (order,), position - run_start)


def _ways_by_priority(buckets: jax.Array, tick: Tick) -> tuple[jax.Array, jax.Array]:
    """Sorts the ways of `[PLANES, n, WAYS]` buckets into the order of eviction."""
    priority = priorities(buckets[FEATURE], buckets[SCORE], buckets[STAMP], tick)
    return lax.sort_key_val(priority, lax.broadcasted_iota(jnp.int32, priority.shape, 1), is_stable=True)


def choose_victims(directory: jax.Array, keys: jax.Array, tick: Tick) -> tuple[jax.Array, jax.Array]:
    """The half of `evict` that reads. A bucket's j-th key takes its j-th victim, as if taken in turn."""
    home = bucket_of(keys.T, directory.shape[1])
    is_key = keys[:, FEATURE] != 0
    rank = _arrival_ranks(jnp.where(is_key, home, -1))
    if directory.shape[1] <= len(keys):  # Sort every bucket, or each key's, whichever are fewer.
        ordered, ways = _ways_by_priority(directory, tick)
        row = home
    else:
        ordered, ways = _ways_by_priority(directory[:, home], tick)
        row = jnp.arange(len(keys))
    priority = ordered.at[row, rank].get(mode="fill", fill_value=IN_USE_PRIORITY)
    slots = jnp.where(is_key & (priority != IN_USE_PRIORITY), home * WAYS + ways[row, rank], -1)

    bucket, way = _bucket_and_way(directory, slots)
    return slots, directory.at[:STAMP, bucket, way].get(mode="fill", fill_value=0).T


def insert(
    directory: jax.Array, slots: jax.Array, keys: jax.Array, scores: jax.Array, tick: Tick
) -> jax.Array:
    """The half of `evict` that writes. In one program with the other, XLA would copy the directory."""
    bucket, way = _bucket_and_way(directory, slots[:, None])
    arrivals = jnp.column_stack([keys, scores, jnp.full_like(scores, tick.stamp)])
    return set_distinct(directory, (np.arange(PLANES)[None], bucket, way), arrivals)


def evict(
    directory: jax.Array, keys: jax.Array, scores: jax.Array, tick: Tick
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Both halves, to compare the kernel with. Returns the directory, the keys' slots, and the victims."""
    slots, victims = choose_victims(directory, keys, tick)
    return insert(directory, slots, keys, scores, tick), slots, victims
