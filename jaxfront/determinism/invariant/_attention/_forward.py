"""Attention's forward pass: an online softmax over the key blocks."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._errors import InputError
from jaxfront.determinism.invariant._attention._tile import (
    Config,
    Context,
    Operands,
    Tile,
    Visibility,
    block_coordinates,
    canonical_zero,
    dot,
    finite_or_zero,
    from_blocks,
    masked_scores,
    to_blocks,
)
from jaxfront.determinism.invariant._dtypes import accumulator
from jaxfront.determinism.invariant._tiles import Arrays, map_tiles


class Results(NamedTuple):
    """Attention's output, and the statistics from which the backward pass rebuilds its weights."""

    output: jax.Array  # (B, T, N, V)
    largest: jax.Array  # (B, T, N, 1): the largest score.
    total: jax.Array  # (B, T, N, 1): the sum of exp(score - largest).


class _RunningSoftmax(NamedTuple):
    largest: jax.Array  # (L, K, R, 1)
    total: jax.Array  # (L, K, R, 1)
    weighted: jax.Array  # (L, K, R, V): the sum of exp(score - largest) * value.


def forward(config: Config, operands: Operands) -> Results:
    vectors = math.prod(operands.context.key.shape[:3])
    if vectors >= 2**31:  # `Tile.read` numbers them in int32.
        raise InputError(
            f"key has {vectors:,} vectors on one device, and attention takes fewer than {2**31:,}; "
            "give fewer requests in a call."
        )
    queries = to_blocks(operands.query, config.queries)
    coordinates = block_coordinates(operands, config.queries)
    attend = functools.partial(map_tiles, functools.partial(_attend_tile, config), config.query_blocks)
    if len(queries) <= config.query_blocks:
        results = attend([queries, coordinates], operands.context)
    else:
        # A tile takes as long as the block that sees the most keys, so blocks that see as many go together.
        stops = coordinates[..., -1].max(1)
        order = jnp.argsort(-(-stops // config.keys))
        results = attend([queries[order], coordinates[order]], operands.context)
        inverse = _inverse_permutation(order)
        results = [y[inverse] for y in results]
    return Results(*(from_blocks(y, operands) for y in results))


def _attend_tile(config: Config, tiles: Arrays, context: Context) -> Arrays:
    query, coordinates = tiles
    tile = Tile.at(coordinates, config, accumulator(query.dtype), context)
    q = tile.by_key_head(query) * config.scale

    def step(block: jax.Array, visibility: Visibility, state: _RunningSoftmax) -> _RunningSoftmax:
        scores = masked_scores(q, tile.read(context.key, block), visibility.offsets)
        # Hidden values are zeroed, since a weight of zero does not hide a NaN from a matrix product.
        v = tile.read(context.value, block, lambda v: jnp.where(visibility.is_seen[..., None], v, 0))
        largest = jnp.maximum(state.largest, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - jnp.where(largest == -jnp.inf, 0, largest))
        decay = jnp.where(largest == state.largest, 1, jnp.exp(state.largest - largest))
        return _RunningSoftmax(
            largest=largest,
            total=state.total * decay + weights.sum(-1, keepdims=True),
            weighted=state.weighted * decay + _weighted_values(config, weights, v, visibility.offsets),
        )

    lowest = jnp.full_like(q[..., :1], -jnp.inf)
    start = _RunningSoftmax(
        largest=lowest,
        total=jnp.zeros_like(lowest),
        weighted=jnp.zeros_like(q, shape=(*q.shape[:3], context.value.shape[-1])),
    )
    largest, total, weighted = tile.over_key_blocks(step, start, heads=query.shape[2])
    output = canonical_zero(weighted / jnp.where(total == 0, 1, total))
    return [tile.by_query(output).astype(query.dtype), tile.by_query(largest), tile.by_query(total)]


def _weighted_values(config: Config, weights: jax.Array, v: jax.Array, offsets: jax.Array) -> jax.Array:
    """Returns `weights @ v`. A value that is not finite spoils only those queries of a block that see it."""

    def query_by_query() -> jax.Array:
        is_spoilt = (~jnp.isfinite(v).all(-1)[:, :, None] & (offsets != -jnp.inf)).any(-1, keepdims=True)
        return jnp.where(is_spoilt, jnp.nan, dot("lkrc,lkcv->lkrv", weights, finite_or_zero(v)))

    product = dot("lkrc,lkcv->lkrv", weights, v)
    if config.queries == 1:
        return product
    return lax.cond(jnp.isfinite(product.sum()), lambda: product, query_by_query)


def _inverse_permutation(order: jax.Array) -> jax.Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
