"""Gradients that add in a fixed order, as a GPU needs them."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxfront.embedding._batch._segments import add_up, spread
from jaxfront.embedding._store import _options


@pytest.mark.parametrize("count", [0, 1, 37])
def test_adding_up_by_position_is_a_scatter_add_that_keeps_a_nan_to_its_row(count):
    random = np.random.default_rng(count)
    positions, values = random.integers(0, 9, count, np.int32), random.standard_normal((count, 2), np.float32)
    values[:1] = np.nan
    expected = np.zeros((9, 2))
    np.add.at(expected, positions, values)
    np.testing.assert_allclose(
        jax.jit(add_up, static_argnums=0)(8, values, positions), expected[:8], atol=1e-6
    )


def test_spreading_can_be_differentiated_twice_and_mapped():
    positions, rows = np.array([2, 0, 2, 3], np.int32), np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    first = jax.grad(lambda rows: (spread(rows, positions) ** 3).sum())
    second = jax.jit(jax.vmap(jax.grad(lambda rows: first(rows).sum())))
    np.testing.assert_array_equal(second(rows), 6 * rows * np.array([[[1], [0], [2]]]))


@jax.jit
def pooled_and_gradient(batch):
    step = jax.value_and_grad(lambda rows: sum(bag.sum() for bag in batch.pool(rows, "mean").values()))
    return step(batch.rows)


@pytest.mark.parametrize(
    ("implementation", "platform", "has_one"),
    [("xla", "cpu", False), ("cpu", "gpu", False), ("cpu", "cpu", True)],
)
def test_a_device_s_gradients_have_no_scatter_that_adds(
    make_table, monkeypatch, implementation, platform, has_one
):
    monkeypatch.setattr(_options, "default_device", lambda: SimpleNamespace(platform=platform))
    batch = make_table(implementation=implementation).lookup(
        {"a": [1, 1, 2], "b": [[3, 3]]}, lengths={"a": [3]}
    )
    assert ("scatter-add" in str(pooled_and_gradient.trace(batch).jaxpr)) == has_one
    gradient = np.asarray(pooled_and_gradient(batch)[1])
    np.testing.assert_allclose(np.sort(gradient[:, 0])[-4:], [0, 1 / 3, 2 / 3, 1], rtol=1e-6)
