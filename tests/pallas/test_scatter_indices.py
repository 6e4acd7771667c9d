"""What the libraries declare unique is unique. A CPU would forgive a false claim, and a GPU would race."""

import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxfront import embedding, kmeans
from jaxfront._core._scatter import set_distinct
from tests.jobs.generate.test_batcher import requests_of, serve


@pytest.fixture
def repeats(monkeypatch, unoptimised):
    """For each function that scatters, how many of its updates have shared an index with an earlier one."""
    scatter, counts = jax.lax.scatter, collections.Counter()

    def watched(array, indices, *arguments, **options):
        caller = sys._getframe(2).f_code.co_qualname.partition(".")[0]

        def count(indices):
            corners = np.reshape(indices, (-1, indices.shape[-1]))
            counts[caller] += len(corners) - len(np.unique(corners, axis=0))

        jax.debug.callback(count, indices)
        return scatter(array, indices, *arguments, **options)

    def read():
        jax.effects_barrier()
        return dict(counts)

    monkeypatch.setattr(jax.lax, "scatter", watched)
    jax.clear_caches()
    yield read
    jax.clear_caches()


def test_a_repeated_index_is_caught(repeats):
    def planted():
        return set_distinct(jnp.zeros(4), (np.array([1, -1, 1, -1, 9, 9]),), jnp.ones(6))

    jax.jit(planted)()
    assert list(repeats().values()) == [1]


def test_the_table_s(repeats):
    random = np.random.default_rng(0)
    table = embedding.Table(2, cache_rows=128, optimizer=optax.sgd(0.1), min_count=2, implementation="xla")
    gradient = jax.jit(lambda batch: jax.grad(lambda rows: (batch.pool(rows) ** 2).sum())(batch.rows))
    for ids in random.integers(0, 250, (4, 2, 200)):  # With repeats, and more than the cache holds.
        lengths = np.array([90, 0, 110])
        batches = [table.lookup(each, mask=each % 9 > 0, lengths=lengths) for each in ids]
        table.update(batches, list(map(gradient, batches)))
        table.delete(np.repeat(ids[1, :20], 2))
    assert table.stats.evictions > 20
    callers = "_with_columns", "lookup", "insert", "_arrival_ranks", "_add_in_order", "_add"
    assert repeats() == dict.fromkeys(callers, 0)


def test_kmeans_s(repeats):
    x = np.random.default_rng(0).integers(0, 3, (600, 1)).astype(np.float32)
    labels, _ = kmeans.assign(x, np.array([[0], [2], [0], [2]], np.float32), implementation="xla")
    np.testing.assert_array_equal(labels, x[:, 0] == 2)  # Each is a tie, and so in doubt.
    assert repeats() == {"entries_where": 0, "settle": 0}


def test_the_decoder_s(repeats):
    """Padding belongs to slot 0, and a prompt takes several pieces of one pass."""
    serve(requests_of((40, 2), (3, 3)), batch_size=2, prefill_chunk=128)
    assert repeats() == {"Layer": 0}
