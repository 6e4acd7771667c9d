"""The cache's `evict` as a kernel. `jaxfront.pallas.cache._layout` defines it.

A stable sort first gathers each bucket's keys into a queue. A bucket then has one owner, which serves its
queue in order, so there are no locks or atomics, and the result never depends on timing.
"""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._scatter import set_distinct
from jaxfront.pallas._mosaic import Ref
from jaxfront.pallas.cache._arithmetic import bucket_of, priorities
from jaxfront.pallas.cache._lanes import Memory, across_ways, positions, ways
from jaxfront.pallas.cache._launch import check_arguments, launch
from jaxfront.pallas.cache._layout import FEATURE, IN_USE_PRIORITY, KEY_WORDS, PLANES, STAMP, WAYS, Tick

_Words = TypeVar("_Words")  # An array outside the kernel, and a ref inside


class _Misses(NamedTuple, Generic[_Words]):
    keys: _Words
    scores: _Words


class _Results(NamedTuple, Generic[_Words]):
    slots: _Words
    victims: _Words


class _Queues(NamedTuple, Generic[_Words]):
    """Queue `q` is the keys `order[starts[q] : starts[q + 1]]`. Empty queues come last."""

    starts: _Words
    order: _Words
    homes: _Words
    """The buckets of `keys[order]`."""


def _queues(keys: jax.Array, buckets: int) -> _Queues[jax.Array]:
    is_key = keys[:, FEATURE] != 0
    position = jnp.arange(len(keys), dtype=jnp.int32)
    homes, order = lax.sort_key_val(jnp.where(is_key, bucket_of(keys.T, buckets), buckets), position)
    is_first = (homes < buckets) & ((homes != jnp.roll(homes, 1)) | (position == 0))
    starts = jnp.full(min(len(keys), buckets) + 1, is_key.sum(), jnp.int32)
    queue = jnp.where(is_first, is_first.cumsum(dtype=jnp.int32) - 1, -1)
    return _Queues(set_distinct(starts, (queue,), position), order, homes)


def _serve(
    memory: Memory,
    tick: Tick,
    misses: _Misses[Ref],
    queues: _Queues[Ref],
    directory: Ref,
    results: _Results[Ref],
) -> None:
    """One block serves `KEYS` queues, a key of each in a turn, in at most 128 turns.

    A group reads its bucket's priorities once and keeps them in registers. Nothing races: no other group
    touches the bucket or its keys' results, a slot is taken at most once, and a store waits for the group's
    loads.
    """
    starts, order, homes = queues
    queue = positions()
    exists = queue < starts.shape[0] - 1
    (start,), (stop,) = (memory.read(starts, (queue + offset,), exists) for offset in (0, 1))
    (bucket,) = memory.read(homes, (start,), start < stop)
    length = jnp.minimum(stop - start, WAYS)
    is_open = across_ways(length) > 0
    features, held_scores, stamps = memory.load_ways(directory, range(FEATURE, PLANES), bucket, is_open)

    def take_turn(turn: jax.Array, priority: jax.Array) -> jax.Array:
        (position,) = memory.read(order, (start + turn,), turn < length)
        least = priority.min(axis=1)
        way = jnp.where(priority == across_ways(least), ways(), WAYS).min(axis=1)
        fits = (turn < length) & (least != IN_USE_PRIORITY)

        key = memory.read(misses.keys, (position, range(KEY_WORDS)), fits)
        (score,) = memory.read(misses.scores, (position,), fits)
        victim = memory.load(directory, (range(STAMP), bucket, way), fits)
        arrival = [*key, score, jnp.full_like(score, tick.stamp)]
        memory.store(directory, (range(PLANES), bucket, way), arrival, fits)
        memory.store(results.victims, (position, range(STAMP)), victim, fits)
        memory.store(results.slots, (position,), [bucket * WAYS + way], fits)
        return jnp.where(ways() == across_ways(way), IN_USE_PRIORITY, priority)

    lax.fori_loop(0, length.max(), take_turn, priorities(features, held_scores, stamps, tick))


def evict(
    directory: jax.Array, keys: jax.Array, scores: jax.Array, tick: Tick, *, interpret: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the directory, updated in place if it was donated, the keys' slots, and the victims."""
    check_arguments(directory, keys, scores)
    updated = jax.new_ref(directory)
    slots = jax.new_ref(jnp.full(len(keys), -1, jnp.int32))
    victims = jax.new_ref(jnp.zeros((len(keys), STAMP), jnp.uint32))
    if len(keys):
        queues = _queues(keys, directory.shape[1])
        operands = _Misses(keys, scores), queues, updated, _Results(slots, victims)
        launch(_serve, tick, operands, name="cache_evict", groups=len(queues.starts) - 1, interpret=interpret)
    return jax.freeze(updated), jax.freeze(slots), jax.freeze(victims)
