import jax
import numpy as np
import optax
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from jaxfront import embedding
from jaxfront.io._interactions import Interactions
from jaxfront.models._recommender import Recommender
from jaxfront.runs import _ranking
from jaxfront.runs._pairs import Pairs, Sampler


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    users, items = (
        np.unique(ids, return_inverse=True)[1].astype(np.int32)
        for ids in (random.zipf(1.2, 4000) % 300, random.zipf(1.2, 4000) % 250)
    )
    return Interactions(
        users, items, *(pa.array(map(str, range(ids.max() + 1))) for ids in (users, items)), ""
    )


@pytest.fixture(scope="module")
def pairs(data):
    return Pairs.split(data, most_held_out=1000, seed=0)


def test_the_split_keeps_each_pair_once_and_trains_every_id(data, pairs):
    def of(numbers):
        return list(zip(pairs.users[numbers], pairs.items[numbers], strict=True))

    assert sorted(of(pairs.train) + of(pairs.held_out)) == sorted(
        set(zip(data.users, data.items, strict=True))
    )
    assert set(pairs.users[pairs.train]) == set(data.users)
    assert set(pairs.items[pairs.train]) == set(data.items)
    assert 0.08 < len(pairs.held_out) / len(pairs.users) <= 0.1


def test_each_pass_holds_every_training_pair_and_a_step_can_be_drawn_alone(pairs):
    n = len(pairs.train)
    sampler, fresh = (Sampler(pairs, batch_size=100, negatives=9, seed=3) for _ in range(2))
    examples = [sampler(step) for step in range(2 * n // 100 + 1)]
    drawn = [pair for example in examples for pair in zip(example.users, example.items[:100], strict=True)]
    expected = sorted(zip(pairs.users[pairs.train], pairs.items[pairs.train], strict=True))
    assert sorted(drawn[:n]) == sorted(drawn[n : 2 * n]) == expected
    assert drawn[:n] != drawn[n : 2 * n]
    for a, b in zip(fresh(n // 100), examples[n // 100], strict=True):
        np.testing.assert_array_equal(a, b)


def test_the_negatives_corrections_make_an_unbiased_sum_over_items(pairs):
    example = Sampler(pairs, batch_size=1, negatives=200_001, seed=0)(0)
    assert np.exp(-example.log_expected_draws).sum() == pytest.approx(len(pairs.item_counts), rel=0.01)


def test_auc_and_recall_match_a_ranking_of_each_pair(pairs, monkeypatch):
    monkeypatch.setattr(_ranking, "_BLOCK_ITEMS", 64)
    monkeypatch.setattr(_ranking, "_BLOCK_PAIRS", 50)
    table, model = embedding.Table(8, cache_rows=1, optimizer=optax.sgd(1.0), initializer=0.5), Recommender(8)
    kernel = np.random.default_rng(1).normal(size=(8, 8)).astype(np.float32)
    variables = jax.device_put(
        {"params": {"residual": {"kernel": kernel}, "popularity_weight": np.float32(2)}}
    )
    rows = table.read({"user": np.arange(pairs.users.max() + 1), "item": np.arange(pairs.items.max() + 1)})
    scores = rows["user"] @ (np.eye(8) + kernel) @ rows["item"].T + 2 * np.log(pairs.item_counts)

    popularity = np.broadcast_to(pairs.item_counts, scores.shape)
    for quality, matrix in zip(
        _ranking.evaluate(table, model, variables, pairs), (scores, popularity), strict=True
    ):
        aucs, recalls = [], []
        for user, item in zip(pairs.users[pairs.held_out], pairs.items[pairs.held_out], strict=True):
            contest = np.append(matrix[user, item], np.delete(matrix[user], pairs.items[pairs.users == user]))
            aucs.append(roc_auc_score(np.arange(len(contest)) == 0, contest))
            possible_ranks = np.flatnonzero(np.sort(contest)[::-1] == contest[0])
            recalls.append(np.mean(possible_ranks < 20))
        assert quality == pytest.approx((np.mean(aucs), np.mean(recalls)), abs=1e-4)
