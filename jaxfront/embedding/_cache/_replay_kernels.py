"""Runs a trace through the cache's ops, as a table would, and through Belady's optimum.

A trace's distinct ids are numbered, and a batch is the distinct ids among some neighbouring requests.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from jaxfront._numba._jit import kernel
from jaxfront.embedding._cache._pace import Pace, compare_with_lru, speed
from jaxfront.embedding._cache.cpu._kernels import evict, lookup, score_after, tick_at
from jaxfront.pallas.cache._layout import DECAY, FEATURE, KEY_WORDS, SCORE, WAYS

HITS, EVICTIONS, _CLOCK = range(3)
TALLIES = 3


class Batches(NamedTuple):
    """Batch b is `ids[starts[b] : starts[b + 1]]`, in order of first appearance. `counts` has the repeats."""

    ids: np.ndarray
    counts: np.ndarray
    starts: np.ndarray


class Simulation(NamedTuple):
    """A cache without rows: its directory, each slot's id, each id's score while it is out, and tallies."""

    directory: np.ndarray
    occupants: np.ndarray
    scores: np.ndarray
    tallies: np.ndarray
    pace: Pace


@kernel
def fill_batches(requests: np.ndarray, batch_size: int, places: np.ndarray, batches: Batches) -> None:
    """Fills zeroed `batches`. `places` is scratch, and starts with -1 for each id."""
    ids, counts, starts = batches
    end = 0
    for batch in range(len(starts) - 1):
        for at in range(batch * batch_size, min((batch + 1) * batch_size, len(requests))):
            number = requests[at]
            if places[number] < starts[batch]:
                places[number], ids[end] = end, number
                end += 1
            counts[places[number]] += 1
        starts[batch + 1] = end


@kernel
def advance(
    simulation: Simulation, policy: int, keys: np.ndarray, batches: Batches, first: int, stop: int, most: int
) -> None:
    """Serves the batches from `first` to `stop`, none of which has over `most` ids. `keys` has each id's."""
    directory, occupants, scores, tallies, pace = simulation
    ids, counts, starts = batches
    asked, missed = np.empty((most, KEY_WORDS), np.uint32), np.empty(most, np.int32)
    new_scores, buckets = np.empty(most, np.uint32), directory.shape[1]
    for batch in range(first, stop):
        start, size = starts[batch], starts[batch + 1] - starts[batch]
        factor = speed(pace.debt[0], buckets)
        for i in range(size):
            tallies[_CLOCK] += factor * counts[start + i]
            for word in range(KEY_WORDS):
                asked[i, word] = keys[ids[start + i], word]
        tick = tick_at(policy, batch + 1, tallies[_CLOCK], buckets * WAYS)
        slots = lookup(directory, asked[:size], counts[start : start + size], tick, policy)
        if policy == DECAY:
            compare_with_lru(pace, buckets, asked[:size], slots, tick.stamp)
        misses = 0
        for i in range(size):
            if slots[i] < 0:
                number = missed[misses] = ids[start + i]
                scores[number] = score_after(policy, scores[number], counts[start + i], tick.now)
                new_scores[misses] = scores[number]
                for word in range(KEY_WORDS):
                    asked[misses, word] = asked[i, word]
                misses += 1
        tallies[HITS] += size - misses
        if misses:
            slots, victims = evict(directory, asked[:misses], new_scores, tick)
            for i in range(misses):
                if victims[i, FEATURE] != 0:
                    scores[occupants[slots[i]]] = victims[i, SCORE]
                    tallies[EVICTIONS] += 1
                if slots[i] >= 0:
                    occupants[slots[i]] = missed[i]


@kernel
def fill_next_uses(ids: np.ndarray, upcoming: np.ndarray, next_uses: np.ndarray) -> None:
    """Where each of `ids` comes again. `upcoming` is scratch, and starts with the value that means never."""
    for at in range(len(ids) - 1, -1, -1):
        next_uses[at], upcoming[ids[at]] = upcoming[ids[at]], at


@kernel
def optimal_hits(next_uses: np.ndarray, starts: np.ndarray, cache_rows: int, tree: np.ndarray) -> int:
    """The hits of a fully associative cache that, after each batch, keeps the ids that come again soonest.

    It must keep one id of the batch, as any cache does. For batches of one, that is Belady's rule.

    The cache is the set of its ids' next uses, held in `tree`: a zeroed `int64[2 * leaves]`, with `leaves`
    a power of 64 and `64 * leaves` above `len(next_uses)`. Bit b of word w says whether node `64 * w + b`
    holds anything. Word 1 is the root, and node `64 * leaves + use` is a use.
    """
    never, base = len(next_uses), 32 * len(tree)
    hits = held = 0
    for batch in range(len(starts) - 1):
        soonest = never
        for at in range(starts[batch], starts[batch + 1]):
            # A past use may stay in the tree, as it is never the furthest.
            is_hit = tree[(base + at) >> 6] >> (at & 63) & 1
            hits, held = hits + is_hit, held - is_hit
            soonest = min(soonest, next_uses[at])
        for at in range(starts[batch], starts[batch + 1]):
            if soonest < next_uses[at] < never:
                _add(tree, base + next_uses[at])
                held += 1
        while held >= cache_rows:
            _drop_greatest(tree)
            held -= 1
        if soonest < never:
            _add(tree, base + soonest)
            held += 1
    return hits


@kernel
def _add(tree: np.ndarray, node: int) -> None:
    while node > 1:
        tree[node >> 6] |= 1 << (node & 63)
        node >>= 6


@kernel
def _drop_greatest(tree: np.ndarray) -> None:
    node = 1
    while node < len(tree):
        node = 64 * node + 63 - leading_zeros(tree[node])
    while node > 1:
        tree[node >> 6] &= ~(1 << (node & 63))
        node = 1 if tree[node >> 6] else node >> 6
