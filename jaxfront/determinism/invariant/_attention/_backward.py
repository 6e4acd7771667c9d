"""Attention's backward pass.

A tile is one query block here, so the gradients of a request's keys are summed in the order of its queries.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.determinism.invariant._attention._forward import Results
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
from jaxfront.determinism.invariant._dtypes import accumulator, canonical_nan
from jaxfront.determinism.invariant._sharding import varying_like
from jaxfront.determinism.invariant._tiles import Arrays, scan_tiles

_QUERIES = 32


class Gradients(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    scores: jax.Array | None  # (B, N, T, S), if there is a bias.


class _Sums(NamedTuple):
    """The gradients that tiles add to. T and S are padded to whole blocks."""

    key: jax.Array  # (B, K, S, H)
    value: jax.Array  # (B, K, S, V)
    scores: jax.Array | None  # (B, T, N, S)


def backward(config: Config, operands: Operands, results: Results, cotangent: jax.Array) -> Gradients:
    config = config._replace(query_blocks=1, queries=_QUERIES)
    key, value, _, _ = operands.context
    zeros = _zero_sums(config, operands)
    blocks = [to_blocks(x, config.queries) for x in (operands.query, *results, cotangent)]
    blocks.append(block_coordinates(operands, config.queries))
    sums, (dq,) = scan_tiles(functools.partial(_pull_back_tile, config), zeros, 1, blocks, operands.context)
    length = operands.query.shape[1]
    keys = key.shape[1]

    def shaped_like(x: jax.Array, total: jax.Array) -> jax.Array:
        return canonical_nan(canonical_zero(total[:, :, :keys].swapaxes(1, 2).astype(x.dtype)))

    return Gradients(
        key=shaped_like(key, sums.key),
        value=shaped_like(value, sums.value),
        query=from_blocks(dq, operands),
        scores=None if sums.scores is None else sums.scores[:, :length, :, :keys].swapaxes(1, 2),
    )


def _zero_sums(config: Config, operands: Operands) -> _Sums:
    def zeros(*shape: int) -> jax.Array:
        return varying_like(jnp.zeros(shape, accumulator(operands.query.dtype)), operands)

    key, value, bias, _ = operands.context
    requests, length, heads, _ = operands.query.shape
    _, keys, key_heads, _ = key.shape
    padded_length = length + -length % config.queries
    padded_keys = keys + -keys % config.keys
    return _Sums(
        key=zeros(requests, key_heads, padded_keys, key.shape[-1]),
        value=zeros(requests, key_heads, padded_keys, value.shape[-1]),
        scores=None if bias is None else zeros(requests, padded_length, heads, padded_keys),
    )


def _pull_back_tile(config: Config, sums: _Sums, tiles: Arrays, context: Context) -> tuple[_Sums, Arrays]:
    """Adds one query block's terms to `sums`, and returns the gradient of its queries too."""
    query = tiles[0]
    tile = Tile.at(tiles[-1], config, accumulator(query.dtype), context)
    q, output, largest, total, g = map(tile.by_key_head, tiles[:-1])
    q *= config.scale
    # The mean of the weights' cotangents, under the weights.
    mean = (g * output).sum(-1, keepdims=True)
    finite_q = finite_or_zero(q)
    finite_g = jnp.where(total == 0, 0, g)

    def step(
        block: jax.Array, visibility: Visibility, state: tuple[jax.Array, _Sums]
    ) -> tuple[jax.Array, _Sums]:
        dq, (dk, dv, dscores) = state
        # What is not finite and is seen has already made `largest`, `total` or `mean` so.
        k = tile.read(context.key, block, finite_or_zero)
        v = tile.read(context.value, block, finite_or_zero)
        hidden = visibility.offsets == -jnp.inf
        scores = masked_scores(q, k, visibility.offsets)
        weights = jnp.where(hidden, 0, jnp.exp(jnp.minimum(scores - largest, 0)) / total)
        ds = jnp.where(hidden, 0, weights * (dot("lkrv,lkcv->lkrc", g, v) - mean))
        request = tile.request[0, 0]
        first_key = block * config.keys
        dk = _add_at(dk, dot("lkrc,lkrh->lkch", ds, finite_q), request, 0, first_key, 0)
        dv = _add_at(dv, dot("lkrc,lkrv->lkcv", weights, finite_g), request, 0, first_key, 0)
        if dscores is not None:
            dscores = _add_at(dscores, tile.by_query(ds), request, tile.index[0, 0], 0, first_key)
        return dq + dot("lkrc,lkch->lkrh", ds, k), _Sums(dk, dv, dscores)

    dq, sums = tile.over_key_blocks(step, (jnp.zeros_like(q), sums), heads=query.shape[2])
    return sums, [canonical_zero(tile.by_query(dq * config.scale)).astype(query.dtype)]


def _add_at(table: jax.Array, term: jax.Array, *corner: jax.Array | int) -> jax.Array:
    start = [jnp.int32(index) for index in corner]
    return lax.dynamic_update_slice(table, lax.dynamic_slice(table, start, term.shape) + term, start)
