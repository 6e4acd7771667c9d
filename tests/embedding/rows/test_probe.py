"""Which optimizers a table takes."""

import jax
import numpy as np
import optax
import pytest


@pytest.mark.parametrize(
    "coupled",
    [
        optax.chain(optax.clip_by_global_norm(1e6), optax.adam(optax.linear_schedule(0, 1e-9, 100))),
        optax.conditionally_transform(optax.clip_by_global_norm(1.0), lambda step: step >= 50_000),
        optax.stateless(lambda grads, _: -grads / len(grads)),
        optax.chain(optax.zero_nans(), optax.clip(1.0), optax.clip_by_global_norm(100.0)),
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.apply_if_finite(optax.sgd(0.1), 3),
        optax.noisy_sgd(0.1, key=0),
    ],
)
def test_an_optimizer_that_couples_rows_is_refused(make_table, coupled):
    with jax.numpy_dtype_promotion("standard"), pytest.raises(ValueError, match="row by row"):
        make_table(optimizer=coupled)


@pytest.mark.parametrize(
    "accumulating",
    [
        optax.MultiSteps(optax.sgd(1.0), 2),
        optax.MultiSteps(optax.sgd(optax.linear_schedule(0, 1, 50)), 100_000, use_grad_mean=False),
        optax.MultiSteps(optax.sgd(1.0), lambda step: 1 + 3 * (step > 5000).astype("int32")),
        optax.chain(optax.apply_every(64), optax.sgd(1.0, momentum=0.9)),
    ],
)
def test_an_optimizer_that_holds_gradients_back_is_refused(make_table, accumulating):
    with pytest.raises(ValueError, match=r"holds gradients back.*table\.update\(\[batch"):
        make_table(optimizer=accumulating)


@pytest.mark.parametrize(
    ("optimizer", "moved"),
    [
        (optax.sgd(optax.warmup_cosine_decay_schedule(0, 1, 1, 2), momentum=0.5), 1.5),
        (optax.chain(optax.zero_nans(), optax.MultiSteps(optax.sgd(1.0), 1).gradient_transformation()), 3),
    ],
)
def test_an_optimizer_that_only_looks_so_is_taken(make_table, optimizer, moved):
    table = make_table(optimizer=optimizer, initializer=0, implementation="xla")
    for _ in range(3):
        table.update(table.lookup([1]), np.ones((128, 4)))
    assert table.read(1).tolist() == [-moved] * 4
