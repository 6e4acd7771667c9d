"""The decoder's arithmetic, twice: as fast as XLA does it, and with bits that ignore the batch."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from jaxfront.determinism import invariant

# A GPU would otherwise multiply float32 as TF32, without a word.
_PRECISION = jax.lax.Precision.HIGHEST
_FEW_ROWS = 64

_Result = TypeVar("_Result")


def _einsum(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = _PRECISION if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class DefaultOps:
    """Whole-batch operations, whose order of summation XLA picks for each shape.

    Attributes:
        position_axis: The axis of a cache array that counts tokens. Axis 0 counts slots, the last is a head's
            coordinates, and the remaining one counts heads.
    """

    position_axis: int = 2

    def project(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """`x @ kernel.T` in float32, for `[rows, inputs]` and `[outputs, inputs]`."""
        rows = len(x)
        if jax.default_backend() != "cpu" or rows > _FEW_ROWS:
            return _einsum("mk,nk->mn", x, kernel)
        # XLA's CPU kernels repack their right operand on every call, so that should be the small one. The
        # outer barriers keep XLA from swapping the two back.
        if x.dtype == jnp.float32:
            return optimization_barrier(
                jax.lax.dot_general(kernel, x, (((1,), (1,)), ((), ())), _PRECISION)
            ).T
        # XLA would convert a whole bfloat16 kernel if it saw a transposed operand, or a single row.
        padded = jnp.pad(x, ((0, int(rows == 1)), (0, 0)))
        columns = optimization_barrier(padded.T.ravel()).reshape(x.shape[1], -1)
        return optimization_barrier(_einsum("nk,km->nm", kernel, columns)).T[:rows]

    def rms_norm(self, x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
        return (wide * scale.astype(jnp.float32)[None]).astype(x.dtype)

    def softmax(self, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x)

    def rowwise(self, fn: Callable[..., _Result], *rows: jax.Array) -> _Result:
        """Applies a function that treats each index of its arguments' first axis on its own."""
        return fn(*rows)

    def attention(
        self, query: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array, window: int | None
    ) -> jax.Array:
        """Causal attention of `[pieces, width, heads, head_dim]` queries, each piece over its own cache."""
        pieces, width, heads, head_dim = query.shape
        _, kv_heads, length, _ = keys.shape
        grouped = query.reshape(pieces, width, kv_heads, heads // kv_heads, head_dim).transpose(0, 2, 1, 3, 4)
        age = positions[:, None, :, None, None] - jnp.arange(length, dtype=jnp.int32).reshape(1, 1, 1, 1, -1)
        is_visible = (age >= 0) & (age < (window or length))
        scores = _einsum("pktgh,pksh->pktgs", grouped, keys) * head_dim**-0.5
        weights = jax.nn.softmax(jnp.where(is_visible, scores, jnp.finfo(jnp.float32).min))
        mixed = _einsum("pktgs,pksh->pktgh", weights.astype(values.dtype), values)
        return mixed.astype(query.dtype).transpose(0, 2, 1, 3, 4).reshape(query.shape)


@dataclasses.dataclass(frozen=True)
class InvariantOps(DefaultOps):
    """The same operations from `determinism.invariant`."""

    position_axis: int = 1

    def project(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return invariant.matmul(x, kernel, transpose_w=True, preferred_element_type=jnp.float32)

    def rms_norm(self, x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
        return invariant.rms_norm(x, scale, epsilon=epsilon)

    def softmax(self, x: jax.Array) -> jax.Array:
        return invariant.softmax(x)

    def rowwise(self, fn: Callable[..., _Result], *rows: jax.Array) -> _Result:
        return invariant.rowwise(fn, *rows)

    def attention(
        self, query: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array, window: int | None
    ) -> jax.Array:
        return invariant.attention(
            query,
            keys,
            values,
            is_causal=True,
            query_positions=positions,
            local_window_size=None if window is None else (window - 1, 0),
        )
