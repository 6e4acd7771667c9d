"""The cache's `lookup` as a kernel. `jaxfront.pallas.cache._layout` defines it.

It is one launch, with no shared memory and no atomics, and updates scores and stamps in place.
"""

import functools

import jax
import jax.numpy as jnp

from jaxfront.pallas._mosaic import Ref
from jaxfront.pallas.cache._arithmetic import Scoring, bucket_of
from jaxfront.pallas.cache._lanes import Memory, across_ways, positions, ways
from jaxfront.pallas.cache._launch import check_arguments, launch
from jaxfront.pallas.cache._layout import FEATURE, HIGH, KEY_WORDS, LOW, SCORE, STAMP, WAYS, Tick


def _probe(
    memory: Memory, tick: Tick, keys: Ref, counts: Ref, directory: Ref, slots: Ref, *, scoring: Scoring
) -> None:
    """One block finds `KEYS` keys, and records their use.

    A key reads its bucket's 512 bytes of `LOW` in 16-byte loads, and the other planes only where that
    matched, so a miss costs 16 sectors and a hit 20. Nothing races: no block writes a key's planes, and
    since keys are distinct, only one group touches a slot's score and stamp.
    """
    position = positions()
    in_batch = position < keys.shape[0]
    key = memory.read(keys, (position, range(KEY_WORDS)), in_batch)
    (uses,) = memory.read(counts, (position,), in_batch)
    bucket = bucket_of(key, int(directory.shape[1]))

    matches = across_ways(key[FEATURE]) != 0
    for planes in range(LOW, HIGH), range(HIGH, KEY_WORDS):
        for plane, held in zip(planes, memory.load_ways(directory, planes, bucket, matches), strict=True):
            matches &= held == across_ways(key[plane])
    way = jnp.where(matches, ways(), -1).max(axis=1)
    is_hit = way >= 0

    (score,) = memory.load(directory, (SCORE, bucket, way), is_hit) if scoring.reads_scores else [uses]
    use = [scoring.after(score, uses, tick.now), jnp.full_like(score, tick.stamp)]
    memory.store(directory, (range(SCORE, STAMP + 1), bucket, way), use, is_hit)
    memory.store(slots, (position,), [jnp.where(is_hit, bucket * WAYS + way, -1)], in_batch)


def lookup(
    directory: jax.Array, keys: jax.Array, counts: jax.Array, tick: Tick, scoring: Scoring, *, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the directory, updated in place if it was donated, and the slots of the distinct `keys`."""
    check_arguments(directory, keys, counts)
    if not len(keys):
        return directory, jnp.zeros(0, jnp.int32)
    updated = jax.new_ref(directory)
    slots = launch(
        functools.partial(_probe, scoring=scoring),
        tick,
        (keys, counts, updated),
        name="cache_lookup",
        groups=len(keys),
        out_type=jax.ShapeDtypeStruct((len(keys),), jnp.int32),
        interpret=interpret,
    )
    return jax.freeze(updated), slots
