"""Attention and its gradient on blocks of one fixed shape.

A run is a fixed number of consecutive queries of one request, and a tile holds one run in each of its lanes.
A tile meets the keys in blocks that start at multiples of the block size, in rising order, with an online
softmax. A block that a query does not see leaves its state as it was, bit for bit. So it does not matter
which blocks are visited for the sake of its neighbours, nor how long the cache is.

In shapes, L is lanes, Q queries in a run, K key heads, G query heads for each of those, R = Q * G, and C keys
in a block. All options reach the arithmetic as one array of offsets to the scores, so they share a kernel.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._errors import InputError
from jaxfront.determinism.invariant._devices import varying_like
from jaxfront.determinism.invariant._tiles import Arrays, loop, map_tiles, scan_tiles
from jaxfront.determinism.invariant._types import accumulator, one_nan

_GRADIENT_QUERIES = 32


class Plan(NamedTuple):
    scale: float
    lanes: int
    queries: int
    keys: int


class Operands(NamedTuple):
    """A query sees those keys in its `range(first, stop)` that bias and mask allow."""

    query: jax.Array  # (B, T, N, H)
    key: jax.Array  # (B, S, K, H)
    value: jax.Array  # (B, S, K, V)
    bias: Any  # None, or broadcasts to (B, N, T, S)
    mask: Any  # likewise
    first: Any  # (B, T)
    stop: Any  # (B, T)


def forward(plan: Plan, operands: Operands) -> Arrays:
    """Returns the result, each head's largest score, and its sum of `exp(score - largest)`."""
    if (vectors := math.prod(operands.key.shape[:3])) >= 2**31:  # `_Tile.read` numbers them in int32.
        raise InputError(
            f"key has {vectors:,} vectors on one device, and attention takes fewer than {2**31:,}; "
            "give fewer requests in a call."
        )

    def attend(tiles: Arrays, shared: Arrays) -> Arrays:
        query, places = tiles
        tile = _Tile(plan, accumulator(query.dtype), *jnp.unstack(places, axis=2), *shared)
        q = tile.by_key_head(query) * plan.scale

        def step(block: jax.Array, offsets: jax.Array, seen: jax.Array, state: Arrays) -> Arrays:
            largest, total, weighted = state
            scores = _scores(q, tile.read(tile.key, block), offsets)
            # A weight of zero does not hide a NaN from a matrix product.
            v = tile.read(tile.value, block, lambda v: jnp.where(seen[..., None], v, 0))
            new = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - jnp.where(new == -jnp.inf, 0, new))
            decay = jnp.where(new == largest, 1, jnp.exp(largest - new))
            total = total * decay + weights.sum(-1, keepdims=True)
            return [new, total, weighted * decay + _weigh(plan, weights, v, offsets)]

        largest = jnp.full_like(q[..., :1], -jnp.inf)
        start = [
            largest,
            jnp.zeros_like(largest),
            jnp.zeros_like(q, shape=(*q.shape[:3], tile.value.shape[-1])),
        ]
        largest, total, weighted = tile.over_blocks(step, start)
        result = _one_zero(weighted / jnp.where(total == 0, 1, total))
        return [tile.by_query(result).astype(query.dtype), tile.by_query(largest), tile.by_query(total)]

    runs = [_runs(operands.query, plan.queries), _places(operands, plan.queries)]
    shared = operands[1:5]
    if len(runs[0]) <= plan.lanes:
        results = map_tiles(attend, plan.lanes, runs, shared)
    else:
        # A tile takes as long as its longest lane, so runs of like length go together.
        order = jnp.argsort(-(-runs[1][..., -1].max(1) // plan.keys))
        results = map_tiles(attend, plan.lanes, [x[order] for x in runs], shared)
        back = (
            jnp.zeros_like(order)
            .at[order]
            .set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
        )
        results = [y[back] for y in results]
    return [_requests(y, operands) for y in results]


def backward(plan: Plan, operands: Operands, results: Arrays, cotangent: jax.Array) -> tuple:
    """Returns the gradients of the query, key and value, and that of the scores if there is a bias.

    A tile is one run here, so the gradients of a request's keys are summed in the order of its queries.
    """
    plan = plan._replace(lanes=1, queries=_GRADIENT_QUERIES)
    dtype = accumulator(operands.query.dtype)

    def pull_back(sums: Any, tiles: Arrays, shared: Arrays) -> tuple[Any, Arrays]:
        tile = _Tile(plan, dtype, *jnp.unstack(tiles[5], axis=2), *shared)
        q, result, largest, total, g = map(tile.by_key_head, tiles[:5])
        q *= plan.scale
        mean = (g * result).sum(-1, keepdims=True)
        finite_q, finite_g = _finite(q), jnp.where(total == 0, 0, g)

        def add(table: jax.Array, term: jax.Array, *corner: Any) -> jax.Array:
            corner = tuple(jnp.int32(i) for i in corner)
            return lax.dynamic_update_slice(
                table, lax.dynamic_slice(table, corner, term.shape) + term, corner
            )

        def step(block: jax.Array, offsets: jax.Array, _: jax.Array, state: tuple) -> tuple:
            dq, (dk, dv, dscores) = state
            # What is not finite and is seen has already made `largest`, `total` or `mean` so.
            k, v = tile.read(tile.key, block, _finite), tile.read(tile.value, block, _finite)
            hidden = offsets == -jnp.inf
            weights = jnp.where(hidden, 0, jnp.exp(jnp.minimum(_scores(q, k, offsets) - largest, 0)) / total)
            ds = jnp.where(hidden, 0, weights * (_dot("lkrv,lkcv->lkrc", g, v) - mean))
            request, start = tile.request[0, 0], block * plan.keys
            dk = add(dk, _dot("lkrc,lkrh->lkch", ds, finite_q), request, 0, start, 0)
            dv = add(dv, _dot("lkrc,lkrv->lkcv", weights, finite_g), request, 0, start, 0)
            if dscores is not None:
                dscores = add(dscores, tile.by_query(ds), request, tile.index[0, 0], 0, start)
            return dq + _dot("lkrc,lkch->lkrh", ds, k), (dk, dv, dscores)

        dq, sums = tile.over_blocks(step, (jnp.zeros_like(q), sums))
        return sums, [_one_zero(tile.by_query(dq * plan.scale)).astype(operands.query.dtype)]

    def zeros(*shape: int) -> jax.Array:
        return varying_like(jnp.zeros(shape, dtype), operands)

    requests, length, heads, _ = operands.query.shape
    _, keys, key_heads, _ = operands.key.shape
    room = keys + -keys % plan.keys
    sums = (
        zeros(requests, key_heads, room, operands.key.shape[-1]),
        zeros(requests, key_heads, room, operands.value.shape[-1]),
        None if operands.bias is None else zeros(requests, length + -length % plan.queries, heads, room),
    )
    runs = [_runs(x, plan.queries) for x in (operands.query, *results, cotangent)]
    (dk, dv, dscores), (dq,) = scan_tiles(
        pull_back, sums, 1, [*runs, _places(operands, plan.queries)], operands[1:5]
    )
    dk, dv = (
        one_nan(_one_zero(d[:, :, :keys].swapaxes(1, 2).astype(x.dtype)))
        for d, x in ((dk, operands.key), (dv, operands.value))
    )
    return (
        _requests(dq, operands),
        dk,
        dv,
        None if dscores is None else dscores[:, :length, :, :keys].swapaxes(1, 2),
    )


@dataclasses.dataclass(frozen=True)
class _Tile:
    """Where a tile's queries stand, and how it reads their keys. Nothing here rounds."""

    plan: Plan
    dtype: jnp.dtype
    request: jax.Array  # (L, Q); padding has 0, but a run's first query is real
    index: jax.Array  # (L, Q)
    first: jax.Array  # (L, Q)
    stop: jax.Array  # (L, Q)
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    mask: jax.Array | None

    def by_key_head(self, x: jax.Array) -> jax.Array:
        """`(L, Q, K * G, X)` to `(L, K, R, X)`."""
        lanes, queries, heads, width = x.shape
        key_heads = self.key.shape[2]
        x = x.reshape(lanes, queries, key_heads, heads // key_heads, width)
        return lax.collapse(x.swapaxes(1, 2), 2, 4).astype(self.dtype)

    def by_query(self, x: jax.Array) -> jax.Array:
        """The inverse of `by_key_head`."""
        lanes, key_heads, rows, width = x.shape
        x = x.reshape(lanes, key_heads, self.plan.queries, rows // self.plan.queries, width)
        return lax.collapse(x.swapaxes(1, 2), 2, 4)

    def read(self, cache: jax.Array, block: jax.Array, clean: Callable = lambda x: x) -> jax.Array:
        """Returns a block `(L, K, C, X)` of keys or values. Past the cache's end it repeats the last."""
        _, keys, heads, _ = cache.shape
        slots = self.request[:, :1, None] * keys + jnp.minimum(self._columns(block), keys - 1)[None, None]
        rows = slots * heads + jnp.arange(heads, dtype=jnp.int32)[None, :, None]
        x = lax.collapse(cache, 0, 3).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return lax.optimization_barrier(clean(x.astype(self.dtype)))

    def over_blocks(self, step: Callable, state: Any) -> Any:
        """Runs `state = step(block, offsets, seen, state)` over the blocks that any query may see.

        `offsets` is `(L, K, R, C)`, and minus infinity where a key is hidden. `seen` is `(L, K, C)`. Both
        are made a turn ahead, so that reading them from arrays of any size is not fused with arithmetic.
        """
        rows = jax.tree.leaves(state)[0].shape[2]
        heads = self.key.shape[2] * rows // self.plan.queries

        def ahead(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            offsets = self._offsets(block)
            offsets = self.by_key_head(jnp.broadcast_to(offsets, (*offsets.shape[:2], heads, self.plan.keys)))
            return offsets, (offsets != -jnp.inf).any(2)

        def turn(block: jax.Array, carried: tuple) -> tuple:
            return ahead(block + 1), step(block, *carried[0], carried[1])

        live = self.first < self.stop
        begin = jnp.where(live, self.first, jnp.iinfo(jnp.int32).max).min() // self.plan.keys
        end = -(-jnp.where(live, self.stop, 0).max() // self.plan.keys)
        return loop(begin, end, turn, (ahead(begin), state))[1]

    def _columns(self, block: jax.Array) -> jax.Array:
        return block * self.plan.keys + jnp.arange(self.plan.keys, dtype=jnp.int32)

    def _offsets(self, block: jax.Array) -> jax.Array:
        """`(L, Q, N or 1, C)`."""
        columns = self._columns(block)[None, None, None]

        def part(x: jax.Array) -> jax.Array:
            heads = jnp.arange(x.shape[1], dtype=jnp.int32)[None, None, :, None]
            place = self.request[:, :1, None, None], heads, self.index[..., None, None], columns
            return x.at[place].get(mode="clip")

        visible = (self.first[..., None, None] <= columns) & (columns < self.stop[..., None, None])
        if self.mask is not None:
            visible &= part(self.mask)
        bias = jnp.zeros((), self.dtype) if self.bias is None else part(self.bias).astype(self.dtype)
        return jnp.where(visible, bias, -jnp.inf)


def _runs(x: jax.Array, queries: int) -> jax.Array:
    """`(B, T, ...)` to `(runs, Q, ...)`, padded with zeros."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % queries)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(x.shape[0] * x.shape[1] // queries, queries, *x.shape[2:])


def _requests(x: jax.Array, operands: Operands) -> jax.Array:
    """The inverse of `_runs`."""
    requests, length = operands.stop.shape
    return x.reshape(requests, x.shape[0] // requests * x.shape[1], *x.shape[2:])[:, :length]


def _places(operands: Operands, queries: int) -> jax.Array:
    """`(runs, Q, 4)`: the request, index, first and stop of `_Tile`. Padding gets `stop == 0`."""
    return _runs(
        jnp.stack([*jnp.indices(operands.stop.shape, jnp.int32), operands.first, operands.stop], 2), queries
    )


def _dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)


def _scores(q: jax.Array, k: jax.Array, offsets: jax.Array) -> jax.Array:
    return jnp.where(offsets == -jnp.inf, -jnp.inf, _dot("lkrh,lkch->lkrc", q, k) + offsets)


def _weigh(plan: Plan, weights: jax.Array, v: jax.Array, offsets: jax.Array) -> jax.Array:
    """Returns `weights @ v`. A value that is not finite spoils only those queries of a run that see it."""

    def carefully() -> jax.Array:
        spoilt = (~jnp.isfinite(v).all(-1)[:, :, None] & (offsets != -jnp.inf)).any(-1, keepdims=True)
        return jnp.where(spoilt, jnp.nan, _dot("lkrc,lkcv->lkrv", weights, _finite(v)))

    product = _dot("lkrc,lkcv->lkrv", weights, v)
    return product if plan.queries == 1 else lax.cond(jnp.isfinite(product.sum()), lambda: product, carefully)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _one_zero(x: jax.Array) -> jax.Array:
    """Drops the sign of zero, which adding the zeros of an unseen block can change."""
    return jnp.where(x == 0, 0, x)
