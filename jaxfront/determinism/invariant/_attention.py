"""Invariant attention: its arguments, and its rules for `vmap` and `grad`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfront._core._errors import InputError, is_number, whole_number
from jaxfront.determinism.invariant import _attention_blocks as blocks
from jaxfront.determinism.invariant._attention_blocks import Operands, Plan
from jaxfront.determinism.invariant._devices import on_each_device, varying_like
from jaxfront.determinism.invariant._types import broadcastable, floats, typed


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_positions: ArrayLike | None = None,
    tile: tuple[int, int, int] = (8, 1, 64),
) -> jax.Array:
    """`jax.nn.dot_product_attention`, in which a query's result depends only on it and the keys that it sees.

    So prefill, decode and any chunking agree, for any cache length, provided that each key keeps its index.
    Hidden keys and values may hold anything. A query that sees no key gives zeros.

    Args:
        query: `(..., T, N, H)`.
        key: `(..., S, K, H)`, where `K` divides `N`.
        value: `(..., S, K, V)`.
        bias: added to the scaled scores; broadcasts to `(..., N, T, S)`. Minus infinity hides a key.
        mask: true where a query sees a key; broadcasts to `(..., N, T, S)`.
        scale: multiplies the scores; `H ** -0.5` by default.
        is_causal: a query sees no key after its position.
        query_seq_lengths: `(...)`; queries from this index on are padding.
        key_value_seq_lengths: `(...)`; keys from this index on are hidden.
        local_window_size: a query sees this many keys to the left and right of its position, or
            `(left, right)`.
        query_positions: `(..., T)`, each query's index among the keys; `arange(T)` by default. A negative
            position marks padding.
        tile: `(lanes, queries, keys)`. One turn of the loop takes `lanes` runs of `queries` queries, and
            `keys` keys for each. Results have the same bits only for the same `tile`.

    Returns:
        `(..., T, N, V)`, in the type of `query`.
    """
    q, k, v = floats("query", query), floats("key", key), floats("value", value)
    _check_shapes(q, k, v)
    *batch, length, heads, width = q.shape
    scores = (*batch, heads, length, k.shape[-3])
    if bias is not None:
        bias = broadcastable("bias", floats("bias", bias), scores)
    if mask is not None:
        mask = broadcastable("mask", typed("mask", mask, jnp.bool), scores)
    if scale is None:
        scale = max(width, 1) ** -0.5
    if not is_number(scale) or not math.isfinite(scale):
        raise InputError(f"scale is {scale!r}; give a finite Python number.")
    if not isinstance(tile, Sequence) or len(tile) != 3:
        raise InputError(f"tile is {tile!r}; give (lanes, queries, keys).")
    plan = Plan(float(scale), *(whole_number("a size in tile", size, minimum=1) for size in tile))
    left, right = _window(local_window_size)
    limits = (
        _indices("query_positions", query_positions, (*batch, length)),
        _indices("query_seq_lengths", query_seq_lengths, tuple(batch)),
        _indices("key_value_seq_lengths", key_value_seq_lengths, tuple(batch)),
    )
    attend = functools.partial(_attention, plan, left, 0 if is_causal else right)
    return on_each_device(attend, [q, k, v, bias, mask, *limits], split=bool(batch))


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    shapes = f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}"
    if (
        not 3 <= q.ndim == k.ndim == v.ndim
        or (q.shape[:-3], q.shape[-1]) != (k.shape[:-3], k.shape[-1])
        or k.shape[:-1] != v.shape[:-1]
    ):
        raise InputError(f"{shapes}; give (..., T, N, H), (..., S, K, H) and (..., S, K, V).")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise InputError(f"{shapes}; give a number of query heads that is a multiple of the key's.")


def _window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    left, right = (whole_number("local_window_size", side, minimum=0) for side in sides)
    return min(left, 2**30), min(right, 2**30)


def _indices(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    return broadcastable(name, typed(name, value, jnp.integer), shape).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attention(
    plan: Plan,
    left: int | None,
    right: int | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    positions: jax.Array | None,
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
) -> jax.Array:
    batch, length, keys = q.shape[:-3], q.shape[-3], k.shape[-3]
    shape = (*q.shape[:-1], v.shape[-1])
    if 0 in (*shape, keys):
        return jnp.zeros(shape, q.dtype)
    index = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (*batch, length))
    positions = index if positions is None else jnp.broadcast_to(positions, index.shape)
    first = jnp.zeros_like(index) if left is None else jnp.maximum(positions - left, 0)
    stop = jnp.where(positions < 0, 0, jnp.int32(keys))
    if right is not None:
        stop = jnp.minimum(stop, jnp.minimum(positions, keys) + right + 1)
    if key_lengths is not None:
        stop = jnp.minimum(stop, key_lengths[..., None])
    if query_lengths is not None:
        stop = jnp.where(index < query_lengths[..., None], stop, 0)
    if mask is not None:
        # Only for speed: blocks after the last key that the mask shows are skipped.
        ends = lax.expand_dims(jnp.arange(1, keys + 1, dtype=jnp.int32), range(mask.ndim - 1))
        stop = jnp.minimum(stop, jnp.where(mask, ends, 0).max((-3, -1)))

    def one_batch_axis(x: jax.Array) -> jax.Array:
        leading, rest = x.shape[: len(batch)], x.shape[len(batch) :]
        return (x if math.prod(leading) == 1 else jnp.broadcast_to(x, batch + rest)).reshape(-1, *rest)

    operands = jax.tree.map(one_batch_axis, Operands(q, k, v, bias, mask, first, stop))
    return _attend(plan, jax.tree.map(lambda x: varying_like(x, operands), operands)).reshape(shape)


def _vmap_as_requests(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` hand `fn` more requests. Leading axes count requests, or are 1 for what all share."""
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def _(size: int, mapped: list, *arguments: Any) -> tuple[Any, Any]:
        requests = arguments[0].query.shape[-4]

        def fold(is_mapped: bool, x: jax.Array) -> jax.Array:
            return lax.collapse(jnp.broadcast_to(x, (size, requests, *x.shape[1 + is_mapped :])), 0, 2)

        results = wrapped(*jax.tree.map(fold, tuple(mapped), arguments))
        results = jax.tree.map(lambda y: y.reshape(size, requests, *y.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: Plan, operands: Operands) -> jax.Array:
    return _forward(plan, operands)[0]


def _forward(plan: Plan, operands: Operands) -> tuple[jax.Array, tuple]:
    results = _vmap_as_requests(functools.partial(blocks.forward, plan))(operands)
    return results[0], (operands, results)


def _backward(plan: Plan, saved: tuple, g: jax.Array) -> tuple[Operands]:
    operands, results = saved
    dq, dk, dv, dbias = _vmap_as_requests(functools.partial(blocks.backward, plan))(operands, results, g)
    if operands.bias is not None:
        shared = tuple(axis for axis, size in enumerate(operands.bias.shape) if size == 1)
        dbias = dbias.sum(shared, keepdims=True).astype(operands.bias.dtype)
    return (Operands(dq, dk, dv, dbias, None, None, None),)


_attend.defvjp(_forward, _backward)
