"""Adagrad with one accumulator a row."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.embedding._types import GradientTransformation


class RowwiseAdagradState(NamedTuple):
    sum_of_mean_squares: PyTree


def rowwise_adagrad(
    learning_rate: float | jax.Array | Callable[[jax.Array], jax.typing.ArrayLike],
    *,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-8,
) -> GradientTransformation:
    """An optax optimizer that keeps one number for each row, where Adagrad keeps `dim`.

    That nearly halves a table's memory. A row is the last axis of a parameter, and a step is::

        accumulator += mean(gradient ** 2)
        row -= learning_rate * gradient / (sqrt(accumulator) + eps)

    Args:
        learning_rate: A number, or an optax schedule.
        initial_accumulator_value: Where the accumulator starts.
        eps: Keeps the step finite while the accumulator is 0.
    """
    import optax

    given = {
        "learning_rate": learning_rate,
        "initial_accumulator_value": initial_accumulator_value,
        "eps": eps,
    }
    for name, value in given.items():  # Any of them may be traced, under `optax.inject_hyperparams`.
        if isinstance(value, bool | np.bool):
            raise InputError(f"{name} is {value!r}; give a number.")

    def init(params: PyTree) -> RowwiseAdagradState:
        return RowwiseAdagradState(
            jax.tree.map(
                lambda rows: jnp.full(rows.shape[:-1], initial_accumulator_value, rows.dtype), params
            )
        )

    def update(
        grads: PyTree, state: RowwiseAdagradState, params: PyTree = None
    ) -> tuple[PyTree, RowwiseAdagradState]:
        sums = jax.tree.map(
            lambda total, g: total + jnp.mean(g * g, axis=-1), state.sum_of_mean_squares, grads
        )
        scaled = jax.tree.map(lambda total, g: g / (jnp.sqrt(total) + eps)[..., None], sums, grads)
        return scaled, RowwiseAdagradState(sums)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )
