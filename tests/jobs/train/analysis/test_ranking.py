import jax
import numpy as np
import optax
import pyarrow as pa
import pytest
from scipy.stats import rankdata

from jaxfront import embedding
from jaxfront._jobs.train._memory import expected_rows
from jaxfront._jobs.train._model import Recommender
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.analysis import _ranking
from jaxfront._jobs.train.input._interactions import Interactions
from jaxfront._jobs.train.input._pairs import Pairs, Sampler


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


@pytest.fixture(scope="module")
def plain(data):
    """The split with nothing spared: every distinct pair, and the numbers of those to train on."""
    listed = np.array(sorted(set(zip(data.users, data.items, strict=True))))
    drawn = np.random.default_rng([0, 1, 0]).choice(len(listed), len(listed) // 10, replace=False)
    users, items = map(set, np.delete(listed, drawn, axis=0).T)
    held_out = sorted(n for n in drawn if listed[n, 0] in users and listed[n, 1] in items)
    assert 0 < len(held_out) < len(drawn)
    return listed, np.delete(np.arange(len(listed)), held_out), held_out


def test_the_split_keeps_each_pair_once_and_trains_every_id(data, pairs, plain):
    listed, train, held_out = plain
    assert np.c_[pairs.users_of(np.arange(len(pairs.items))), pairs.items].tolist() == listed.tolist()
    assert (pairs.held_out.tolist(), pairs.train_total) == (held_out, len(train))
    assert [set(ids) for ids in listed[train].T] == [set(data.users), set(data.items)]
    assert pairs.item_counts.tolist() == np.bincount(listed[train, 1]).tolist()
    assert 0.08 < len(held_out) / len(listed) <= 0.1


def test_each_pass_holds_every_training_pair_and_a_step_can_be_drawn_alone(pairs, plain):
    """The streams are spelled out, since stored runs verify only while they stay as they are."""
    listed, train, _ = plain
    order = np.concatenate([np.random.default_rng([3, 2, epoch]).permutation(train) for epoch in range(3)])
    steps = 2 * len(train) // 100 + 2
    sampler = Sampler(pairs, steps=steps, batch_size=100, negatives=99, seed=3)
    for step in [*range(steps), len(train) // 100, 0]:
        example, random = sampler(step), np.random.default_rng([3, 3, step])
        users, items = listed[order[100 * step : 100 * (step + 1)]].T
        popular = listed[train[random.integers(len(train), size=49)], 1]
        assert example.users.tolist() == users.tolist()
        assert example.items[:149].tolist() == [*items, *popular]


@pytest.mark.parametrize("steps", [1, 10, 100])
def test_the_expected_rows_are_near_the_ids_that_are_drawn(pairs, steps):
    def drawn(seed):
        sampler = Sampler(pairs, steps=steps, batch_size=40, negatives=20, seed=seed)
        users, items, *_ = zip(*map(sampler, range(steps)), strict=True)
        return len(np.unique(users)) + len(np.unique(items))

    options = TrainOptions(steps=steps, batch_size=40, negatives=20)
    assert expected_rows(options, pairs) == pytest.approx(
        np.mean(list(map(drawn, range(max(100 // steps, 4))))), rel=0.05
    )


def test_the_negatives_corrections_make_an_unbiased_sum_over_items(pairs):
    example = Sampler(pairs, steps=1, batch_size=1, negatives=200_001, seed=0)(0)
    assert np.exp(-example.log_expected_draws).sum() == pytest.approx(len(pairs.item_counts), rel=0.01)


def test_auc_and_recall_match_a_ranking_of_each_pair(pairs, plain, monkeypatch):
    listed, _, held_out = plain
    monkeypatch.setattr(_ranking, "_BLOCK_ITEMS", 64)
    monkeypatch.setattr(_ranking, "_BLOCK_PAIRS", 50)
    table, model = embedding.Table(8, cache_rows=1, optimizer=optax.sgd(1.0), initializer=0.5), Recommender(8)
    kernel = np.random.default_rng(1).normal(size=(8, 8)).astype(np.float32)
    variables = jax.device_put(
        {"params": {"residual": {"kernel": kernel}, "popularity_weight": np.float32(2)}}
    )
    rows = table.read({"user": np.arange(pairs.user_total), "item": np.arange(pairs.item_total)})
    scores = rows["user"] @ (np.eye(8) + kernel) @ rows["item"].T + 2 * np.log(pairs.item_counts)

    popularity = np.broadcast_to(pairs.item_counts, scores.shape)
    for quality, matrix in zip(
        _ranking.evaluate(table, model, variables, pairs), (scores, popularity), strict=True
    ):
        aucs, recalls = [], []
        for user, item in listed[held_out]:
            contest = np.append(matrix[user, item], np.delete(matrix[user], listed[listed[:, 0] == user, 1]))
            aucs.append((rankdata(contest)[0] - 1) / (len(contest) - 1))  # Mann and Whitney's U
            possible_ranks = np.flatnonzero(np.sort(contest)[::-1] == contest[0])
            recalls.append(np.mean(possible_ranks < 20))
        assert quality == pytest.approx((np.mean(aucs), np.mean(recalls)), abs=1e-4)
