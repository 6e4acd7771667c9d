"""What the forward and the backward pass share: cutting queries into blocks, and reading their keys."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.determinism.invariant._tiles import fori_loop

_State = TypeVar("_State")


class Config(NamedTuple):
    """The factor of the scores, and the tile: L, Q and C."""

    scale: float
    query_blocks: int
    queries: int
    keys: int


class Context(NamedTuple):
    """What all tiles read."""

    key: jax.Array  # (B, S, K, H)
    value: jax.Array  # (B, S, K, V)
    bias: jax.Array | None  # Broadcasts to (B, N, T, S).
    mask: jax.Array | None  # Likewise.


class Operands(NamedTuple):
    """A query sees those keys in its `range(first, stop)` that bias and mask allow."""

    query: jax.Array  # (B, T, N, H)
    context: Context
    first: jax.Array  # (B, T)
    stop: jax.Array  # (B, T)


class Visibility(NamedTuple):
    """Of one key block. All options reach the arithmetic in this form, so they share one kernel."""

    offsets: jax.Array  # (L, K, R, C): added to the scores, and minus infinity where a key is hidden.
    is_seen: jax.Array  # (L, K, C): whether any query of the block sees the key.


@dataclasses.dataclass(frozen=True)
class Tile:
    """Where a tile's queries stand, and how it reads their keys. Nothing here rounds."""

    config: Config
    dtype: jnp.dtype
    context: Context
    request: jax.Array  # (L, Q). Padding has 0, but a block's first query is real.
    index: jax.Array  # (L, Q)
    first: jax.Array  # (L, Q)
    stop: jax.Array  # (L, Q)

    @classmethod
    def at(cls, coordinates: jax.Array, config: Config, dtype: jnp.dtype, context: Context) -> Self:
        """`coordinates` is a tile of what `block_coordinates` gives."""
        return cls(config, dtype, context, *jnp.unstack(coordinates, axis=2))

    def by_key_head(self, x: jax.Array) -> jax.Array:
        """`(L, Q, N, X)` to `(L, K, R, X)`."""
        blocks, queries, heads, width = x.shape
        key_heads = self.context.key.shape[2]
        x = x.reshape(blocks, queries, key_heads, heads // key_heads, width)
        return lax.collapse(x.swapaxes(1, 2), 2, 4).astype(self.dtype)

    def by_query(self, x: jax.Array) -> jax.Array:
        """The inverse of `by_key_head`."""
        blocks, key_heads, rows, width = x.shape
        x = x.reshape(blocks, key_heads, self.config.queries, rows // self.config.queries, width)
        return lax.collapse(x.swapaxes(1, 2), 2, 4)

    def read(
        self, cache: jax.Array, block: jax.Array, clean: Callable[[jax.Array], jax.Array] = lambda x: x
    ) -> jax.Array:
        """Returns a block `(L, K, C, X)` of keys or values. Past the cache's end it repeats the last."""
        _, keys, heads, _ = cache.shape
        slots = self.request[:, :1, None] * keys + jnp.minimum(self._key_indices(block), keys - 1)[None, None]
        rows = slots * heads + jnp.arange(heads, dtype=jnp.int32)[None, :, None]
        x = lax.collapse(cache, 0, 3).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return lax.optimization_barrier(clean(x.astype(self.dtype)))

    def over_key_blocks(
        self, step: Callable[[jax.Array, Visibility, _State], _State], state: _State, heads: int
    ) -> _State:
        """Runs `state = step(block, visibility, state)` over the blocks that any query may see. `heads` is N.

        The visibility is made an iteration ahead, so that reading it from arrays of any size is not fused
        with arithmetic.
        """

        def visibility(block: jax.Array) -> Visibility:
            offsets = self._offsets(block)
            offsets = self.by_key_head(
                jnp.broadcast_to(offsets, (*offsets.shape[:2], heads, self.config.keys))
            )
            return Visibility(offsets, (offsets != -jnp.inf).any(2))

        def body(block: jax.Array, carried: tuple[Visibility, _State]) -> tuple[Visibility, _State]:
            return visibility(block + 1), step(block, *carried)

        sees_keys = self.first < self.stop
        begin = jnp.where(sees_keys, self.first, jnp.iinfo(jnp.int32).max).min() // self.config.keys
        end = -(-jnp.where(sees_keys, self.stop, 0).max() // self.config.keys)
        _, state = fori_loop(begin, end, body, (visibility(begin), state))
        return state

    def _key_indices(self, block: jax.Array) -> jax.Array:
        return block * self.config.keys + jnp.arange(self.config.keys, dtype=jnp.int32)

    def _offsets(self, block: jax.Array) -> jax.Array:
        """`(L, Q, N or 1, C)`."""
        keys = self._key_indices(block)[None, None, None]

        def part(x: jax.Array) -> jax.Array:
            heads = jnp.arange(x.shape[1], dtype=jnp.int32)[None, None, :, None]
            return x.at[self.request[:, :1, None, None], heads, self.index[..., None, None], keys].get(
                mode="clip"
            )

        _, _, bias, mask = self.context
        visible = (self.first[..., None, None] <= keys) & (keys < self.stop[..., None, None])
        if mask is not None:
            visible &= part(mask)
        offsets = jnp.zeros((), self.dtype) if bias is None else part(bias).astype(self.dtype)
        return jnp.where(visible, offsets, -jnp.inf)


def to_blocks(x: jax.Array, queries: int) -> jax.Array:
    """`(B, T, ...)` to `(blocks, Q, ...)`, padded with zeros."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % queries)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(x.shape[0] * x.shape[1] // queries, queries, *x.shape[2:])


def from_blocks(x: jax.Array, operands: Operands) -> jax.Array:
    """The inverse of `to_blocks`."""
    requests, length = operands.stop.shape
    return x.reshape(requests, x.shape[0] // requests * x.shape[1], *x.shape[2:])[:, :length]


def block_coordinates(operands: Operands, queries: int) -> jax.Array:
    """`(blocks, Q, 4)`: each query's request, index, first and stop. Padding gets `stop == 0`."""
    request, index = jnp.indices(operands.stop.shape, jnp.int32)
    return to_blocks(jnp.stack([request, index, operands.first, operands.stop], 2), queries)


def dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)


def masked_scores(q: jax.Array, k: jax.Array, offsets: jax.Array) -> jax.Array:
    return jnp.where(offsets == -jnp.inf, -jnp.inf, dot("lkrh,lkch->lkrc", q, k) + offsets)


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def canonical_zero(x: jax.Array) -> jax.Array:
    """Drops the sign of zero, which adding the zeros of an unseen block can change."""
    return jnp.where(x == 0, 0, x)
