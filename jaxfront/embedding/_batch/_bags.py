"""Pools the vectors of a bag of ids into one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfront._core._errors import InputError
from jaxfront.embedding._batch._segments import add_up
from jaxfront.embedding._types import Array

_COMBINERS = ("sum", "mean", "sqrtn")


class Bags(NamedTuple):
    """What a lookup was told about one feature's bags."""

    weights: Array | None = None
    lengths: Array | None = None
    numbers: Array | None = None
    """With `lengths`, each id's bag, or a number past the last for padding."""


def add_by_bag(
    values: jax.Array, numbers: jax.Array, shape: tuple[int, ...], sorts_to_add: bool
) -> jax.Array:
    """The sums of ragged bags, whose lengths have this `shape`."""
    if sorts_to_add:
        sums = add_up(math.prod(shape), values, numbers)
    else:
        sums = jax.ops.segment_sum(values, numbers, math.prod(shape), indices_are_sorted=True)
    return sums.reshape(*shape, values.shape[-1])


def pooled(
    vectors: jax.Array,
    is_id: jax.Array,
    bags: Bags,
    combiner: object,
    name: str,
    add: Callable[..., jax.Array],
) -> jax.Array:
    """`vectors` are zero where `is_id` is false. Errors call the weights `name`. `add` is an `add_by_bag`."""

    def sum_by_bag(values: jax.Array) -> jax.Array:
        if bags.lengths is None:
            return values.sum(-2) if is_id.ndim >= 2 else values
        return add(values, bags.numbers, bags.lengths.shape)

    if not isinstance(combiner, str) or combiner not in _COMBINERS:
        raise InputError(f"combiner is {combiner!r}. Give one of {', '.join(map(repr, _COMBINERS))}.")
    weights = is_id.astype(vectors.dtype)[..., None]
    if bags.weights is not None:
        if jnp.shape(bags.weights) != is_id.shape:
            raise InputError(
                f"{name} has shape {jnp.shape(bags.weights)}. Give {is_id.shape}: one weight for each "
                "vector that gather returns."
            )
        weights = jnp.where(is_id, jnp.asarray(bags.weights).astype(vectors.dtype), 0)[..., None]
        vectors = vectors * weights
    sums = sum_by_bag(vectors)
    if combiner == "sum":
        return sums
    total = sum_by_bag(weights if combiner == "mean" else weights**2)
    divisor = jnp.where(total == 0, 1, total)  # Before the division, or an empty bag's gradient is NaN.
    return jnp.where(total == 0, 0, sums / (divisor if combiner == "mean" else jnp.sqrt(divisor)))
