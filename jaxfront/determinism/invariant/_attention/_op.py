"""Invariant attention: its arguments, and its rules for `vmap` and `grad`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfront._core._errors import InputError, is_number, whole_number
from jaxfront._core._types import PyTree
from jaxfront.determinism._types import Function
from jaxfront.determinism.invariant._attention._backward import backward
from jaxfront.determinism.invariant._attention._forward import Results, forward
from jaxfront.determinism.invariant._attention._tile import Config, Context, Operands
from jaxfront.determinism.invariant._dtypes import broadcastable, floats, typed
from jaxfront.determinism.invariant._sharding import on_each_device, varying_like

# A wider window hides nothing, and this one cannot overflow an int32 position.
_MAX_WINDOW = 2**30


class _Window(NamedTuple):
    """How many keys a query sees on each side of its position; None for all."""

    left: int | None
    right: int | None


class _Indices(NamedTuple):
    positions: jax.Array | None
    query_lengths: jax.Array | None
    key_lengths: jax.Array | None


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
    Pad on the right, then: left padding and ring buffers change the bits. Hidden keys and values may hold
    anything, NaN too. A query that sees no key gives zeros.

    A long cache costs no more than the part in use. Keep one array for each layer's cache, since XLA copies a
    slice of a stack.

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
        tile: `(blocks, queries, keys)`. An iteration of the loop takes `blocks` blocks of `queries`
            consecutive queries, and `keys` keys for each. More queries, as in `(2, 32, 64)`, speed up
            training and long prompts, and slow down decode. Results have the same bits only for the same
            `tile`.

    Returns:
        `(..., T, N, V)`, in the type of `query`.

    Raises:
        InputError: if a type or a shape does not fit, or if one device holds 2**31 key vectors or more.
    """
    q, k, v = floats("query", query), floats("key", key), floats("value", value)
    _check_shapes(q, k, v)
    *batch, length, heads, width = q.shape
    scores = (*batch, heads, length, k.shape[-3])
    if bias is not None:
        bias = broadcastable("bias", floats("bias", bias), scores)
    if mask is not None:
        mask = broadcastable("mask", typed("mask", mask, jnp.bool), scores)
    config = _config(max(width, 1) ** -0.5 if scale is None else scale, tile)
    window = _window(local_window_size, is_causal)
    indices = _Indices(
        _as_indices("query_positions", query_positions, (*batch, length)),
        _as_indices("query_seq_lengths", query_seq_lengths, tuple(batch)),
        _as_indices("key_value_seq_lengths", key_value_seq_lengths, tuple(batch)),
    )
    attend = functools.partial(_attention, config, window)
    return on_each_device(attend, [q, Context(k, v, bias, mask), indices], split=bool(batch))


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


def _config(scale: float, tile: Sequence[int]) -> Config:
    if not is_number(scale) or not math.isfinite(scale):
        raise InputError(f"scale is {scale!r}; give a finite Python number.")
    if not isinstance(tile, Sequence) or len(tile) != 3:
        raise InputError(f"tile is {tile!r}; give (blocks, queries, keys).")
    return Config(float(scale), *(whole_number("a size in tile", size, minimum=1) for size in tile))


def _window(size: int | Sequence[int] | None, is_causal: bool) -> _Window:
    left = right = None
    if size is not None:
        sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
        left, right = (min(whole_number("local_window_size", side, minimum=0), _MAX_WINDOW) for side in sides)
    return _Window(left, 0 if is_causal else right)


def _as_indices(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    return broadcastable(name, typed(name, value, jnp.integer), shape).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attention(
    config: Config, window: _Window, query: jax.Array, context: Context, indices: _Indices
) -> jax.Array:
    batch = query.shape[:-3]
    shape = (*query.shape[:-1], context.value.shape[-1])
    if 0 in shape or context.key.shape[-3] == 0:
        return jnp.zeros(shape, query.dtype)

    def with_one_batch_axis(x: jax.Array) -> jax.Array:
        leading, rest = x.shape[: len(batch)], x.shape[len(batch) :]
        return (x if math.prod(leading) == 1 else jnp.broadcast_to(x, batch + rest)).reshape(-1, *rest)

    first, stop = _key_ranges(query.shape[:-2], window, context, indices)
    operands = jax.tree.map(with_one_batch_axis, Operands(query, context, first, stop))
    return _attend(config, jax.tree.map(lambda x: varying_like(x, operands), operands)).reshape(shape)


def _key_ranges(
    shape: tuple[int, ...], window: _Window, context: Context, indices: _Indices
) -> tuple[jax.Array, jax.Array]:
    """For queries of `shape`, `(..., T)`: the first key that each may see, and the one after its last."""
    keys = context.key.shape[-3]
    index = jnp.broadcast_to(jnp.arange(shape[-1], dtype=jnp.int32), shape)
    positions = index if indices.positions is None else jnp.broadcast_to(indices.positions, shape)
    first = jnp.zeros_like(index) if window.left is None else jnp.maximum(positions - window.left, 0)
    stop = jnp.where(positions < 0, 0, jnp.int32(keys))
    if window.right is not None:
        stop = jnp.minimum(stop, jnp.minimum(positions, keys) + window.right + 1)
    if indices.key_lengths is not None:
        stop = jnp.minimum(stop, indices.key_lengths[..., None])
    if indices.query_lengths is not None:
        stop = jnp.where(index < indices.query_lengths[..., None], stop, 0)
    if context.mask is not None:
        # Only for speed: blocks after the last key that the mask shows are skipped.
        ends = lax.expand_dims(jnp.arange(1, keys + 1, dtype=jnp.int32), range(context.mask.ndim - 1))
        stop = jnp.minimum(stop, jnp.where(context.mask, ends, 0).max((-3, -1)))
    return first, stop


def _vmap_as_requests(fn: Function) -> Function:
    """Makes `vmap` hand `fn` more requests. Leading axes count requests, or are 1 for what all share."""
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def _(size: int, mapped: list[PyTree], operands: Operands, *others: PyTree) -> tuple[PyTree, PyTree]:
        requests = operands.query.shape[-4]

        def merge_axes(is_mapped: bool, x: jax.Array) -> jax.Array:
            return lax.collapse(jnp.broadcast_to(x, (size, requests, *x.shape[1 + is_mapped :])), 0, 2)

        results = wrapped(*jax.tree.map(merge_axes, tuple(mapped), (operands, *others)))
        results = jax.tree.map(lambda y: y.reshape(size, requests, *y.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: Config, operands: Operands) -> jax.Array:
    output, _ = _forward_rule(config, operands)
    return output


def _forward_rule(config: Config, operands: Operands) -> tuple[jax.Array, tuple[Operands, Results]]:
    results = _vmap_as_requests(functools.partial(forward, config))(operands)
    return results.output, (operands, results)


def _backward_rule(config: Config, saved: tuple[Operands, Results], cotangent: jax.Array) -> tuple[Operands]:
    operands, results = saved
    gradients = _vmap_as_requests(functools.partial(backward, config))(operands, results, cotangent)
    bias_gradient = None
    if (bias := operands.context.bias) is not None:
        shared_axes = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
        bias_gradient = gradients.scores.sum(shared_axes, keepdims=True).astype(bias.dtype)
    context = Context(gradients.key, gradients.value, bias_gradient, mask=None)
    # None stands for the gradient of integers.
    return (Operands(gradients.query, context, None, None),)  # type: ignore[arg-type]


_attend.defvjp(_forward_rule, _backward_rule)
