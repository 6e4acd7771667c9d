"""Belady's bound: the hits of a cache that knows the future.

The cache is the set of its ids' next uses, held as a 64-way tree of bits: a zeroed `int64[2 * leaves]`, with
`leaves` a power of 64 and `64 * leaves` above the number of uses. Bit b of word w says whether node
`64 * w + b` holds anything. Word 1 is the root, and node `64 * leaves + use` is a use.
"""

from collections.abc import Sequence

import numpy as np

from jaxfront._numba._internals import leading_zeros
from jaxfront._numba._jit import kernel
from jaxfront.embedding._cache.replay._simulation import Batches


def optimal_hits(batches: Batches, distinct: int, sizes: Sequence[int]) -> dict[int, int]:
    """For each size, the hits of a fully associative cache that keeps the ids that come again soonest.

    It must keep one id of each batch, as any cache does. For batches of one, that is Belady's rule.
    """
    never = len(batches.ids)
    next_uses = np.empty_like(batches.ids)
    _fill_next_uses(batches.ids, np.full(distinct, never, np.int32), next_uses)
    leaves = 1
    while 64 * leaves <= never:
        leaves *= 64
    return {
        size: _count_hits(next_uses, batches.starts, size, np.zeros(2 * leaves, np.int64)) for size in sizes
    }


@kernel
def _fill_next_uses(ids: np.ndarray, upcoming: np.ndarray, next_uses: np.ndarray) -> None:
    """Where each of `ids` comes again. `upcoming` is scratch, and starts with the value that means never."""
    for at in range(len(ids) - 1, -1, -1):
        next_uses[at] = upcoming[ids[at]]
        upcoming[ids[at]] = at


@kernel
def _count_hits(next_uses: np.ndarray, starts: np.ndarray, cache_rows: int, tree: np.ndarray) -> int:
    never = len(next_uses)
    base = 32 * len(tree)
    hits = held = 0
    for batch in range(len(starts) - 1):
        soonest = never
        for at in range(starts[batch], starts[batch + 1]):
            # A past use may stay in the tree, as it is never the furthest.
            is_hit = tree[(base + at) >> 6] >> (at & 63) & 1
            hits += is_hit
            held -= is_hit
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
