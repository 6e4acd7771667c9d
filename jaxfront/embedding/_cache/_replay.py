"""Replays a trace through caches of several sizes and policies."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxfront._core._memory import require_mapping
from jaxfront._jobs.replay._trace import Trace
from jaxfront._numba._threads import Team
from jaxfront._run._progress import progress
from jaxfront.embedding._cache import _replay_kernels as kernels
from jaxfront.embedding._cache._pace import new_pace
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, PLANES, POLICIES, WAYS, feature_tag

# The tag that a table gives to a bare array of ids, so that each id has the same bucket here as there.
_TAG = feature_tag("")
_DEFAULT_SIZES = 5
# Ctrl-C and the progress bar get their turn after about this many requests.
_STRETCH_REQUESTS = 1 << 18


@dataclasses.dataclass(frozen=True)
class Result:
    """What `Table.stats` would say. Like `optimal_hits`, it counts each batch's distinct ids."""

    cache_rows: int
    policy: str
    hits: int
    misses: int
    evictions: int
    optimal_hits: int

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses)

    @property
    def optimal_hit_rate(self) -> float:
        return self.optimal_hits / (self.hits + self.misses)


def default_sizes(ids: int) -> list[int]:
    """Powers of two, up to half of the ids."""
    largest = 1 << max(ids // 2, WAYS).bit_length() - 1
    return sorted({max(largest >> shift, WAYS) for shift in range(_DEFAULT_SIZES)})


def replay(trace: Trace, sizes: Sequence[int], policies: Sequence[str], batch_size: int) -> list[Result]:
    """One result for each size and, within it, each policy. Sizes are rounded up to whole buckets."""
    sizes = list(dict.fromkeys(-(-size // WAYS) * WAYS for size in sizes))
    caches = [(size, policy) for size in sizes for policy in dict.fromkeys(policies)]
    _check_memory([size for size, _ in caches], len(trace.ids))
    batch_size = min(batch_size, len(trace.requests))
    batches = _batches(trace, batch_size)
    keys = np.full((len(trace.ids), KEY_WORDS), _TAG, np.uint32)
    keys[:, :FEATURE] = trace.ids.view(np.uint32).reshape(-1, FEATURE)
    simulations = {cache: _simulation(cache[0], len(keys)) for cache in caches}
    steps, stretch = len(batches.starts) - 1, -(-_STRETCH_REQUESTS // batch_size)

    def advance(_: int, task: tuple[tuple[int, str], int]) -> None:
        cache, first = task
        stop = min(first + stretch, steps)
        kernels.advance(simulations[cache], POLICIES[cache[1]], keys, batches, first, stop, batch_size)

    team = Team()
    try:
        with progress("Replaying", total=steps, unit=" batches", delay=2) as bar:
            for first in range(0, steps, stretch):
                team.run(advance, [(cache, first) for cache in caches])
                bar.update(min(stretch, steps - first))
    finally:
        team.close()
    optima = _optima(batches, len(keys), sizes)
    results = []
    for (size, policy), simulation in simulations.items():
        hits, evictions = (int(simulation.tallies[tally]) for tally in (kernels.HITS, kernels.EVICTIONS))
        results.append(Result(size, policy, hits, len(batches.ids) - hits, evictions, optima[size]))
    return results


def _check_memory(sizes: Sequence[int], ids: int) -> None:
    nbytes = sum(4 * ((PLANES + 1) * size + ids) for size in sizes)
    require_mapping(
        nbytes,
        f"Simulating {len(sizes)} cache(s) of up to {max(sizes):,} rows",
        f"give fewer or smaller --cache_rows, as the trace has {ids:,} distinct ids",
    )


def _batches(trace: Trace, batch_size: int) -> kernels.Batches:
    count = len(trace.requests)
    starts = np.zeros(-(-count // batch_size) + 1, np.int32)
    ids, counts = np.zeros(count, np.int32), np.zeros(count, np.uint32)
    places = np.full(len(trace.ids), -1, np.int32)
    kernels.fill_batches(trace.requests, batch_size, places, kernels.Batches(ids, counts, starts))
    return kernels.Batches(ids[: starts[-1]], counts[: starts[-1]], starts)


def _simulation(cache_rows: int, ids: int) -> kernels.Simulation:
    return kernels.Simulation(
        np.zeros((PLANES, cache_rows // WAYS, WAYS), np.uint32),
        np.zeros(cache_rows, np.int32),
        np.zeros(ids, np.uint32),
        np.zeros(kernels.TALLIES, np.int64),
        new_pace(cache_rows // WAYS),
    )


def _optima(batches: kernels.Batches, ids: int, sizes: Sequence[int]) -> dict[int, int]:
    next_uses = np.empty_like(batches.ids)
    kernels.fill_next_uses(batches.ids, np.full(ids, len(next_uses), np.int32), next_uses)
    leaves = 1
    while 64 * leaves <= len(next_uses):
        leaves *= 64
    return {
        size: kernels.optimal_hits(next_uses, batches.starts, size, np.zeros(2 * leaves, np.int64))
        for size in sizes
    }
