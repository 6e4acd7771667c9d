import numpy as np
import pytest

from jaxfront._jobs.train._memory import expected_rows
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.input._pairs import Sampler


def test_the_split_keeps_each_pair_once_and_trains_every_id(interactions, pairs, plain):
    listed, train, held_out = plain
    assert np.c_[pairs.users_of(np.arange(len(pairs.items))), pairs.items].tolist() == listed.tolist()
    assert (pairs.held_out.tolist(), pairs.train_total) == (held_out, len(train))
    assert [set(ids) for ids in listed[train].T] == [set(interactions.users), set(interactions.items)]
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
