"""The CPU's fused optimizer step, against optax through XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxfront import embedding

CASES = {
    "adagrad": (optax.adagrad(0.1), 64),
    "adamw": (optax.adamw(optax.cosine_decay_schedule(0.1, 5), weight_decay=0.1), 17),
    "injected": (optax.inject_hyperparams(optax.adam)(0.1), 1),
    "lion": (optax.lion(0.1), 3),
    "adamax": (optax.adamax(0.1), 256),
    "clipped_rmsprop": (optax.chain(optax.clip(0.5), optax.rmsprop(0.1, centered=True, momentum=0.5)), 5),
    "a_rate_for_each_column": (optax.stateless(lambda grads, _: -grads * jnp.arange(20.0)[None]), 20),
    "rowwise_narrow": (embedding.rowwise_adagrad(0.1), 1),
    "rowwise_wide": (embedding.rowwise_adagrad(0.1), 37),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fused_step_is_optax_s(make_table, name):
    (optimizer, dim), ids = CASES[name], np.arange(256)
    with jax.numpy_dtype_promotion("standard"):
        table = make_table(dim=dim, optimizer=optimizer)
        rows = table.read(ids)
        state, update = jax.jit(optimizer.init)(rows), jax.jit(optimizer.update)
        for grads in np.random.default_rng(0).standard_normal((4, 256, dim), np.float32):
            grads[0], grads[1, 0] = 0, np.nan
            updates, state = update(grads, state, rows)
            rows = rows + np.asarray(updates)
            table.update(table.lookup(ids), grads)
    assert "optimizer on cpu" in repr(table)
    np.testing.assert_allclose(table.read(ids), rows, rtol=1e-4, atol=1e-5)


def with_a_side_effect(grads, _):
    jax.debug.callback(len, grads)
    return grads * np.float32(np.tanh(1))


@pytest.mark.parametrize("step", [lambda grads, _: jnp.tanh(grads), with_a_side_effect])
def test_a_step_with_another_op_runs_through_xla_and_says_so(make_table, step):
    table = make_table(optimizer=optax.stateless(step), initializer=0)
    table.update(table.lookup([1]), np.ones((128, 4)))
    assert "optimizer on xla" in repr(table)
    np.testing.assert_allclose(table.read(1), np.tanh(1), rtol=1e-6)


def test_every_op_rounds_once_on_any_number_of_threads(make_table):
    ids = np.arange(8192)
    grads = np.random.default_rng(0).standard_normal((8192, 64), np.float32)
    for threads in (1, 3):
        table = make_table(dim=64, cache_rows=4096, optimizer=optax.adagrad(0.3))
        table._store.shards[0].tiers.cache.threads.size = threads
        rows = table.read(ids)
        table.update(table.lookup(ids), grads)
        scale = 1 / np.sqrt(grads * grads + np.float32(0.1) + np.float32(1e-7))
        np.testing.assert_array_equal(table.read(ids), rows + np.float32(-0.3) * (scale * grads))
