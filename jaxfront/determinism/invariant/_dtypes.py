"""The types that the invariant ops accept, compute in and carry through their loops."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfront._core._errors import InputError

_HALVES = (jnp.bfloat16, jnp.float16)


def float_type(name: str, dtype: DTypeLike) -> jnp.dtype:
    if dtype not in (*_HALVES, jnp.float32, jnp.float64):
        raise InputError(f"{name} has type {dtype}; give float32, bfloat16, float16 or float64.")
    return jax.dtypes.canonicalize_dtype(dtype)


def floats(name: str, value: ArrayLike) -> jax.Array:
    """Returns the argument `name` as an array of a type that the ops take."""
    x = jnp.asarray(value)
    return x.astype(float_type(name, x.dtype))


def typed(name: str, value: ArrayLike, kind: DTypeLike) -> jax.Array:
    """Returns `value` as an array, whose type must be of `kind`: `jnp.bool` or `jnp.integer`."""
    x = jnp.asarray(value)
    if not jnp.issubdtype(x.dtype, kind):
        raise InputError(f"{name} has type {x.dtype}; give {'booleans' if kind is jnp.bool else 'integers'}.")
    return x


def broadcastable(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns `x` with the rank of `shape`, to which it must broadcast."""
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    if x.ndim > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        raise InputError(f"{name} has shape {x.shape}; give one that broadcasts to {shape}.")
    return x.reshape(padded)


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The type in which the ops compute."""
    return jnp.dtype(jnp.float32 if dtype in _HALVES else dtype)


def canonical_nan(x: jax.Array) -> jax.Array:
    """Gives every NaN the same bits. Otherwise its sign follows the order of an instruction's operands."""
    return jnp.where(jnp.isnan(x), jnp.nan, x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def to_bits(x: jax.Array) -> jax.Array:
    """Turns 16-bit floats into integers, which XLA cannot choose to keep in float32."""
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype in _HALVES else x


def from_bits(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)
