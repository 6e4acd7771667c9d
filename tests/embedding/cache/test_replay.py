import functools
import itertools

import numpy as np
import optax
import pytest

from jaxfront import embedding
from jaxfront._jobs.replay._trace import Trace
from jaxfront.embedding._cache import _replay
from jaxfront.embedding._cache._replay import default_sizes, replay
from jaxfront.embedding._cache._replay_kernels import optimal_hits
from jaxfront.pallas.cache._layout import POLICIES, WAYS


def skewed(count):
    """Ids of both signs and both halves, whose hot set moves half way."""
    random = np.random.default_rng(0)
    pool = random.integers(-(2**63), 2**63, 3000)
    pool[:3] = 0, -1, 1 << 32
    return pool[(random.zipf(1.05, count) + 700 * (np.arange(count) > count // 2)) % len(pool)]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("batch_size", "cache_rows", "count"), [(1, 100, 700), (37, 384, 4000), (900, 256, 20_000)]
)
def test_replay_counts_what_a_table_counts(monkeypatch, policy, batch_size, cache_rows, count):
    monkeypatch.setattr(_replay, "_STRETCH_REQUESTS", 500)
    ids = skewed(count)
    table = embedding.Table(dim=1, cache_rows=cache_rows, optimizer=optax.sgd(1.0), policy=policy)
    for start in range(0, count, batch_size):
        table.lookup(ids[start : start + batch_size])
    (result,) = replay(Trace.of(ids), [cache_rows], [policy], batch_size)
    stats = table.stats
    assert (result.hits, result.misses, result.evictions) == (stats.hits, stats.misses, stats.evictions)
    assert result.hit_rate == stats.hit_rate
    assert 0 < result.hits < result.optimal_hits
    assert result.evictions > 100


def best_by_search(batches, cache_rows):
    """Tries every choice of what to keep, among those that keep one of the batch."""

    @functools.cache
    def best(step, held):
        if step == len(batches):
            return 0
        batch, choice = set(batches[step]), held | set(batches[step])
        kept = map(frozenset, itertools.combinations(choice, min(cache_rows, len(choice))))
        return len(held & batch) + max(best(step + 1, after) for after in kept if after & batch)

    return best(0, frozenset())


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_the_optimum_is_that_of_an_exhaustive_search(batch_size):
    random = np.random.default_rng(batch_size)
    for cache_rows in [1, 2, 3] * 8:
        requests = random.integers(0, 7, (random.integers(1, 100 // batch_size), batch_size))
        batches = [list(dict.fromkeys(batch)) for batch in requests.tolist()]
        ids = [*itertools.chain(*batches)]
        next_uses = np.array([[*ids, x].index(x, at + 1) for at, x in enumerate(ids)], np.int32)
        starts = np.cumsum([0, *map(len, batches)], dtype=np.int32)
        found = optimal_hits(next_uses, starts, cache_rows, np.zeros(128, np.int64))
        assert found == best_by_search(batches, cache_rows)


@pytest.mark.parametrize("count", [1, 63, 64, 65, 4095, 4096, 4097])
def test_a_loop_that_fits_misses_only_on_its_first_pass(count):
    (result,) = replay(Trace.of(np.arange(count) % 50), [WAYS], ["lru"], 1)
    assert result.hits == result.optimal_hits == max(count - 50, 0)


def test_a_batch_may_be_longer_than_the_trace():
    (result,) = replay(Trace.of(np.arange(500) % 300), [WAYS], ["decay"], 10**30)
    assert (result.hits, result.misses, result.evictions) == (0, 300, 0)


def test_default_sizes_reach_half_of_the_ids():
    assert default_sizes(258_368) == [4096, 8192, 16_384, 32_768, 65_536]
    assert default_sizes(600) == [128, 256]
    assert default_sizes(1) == [128]
