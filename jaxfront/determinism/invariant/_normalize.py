"""Invariant norms and softmaxes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfront._core._errors import InputError, is_number, whole_number
from jaxfront.determinism.invariant._dtypes import accumulator, broadcastable, floats, typed
from jaxfront.determinism.invariant._rowwise import TILE, map_rows
from jaxfront.determinism.invariant._sharding import on_each_device
from jaxfront.determinism.invariant._tiles import Arrays, TileFunction

Axis: TypeAlias = int | Sequence[int]
_Weights: TypeAlias = Sequence[jax.Array | None]


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, epsilon: float = 1e-6, tile: int = TILE
) -> jax.Array:
    """Returns `x / sqrt(mean(x**2) + epsilon) * scale` over the last axis.

    Args:
        x: `(..., n)`. The result has its type.
        scale: broadcasts to `(n,)`.
        epsilon: added to the mean square.
        tile: as for `rowwise`.
    """
    return _norm(x, scale, None, epsilon, tile, centred=False)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    tile: int = TILE,
) -> jax.Array:
    """Returns `(x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias` over the last axis.

    Args:
        x: `(..., n)`. The result has its type.
        scale: broadcasts to `(n,)`.
        bias: broadcasts to `(n,)`.
        epsilon: added to the variance.
        tile: as for `rowwise`.
    """
    return _norm(x, scale, bias, epsilon, tile, centred=True)


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, tile: int = TILE) -> jax.Array:
    """`jax.nn.softmax`. Elements where `where` is false give 0, whatever they hold.

    Args:
        x: the logits. The result has their type.
        axis: the axis, or the axes, that a row is made of.
        where: booleans that broadcast to `x`.
        tile: as for `rowwise`.
    """
    return _softmax(x, axis, where, tile, logarithm=False)


def log_softmax(
    x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, tile: int = TILE
) -> jax.Array:
    """`jax.nn.log_softmax`. Elements where `where` is false give -inf, whatever they hold.

    The arguments are those of `softmax`.
    """
    return _softmax(x, axis, where, tile, logarithm=True)


@dataclasses.dataclass(frozen=True)
class _NormTile:
    centred: bool
    epsilon: float

    def __call__(self, tiles: Arrays, weights: _Weights) -> Arrays:
        (x,) = tiles
        scale, bias = weights
        y = x.astype(accumulator(x.dtype))
        if self.centred:
            y -= y.mean(-1, keepdims=True)
        # Without the barrier XLA multiplies by rsqrt, whose last bit may differ between vector widths.
        y /= lax.optimization_barrier(jnp.sqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon))
        if scale is not None:
            y *= scale.astype(y.dtype)
        if bias is not None:
            y += bias.astype(y.dtype)
        return [y.astype(x.dtype)]


def _norm(
    x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, epsilon: float, tile: int, *, centred: bool
) -> jax.Array:
    x = _rows(x)
    if not is_number(epsilon) or not 0 <= epsilon < math.inf:
        raise InputError(f"epsilon is {epsilon!r}; give a Python number of at least 0.")
    weights = [_one_row("scale", scale, x.shape[-1]), _one_row("bias", bias, x.shape[-1])]
    return _over_axes(_NormTile(centred, float(epsilon)), tile, [x], weights, [x.ndim - 1])


def _one_row(name: str, weight: ArrayLike | None, width: int) -> jax.Array | None:
    if weight is None:
        return None
    return jnp.broadcast_to(broadcastable(name, floats(name, weight), (width,)), (1, width))


@dataclasses.dataclass(frozen=True)
class _SoftmaxTile:
    logarithm: bool

    def __call__(self, tiles: Arrays, _: _Weights) -> Arrays:
        x, *where = tiles

        def hide(y: jax.Array, filler: float) -> jax.Array:
            return jnp.where(where[0], y, filler) if where else y

        y = hide(x.astype(accumulator(x.dtype)), -jnp.inf)
        y = hide(y - lax.stop_gradient(y.max(-1, keepdims=True)), -jnp.inf)
        powers = jnp.exp(y)
        total = powers.sum(-1, keepdims=True)
        y = hide(y - jnp.log(total), -jnp.inf) if self.logarithm else hide(powers / total, 0)
        return [y.astype(x.dtype)]


def _softmax(x: ArrayLike, axis: Axis, where: ArrayLike | None, tile: int, *, logarithm: bool) -> jax.Array:
    x = _rows(x)
    axes = sorted(
        whole_number("axis", a, minimum=-x.ndim, maximum=x.ndim - 1) % x.ndim
        for a in (axis if isinstance(axis, Sequence) else [axis])
    )
    if len(set(axes)) < len(axes):
        raise InputError(f"axis is {axis!r}; name each axis once.")
    arrays = [x]
    if where is not None:
        mask = broadcastable("where", typed("where", where, jnp.bool), x.shape)
        arrays.append(jnp.broadcast_to(mask, x.shape))
    return _over_axes(_SoftmaxTile(logarithm), tile, arrays, [], axes)


def _rows(x: ArrayLike) -> jax.Array:
    x = floats("x", x)
    if x.ndim == 0:
        raise InputError("x is a scalar; give an array with an axis to normalise.")
    return x


def _over_axes(fn: TileFunction, tile: int, arrays: Arrays, shared: _Weights, axes: list[int]) -> jax.Array:
    """Maps `fn` over rows that are made of `axes`."""
    tile = whole_number("tile", tile, minimum=1)
    if arrays[0].size == 0:
        return arrays[0]
    run = functools.partial(_map_over_axes, fn, tile, tuple(axes))
    return on_each_device(run, [arrays], [shared], split=0 not in axes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map_over_axes(
    fn: TileFunction, tile: int, axes: tuple[int, ...], arrays: Arrays, shared: _Weights
) -> jax.Array:
    last = range(-len(axes), 0)
    moved = [jnp.moveaxis(x, axes, last) for x in arrays]
    width = math.prod(arrays[0].shape[a] for a in axes)
    (y,) = map_rows(fn, tile, [x.reshape(-1, width) for x in moved], shared)
    return jnp.moveaxis(y.reshape(moved[0].shape), last, axes)
