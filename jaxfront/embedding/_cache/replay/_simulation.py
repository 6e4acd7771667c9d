"""Runs a trace through the cache's ops and its policy, as a table would.

A trace's distinct ids are numbered, and a batch is the distinct ids among some neighbouring requests.
"""

from typing import NamedTuple

import numpy as np

from jaxfront._numba._jit import kernel
from jaxfront.embedding._cache.cpu._kernels import evict, lookup
from jaxfront.embedding._cache.policy._names import DECAY
from jaxfront.embedding._cache.policy._scores import score_after, tick_at
from jaxfront.embedding._cache.policy._shadow import Shadow, clock_speed, compare_with_lru, new_shadow
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, PLANES, SCORE, WAYS

HITS, EVICTIONS, _REQUESTS = range(3)


class Batches(NamedTuple):
    """Batch b is `ids[starts[b] : starts[b + 1]]`, in order of first appearance among `size` requests."""

    ids: np.ndarray
    counts: np.ndarray
    starts: np.ndarray
    size: int


class Simulation(NamedTuple):
    """A cache without rows.

    Attributes:
        occupants: The id in each slot.
        scores: Each id's score while it is not cached.
        counters: `HITS`, `EVICTIONS`, and the requests on the policy's clock.
    """

    policy: int
    directory: np.ndarray
    occupants: np.ndarray
    scores: np.ndarray
    counters: np.ndarray
    shadow: Shadow


def simulation_nbytes(cache_rows: int, distinct: int) -> int:
    return 4 * ((PLANES + 1) * cache_rows + distinct)


def empty_simulation(cache_rows: int, distinct: int, policy: int) -> Simulation:
    buckets = cache_rows // WAYS
    return Simulation(
        policy=policy,
        directory=np.zeros((PLANES, buckets, WAYS), np.uint32),
        occupants=np.zeros(cache_rows, np.int32),
        scores=np.zeros(distinct, np.uint32),
        counters=np.zeros(3, np.int64),
        shadow=new_shadow(buckets),
    )


def split_into_batches(requests: np.ndarray, distinct: int, size: int) -> Batches:
    """`requests` are numbers below `distinct`."""
    ids = np.zeros(len(requests), np.int32)
    counts = np.zeros(len(requests), np.uint32)
    starts = np.zeros(-(-len(requests) // size) + 1, np.int32)
    _fill_batches(requests, np.full(distinct, -1, np.int32), Batches(ids, counts, starts, size))
    return Batches(ids[: starts[-1]], counts[: starts[-1]], starts, size)


@kernel
def _fill_batches(requests: np.ndarray, last_seen: np.ndarray, batches: Batches) -> None:
    """Fills zeroed `batches`. `last_seen` is scratch, and starts with -1 for each id."""
    ids, counts, starts, size = batches
    end = 0
    for batch in range(len(starts) - 1):
        for at in range(batch * size, min((batch + 1) * size, len(requests))):
            number = requests[at]
            if last_seen[number] < starts[batch]:
                last_seen[number] = end
                ids[end] = number
                end += 1
            counts[last_seen[number]] += 1
        starts[batch + 1] = end


@kernel
def advance(simulation: Simulation, keys: np.ndarray, batches: Batches, first: int, stop: int) -> None:
    """Serves the batches from `first` to `stop`. `keys` has each id's."""
    policy, directory, occupants, scores, counters, shadow = simulation
    ids, counts, starts, most = batches
    buckets = directory.shape[1]
    asked = np.empty((most, KEY_WORDS), np.uint32)
    missed = np.empty(most, np.int32)
    new_scores = np.empty(most, np.uint32)
    for batch in range(first, stop):
        start = starts[batch]
        size = starts[batch + 1] - start
        speed = clock_speed(shadow.lead[0], buckets)
        for i in range(size):
            counters[_REQUESTS] += speed * counts[start + i]
            for word in range(KEY_WORDS):
                asked[i, word] = keys[ids[start + i], word]
        tick = tick_at(policy, batch + 1, counters[_REQUESTS], buckets * WAYS)
        slots = lookup(directory, asked[:size], counts[start : start + size], tick, policy)
        if policy == DECAY:
            compare_with_lru(shadow, buckets, asked[:size], slots, tick.stamp)

        misses = 0  # They move to the front of `asked`.
        for i in range(size):
            if slots[i] < 0:
                number = missed[misses] = ids[start + i]
                scores[number] = score_after(policy, scores[number], counts[start + i], tick.now)
                new_scores[misses] = scores[number]
                for word in range(KEY_WORDS):
                    asked[misses, word] = asked[i, word]
                misses += 1
        counters[HITS] += size - misses

        if misses:
            slots, victims = evict(directory, asked[:misses], new_scores, tick)
            for i in range(misses):
                if victims[i, FEATURE] != 0:
                    scores[occupants[slots[i]]] = victims[i, SCORE]
                    counters[EVICTIONS] += 1
                if slots[i] >= 0:
                    occupants[slots[i]] = missed[i]
