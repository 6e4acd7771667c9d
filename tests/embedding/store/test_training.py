import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxfront import embedding
from tests.embedding.optimizers import ADAGRAD, ADAM

OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "adagrad": ADAGRAD,
    "rowwise_adagrad": embedding.rowwise_adagrad(0.1),
    "adam": ADAM,
    "adamw_on_a_schedule": optax.adamw(optax.linear_schedule(0.0, 0.1, 8), weight_decay=0.1),
    "bfloat16_state": optax.sgd(0.1, momentum=0.5, accumulator_dtype=jnp.bfloat16),
    "state_that_starts_from_the_rows": optax.contrib.schedule_free(optax.sgd(0.1), 0.1),
}


def loss(vectors, targets):
    return ((vectors - targets) ** 2).sum() / 2


@jax.jit
def loss_gradient(batch, targets):
    return jax.grad(lambda rows: loss(batch.gather(rows), targets))(batch.rows)


@functools.partial(jax.jit, static_argnums=0)
def dense_step(optimizer, weights, state, picks, targets):
    grads = jax.grad(lambda weights: loss(weights[picks], targets))(weights)
    updates, new_state = optimizer.update(grads, state, weights)
    touched = jnp.zeros((len(weights), 1), bool).at[picks].set(True)
    return jax.tree.map(
        lambda new, old: (
            jnp.where(touched if new.ndim == 2 else touched[:, 0], new, old) if new.ndim else new
        ),
        (weights + updates, new_state),
        (weights, state),
    )


# The device cache only moves the state, so it needs one optimizer for each shape of that.
@pytest.mark.parametrize(
    ("implementation", "name"),
    [("cpu", name) for name in OPTIMIZERS] + [("xla", "rowwise_adagrad"), ("xla", "adamw_on_a_schedule")],
)
def test_training_matches_dense_optax_with_untouched_rows_masked(make_table, implementation, name):
    optimizer, ids = OPTIMIZERS[name], np.arange(700) * 2**33 - 2**40
    random = np.random.default_rng(0)

    with jax.numpy_dtype_promotion("standard"):  # Optax itself mixes types.
        table = make_table(optimizer=optimizer, cache_rows=384, implementation=implementation)
        weights = table.read(ids)
        state = jax.jit(optimizer.init)(weights)
        for _ in range(10):
            picks, targets = random.integers(0, 650, 400), random.normal(size=(400, 4)).astype(np.float32)
            weights, state = dense_step(optimizer, weights, state, picks, targets)
            batch = table.lookup(ids[picks])
            table.update(batch, loss_gradient(batch, targets))
    assert table.stats.evictions > 0
    np.testing.assert_allclose(table.read(ids), weights, rtol=1e-5, atol=1e-6)


def test_rowwise_adagrad_follows_its_formula(make_table, implementation):
    optimizer = embedding.rowwise_adagrad(
        lambda count: 1 / (count + 1.0), initial_accumulator_value=0.5, eps=0.1
    )
    table = make_table(optimizer=optimizer, initializer=0, implementation=implementation)
    rows, accumulators = np.zeros((128, 4)), np.full((128, 1), 0.5)
    for step, grads in enumerate(np.random.default_rng(0).normal(size=(3, 128, 4)), 1):
        table.update(table.lookup(np.arange(128)), grads)
        accumulators += (grads**2).mean(1, keepdims=True)
        rows -= grads / (np.sqrt(accumulators) + 0.1) / step
    np.testing.assert_allclose(table.read(np.arange(128)), rows, atol=1e-6)
    assert table.stats.bytes_to_cache == 128 * 4 * (4 + 1)


def test_a_batch_far_larger_than_the_cache_gets_every_row_and_update(make_table, implementation):
    table = make_table(implementation=implementation)
    ids = np.random.default_rng(0).permutation(20_000) * 7919
    rows = np.arange(80_000, dtype=np.float32).reshape(-1, 4)
    table.write(ids, rows)
    batch = table.lookup(ids)
    np.testing.assert_array_equal(batch.gather(batch.rows), rows)
    table.update(batch, -batch.rows)
    np.testing.assert_array_equal(table.read(ids), 2 * rows)


def test_a_list_of_batches_makes_one_step(make_table, contents, implementation):
    together, apart = (make_table(optimizer=ADAM, implementation=implementation) for _ in range(2))
    first, second = np.arange(150), np.arange(100, 300)

    def gradient(batch):
        """That of the sum of all vectors: how often each key came."""
        return np.bincount(batch._positions, minlength=len(batch.rows))[:, None] * np.ones(4)

    for _ in range(2):
        batch = together.lookup(np.concatenate([first, second]))
        together.update(batch, gradient(batch))
        batches = [apart.lookup(first), apart.lookup(second)]
        apart.update(batches, [gradient(batch) for batch in batches])
    assert apart.step == 2
    np.testing.assert_array_equal(contents(apart), contents(together))


def test_steady_training_compiles_nothing(make_table, implementation, caplog):
    table = make_table(dim=3, cache_rows=256, optimizer=optax.adam(0.1), implementation=implementation)
    gradient = jax.jit(jax.grad(lambda rows, batch: batch.gather(rows).sum()))
    random = np.random.default_rng(0)

    def compilations(id_ranges):
        caplog.clear()
        with jax.log_compiles():
            for id_range in id_ranges:
                batch = table.lookup(random.integers(0, id_range, 500), mask=random.random(500) < 0.9)
                table.update(batch, gradient(batch.rows, batch))
        return sum("Compiling" in message for message in caplog.messages)

    assert compilations([2]) > 0
    assert compilations([2, 100, 10**9, 1, 300, 5000]) == 0


def test_large_batches_are_padded_to_powers_of_two(make_table):
    table = make_table()
    sizes = {len(table.lookup(np.arange(40_000) % distinct).rows) for distinct in range(1, 40_000, 3001)}
    assert sizes == {8192, 16_384, 32_768, 65_536}


def test_x64_changes_no_bit(make_table, train, contents, implementation):
    def result(optimizer):
        return contents(train(make_table(optimizer=optimizer, implementation=implementation), range(3)))

    with jax.enable_x64():
        wide = result(optax.adagrad(0.1))  # A new one, so that it is traced here.
    np.testing.assert_array_equal(wide, result(ADAGRAD))
