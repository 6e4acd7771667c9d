import functools
import itertools

import numpy as np
import optax
import pytest

from jaxfront import embedding
from jaxfront.embedding import POLICIES, replay
from jaxfront.embedding._cache.replay import _compare
from jaxfront.embedding._cache.replay._optimum import optimal_hits
from jaxfront.embedding._cache.replay._simulation import split_into_batches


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
    monkeypatch.setattr(_compare, "_ROUND_REQUESTS", 500)
    ids = skewed(count)
    table = embedding.Table(dim=1, cache_rows=cache_rows, optimizer=optax.sgd(1.0), policy=policy)
    for start in range(0, count, batch_size):
        table.lookup(ids[start : start + batch_size])
    (result,) = replay(ids, cache_rows=cache_rows, policy=policy, batch_size=batch_size)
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
        found = optimal_hits(
            split_into_batches(requests.ravel().astype(np.int32), 7, batch_size), 7, [cache_rows]
        )
        assert found == {cache_rows: best_by_search(batches, cache_rows)}


@pytest.mark.parametrize("count", [1, 63, 64, 65, 4095, 4096, 4097])
def test_a_loop_that_fits_misses_only_on_its_first_pass(count):
    (result,) = replay(np.arange(count) % 50, cache_rows=128, policy="lru")
    assert result.hits == result.optimal_hits == max(count - 50, 0)


def test_a_batch_may_be_longer_than_the_trace():
    (result,) = replay(np.arange(500) % 300, cache_rows=128, policy="decay", batch_size=10**30)
    assert (result.hits, result.misses, result.evictions) == (0, 300, 0)


def test_default_sizes_reach_half_of_the_ids():
    assert _compare.default_sizes(258_368) == [4096, 8192, 16_384, 32_768, 65_536]
    assert _compare.default_sizes(600) == [128, 256]
    assert _compare.default_sizes(1) == [128]


def test_a_dictionary_encoded_trace_gives_the_same_results_in_order_and_reports_every_batch(monkeypatch):
    monkeypatch.setattr(_compare, "_ROUND_REQUESTS", 500)
    vocabulary, numbers = skewed(4000)[:900], np.random.default_rng(0).integers(0, 300, 4000)
    vocabulary, done = np.array(list(dict.fromkeys(vocabulary))), []
    options = {"cache_rows": [200, 1, 256], "policy": ["lfu", "decay"], "batch_size": 7}
    results = replay(numbers, vocabulary=vocabulary, progress=done.append, **options)
    assert results == replay(vocabulary[numbers], **options)
    assert [(one.cache_rows, one.policy) for one in results] == [
        *itertools.product([256, 128], ["lfu", "decay"])
    ]
    assert done == [72] * 7 + [68]


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, r"ids has shape \(0,\)"),
        ([[1]], {}, r"ids has shape \(1, 1\)"),
        ([0.5], {}, "ids has type float64"),
        ([1], {"cache_rows": [128, 0]}, "cache_rows is 0"),
        ([1], {"cache_rows": []}, "cache_rows is empty"),
        ([1], {"cache_rows": 2**60}, "fewer or smaller cache_rows"),
        ([1], {"policy": "fifo"}, "policy is 'fifo'"),
        ([1], {"batch_size": 0}, "batch_size is 0"),
        ([2], {"vocabulary": [5, 6]}, "vocabulary has 2 ids"),
        ([-1], {"vocabulary": [5, 6]}, "ids run from -1"),
        ([0], {"vocabulary": [5, 6, 5]}, "holds 5 twice"),
    ],
)
def test_a_bad_argument_is_refused_by_name(ids, options, message):
    with pytest.raises(ValueError, match=message):
        replay(ids, **options)
