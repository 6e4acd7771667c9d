import numpy as np
import optax

from experiments.hit_rates import zipf
from jaxfront import embedding


def hit_rate(ids, policy, **options):
    table = embedding.Table(dim=1, cache_rows=512, optimizer=optax.sgd(1.0), policy=policy, **options)
    for batch in ids.reshape(-1, 128):
        table.lookup(batch)
    return table.stats.hit_rate


def hit_rates(ids, batch_size):
    return {one.policy: one.hit_rate for one in embedding.replay(ids, cache_rows=512, batch_size=batch_size)}


def steady(count):
    return zipf(np.random.default_rng(0), 1.05, 20_000, count)


def moving(count):
    return np.random.default_rng(0).integers(0, 400, count) + (np.arange(count) // 5000 + 1 << 32)


def test_a_table_follows_a_moving_hot_set_as_replay_does():
    ids = moving(64_000)
    rates = hit_rates(ids, 128)
    assert hit_rate(ids, "decay") == rates["decay"] > rates["lru"] - 0.01


def test_ids_that_wait_for_admission_are_not_held_against_decay():
    ids = steady(64_000)
    assert hit_rate(ids, "decay", min_count=3) > hit_rate(ids, "lru", min_count=3) + 0.02


def test_the_long_memory_returns_when_the_hot_set_settles():
    alone, after = (hit_rates(np.concatenate([moving(count), steady(400_000)]), 1) for count in (0, 100_000))
    assert 500 * (after["decay"] - after["lru"]) > 0.8 * 400 * (alone["decay"] - alone["lru"]) > 0
