import jax
import numpy as np
import pytest

BAGS = [[3, 5, 3], [], [2**40], [7, 8, 9, 10]]
WEIGHTS = [[0.5, 2, 1], [], [3], [1, 1, 0.25, 4]]


def expected(table, combiner, weights):
    result = np.zeros((len(BAGS), 4))
    for vector, ids, each in zip(result, BAGS, weights, strict=True):
        if ids:
            divisor = {"sum": 1, "mean": sum(each), "sqrtn": np.linalg.norm(each)}[combiner]
            vector[:] = np.array(each) @ table.read(ids) / divisor
    return result


def arguments(form):
    lengths = np.array([len(bag) for bag in BAGS])
    ids, weights = (np.array([value for bag in bags for value in bag]) for bags in (BAGS, WEIGHTS))
    if form == "ragged":
        return {"ids": ids, "lengths": lengths, "weights": weights}
    mask = np.arange(5) < lengths[:, None]
    padded = {"ids": np.full((4, 5), 99), "mask": mask, "weights": np.full((4, 5), np.nan)}
    padded["ids"][mask], padded["weights"][mask] = ids, weights
    return padded


@pytest.mark.parametrize("form", ["padded", "ragged"])
def test_bags_pool_as_their_formula_says(make_table, implementation, form):
    table, given = make_table(implementation=implementation), arguments(form)
    pool = jax.jit(lambda batch: {name: batch.pool(batch.rows, name) for name in ("sum", "mean", "sqrtn")})
    ones = [[1] * len(bag) for bag in BAGS]
    for weights, change in [(WEIGHTS, {}), (ones, {"weights": None})]:
        for combiner, found in pool(table.lookup(**given | change)).items():
            np.testing.assert_allclose(found, expected(table, combiner, weights), atol=1e-6, err_msg=combiner)
    assert table.ids().tolist() == [3, 5, 7, 8, 9, 10, 2**40]


@pytest.mark.parametrize("form", ["padded", "ragged"])
def test_rows_and_learnt_weights_get_their_gradients_beside_an_empty_bag(make_table, implementation, form):
    table, given = make_table(initializer=0, implementation=implementation), arguments(form)
    table.write([3, 5], [[1] * 4, [8] * 4])
    batch = table.lookup(**given)
    weights = np.ones(batch.gather(batch.rows).shape[:-1], np.float32)
    gradient = jax.grad(lambda rows, weights: batch.pool(rows, "mean", weights=weights).sum(), (0, 1))
    grads, weight_grads = jax.jit(gradient)(batch.rows, weights)
    table.update(batch, grads)
    np.testing.assert_allclose(table.read([3, 5, 7])[:, 0], [1 - 2 / 3, 8 - 1 / 3, -1 / 4], rtol=1e-6)
    np.testing.assert_allclose(weight_grads.ravel()[:4], np.array([-7, 14, -7, 0]) * 4 / 9, rtol=1e-5)
    assert np.isfinite(weight_grads).all()


def test_features_pool_each_in_its_own_way_and_ragged_ones_compile_once(make_table):
    table, random, traces = make_table(), np.random.default_rng(0), []

    @jax.jit
    def pool(batch):
        traces.append(1)
        return batch.pool(batch.rows, {"history": "mean"})

    examples = [
        {
            "ids": {"user": [1, 2], "tags": [[1, 2], [3, 3]], "history": np.arange(n.sum())},
            "n": {"history": n},
        }
        for n in random.integers(1, 60, (5, 2))
    ]
    for batch, example in table.prefetch(examples, ids=lambda e: e["ids"], lengths=lambda e: e["n"]):
        rows, found = table.read(example["ids"]), pool(batch)
        np.testing.assert_array_equal(found["user"], rows["user"])
        np.testing.assert_allclose(found["tags"], rows["tags"].sum(1), atol=1e-6)
        first = example["n"]["history"][0]
        np.testing.assert_allclose(found["history"][1], rows["history"][first:].mean(0), atol=1e-6)
    assert len(traces) == 1


def test_masked_ids_may_follow_the_last_ragged_bag(make_table):
    table = make_table()
    batch = table.lookup([1, 2, 3, 0, 0], mask=[True, False, True, False, False], lengths=[2, 1])
    np.testing.assert_array_equal(batch.pool(batch.rows, "mean"), table.read([1, 3]))
