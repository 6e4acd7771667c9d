"""Any function of rows, made invariant along with its gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxfront._core._errors import InputError, whole_number
from jaxfront.determinism._hash._leaves import is_key
from jaxfront.determinism.invariant._devices import on_each_device
from jaxfront.determinism.invariant._tiles import (
    Arrays,
    TileFunction,
    example_tile,
    map_tiles,
    split,
    vmap_as_rows,
)

TILE = 16


def rowwise(fn: Callable[..., Any], *rows: Any, tile: int = TILE) -> Any:
    """Returns `fn(*rows)`, computed `tile` rows at a time so that no row's bits depend on the batch.

    Args:
        fn: takes arrays of `tile` rows and returns a pytree of such arrays. Row `i` of its results must
            depend on row `i` of its arguments alone. It may close over weights.
        *rows: arrays, or pytrees of them, with one leading axis of the same length.
        tile: the rows in a tile. Results have the same bits only for the same `tile`.

    >>> rowwise(lambda gate, up: jax.nn.silu(gate) * up, jnp.ones((3, 8)), jnp.ones((3, 8))).shape
    (3, 8)
    """
    tile = whole_number("tile", tile, minimum=1)
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, rows))
    shapes = [x.shape for x in leaves]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise InputError(f"rows have shapes {shapes}; give arrays whose leading axes have the same length.")
    return on_each_device(functools.partial(_rowwise, fn, tile), jax.tree.unflatten(structure, leaves))


def _rowwise(fn: Callable[..., Any], tile: int, *rows: Any) -> Any:
    leaves, structure = jax.tree.flatten(rows)
    key_kinds = tuple(jax.random.key_impl(x) if is_key(x) else None for x in leaves)
    leaves = [_key_data(x) for x in leaves]
    examples = _wrap_keys([example_tile(x, tile) for x in leaves], key_kinds)
    # Tracing turns what `fn` closes over into arguments, which the rules for `grad` and `vmap` can see.
    traced, outputs = jax.make_jaxpr(fn, return_shape=True)(*jax.tree.unflatten(structure, examples))
    outputs, output_structure = jax.tree.flatten(outputs)
    for y in outputs:
        if y.shape[:1] != (tile,):
            raise InputError(f"fn made shape {y.shape} from {tile} rows; return one row for each row.")
    jaxpr, shared = traced.jaxpr, list(traced.consts)
    if any(isinstance(x, jax.core.Tracer) for x in shared):
        # From jax 0.12 a jaxpr holds its constants, and the caches that it goes into must hold no tracers.
        evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr)
        jaxpr = jax.make_jaxpr(evaluate)(shared, *examples).jaxpr
    results = map_rows(_Traced(jaxpr, key_kinds), tile, leaves, shared)
    results = [
        jax.random.wrap_key_data(x, dtype=y.dtype) if is_key(y) else x
        for x, y in zip(results, outputs, strict=True)
    ]
    return jax.tree.unflatten(output_structure, results)


@dataclasses.dataclass(frozen=True)
class _Traced:
    """A jaxpr as a tile function. Equal ones share a compilation."""

    jaxpr: Any
    key_kinds: tuple

    def __call__(self, tiles: Arrays, shared: Arrays) -> Arrays:
        arguments = [*shared, *_wrap_keys(tiles, self.key_kinds)]
        constants = len(arguments) - len(self.jaxpr.invars)
        return [
            _key_data(y)
            for y in jax.core.eval_jaxpr(self.jaxpr, arguments[:constants], *arguments[constants:])
        ]


def _key_data(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return jax.random.key_data(x) if is_key(x) else x


def _wrap_keys(arrays: Arrays, kinds: tuple) -> Arrays:
    return [
        jax.random.wrap_key_data(x, impl=kind) if kind else x for x, kind in zip(arrays, kinds, strict=True)
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _map_rows(fn: TileFunction, tile: int, rows: Arrays, shared: Any) -> Arrays:
    return vmap_as_rows(functools.partial(map_tiles, fn, tile))(rows, shared)


def _forward(fn: TileFunction, tile: int, rows: Arrays, shared: Any) -> tuple[Arrays, tuple]:
    return _map_rows(fn, tile, rows, shared), (rows, shared)


def _backward(fn: TileFunction, tile: int, saved: tuple, cotangents: Arrays) -> tuple[list, Any]:
    rows, shared = saved
    count = len(rows)
    real = [i for i, g in enumerate(cotangents) if g.dtype != jax.dtypes.float0]
    wanted = [i for i, x in enumerate(rows) if jnp.issubdtype(x.dtype, jnp.inexact)]
    cotangents = [cotangents[i] for i in real]

    def real_results(tiles: Arrays, shared: Any) -> Arrays:
        results = fn(tiles, shared)
        return [results[i] for i in real]

    def pull_back(tiles: Arrays, shared: Any) -> Arrays:
        _, pull = jax.vjp(lambda x: real_results(x, shared), list(tiles[:count]))
        (gradients,) = pull(list(tiles[count:]))
        return [gradients[i] for i in wanted]

    by_row = dict(zip(wanted, _map_rows(pull_back, tile, [*rows, *cotangents], shared), strict=True))
    # The gradient of shared arrays is a sum over the batch, so it needs no loop. The padding repeats a real
    # row, since `fn` may have no finite derivative at zero.
    tiles = [split(x, tile, "edge") for x in rows]
    _, pull = jax.vjp(lambda arrays: jax.vmap(real_results, (0, None))(tiles, arrays), shared)
    return [by_row.get(i) for i in range(count)], pull([split(g, tile) for g in cotangents])[0]


_map_rows.defvjp(_forward, _backward)

# `map_tiles` for use under `vmap` and `grad`. `fn` is hashable and closes over no arrays.
map_rows = jax.jit(_map_rows, static_argnums=(0, 1))
