import jax
import numpy as np
import optax
import pytest
from scipy.stats import rankdata

from jaxfront import embedding
from jaxfront._jobs.train._model import Recommender
from jaxfront._jobs.train.analysis import _ranking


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
