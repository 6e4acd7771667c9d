"""Any function of rows, made invariant along with its gradient."""

import dataclasses
import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._leaves import is_key
from jaxfront.determinism._types import Function
from jaxfront.determinism.invariant._sharding import on_each_device
from jaxfront.determinism.invariant._tiles import (
    Arrays,
    TileFunction,
    example_tile,
    map_tiles,
    split,
    vmap_as_rows,
)

TILE = 16

# Tiles hold PRNG keys as their data. This has the type of each array that is such data, and None for the
# others.
_KeyTypes: TypeAlias = tuple[jnp.dtype | None, ...]


def rowwise(fn: Function, *rows: PyTree, tile: int = TILE) -> PyTree:
    """Returns `fn(*rows)`, computed `tile` rows at a time so that no row's bits depend on the batch.

    Code between the invariant ops can depend on the batch too: XLA may fuse `a * b + c` into one rounding in
    one shape and not in another. So put rotary embeddings, activations and sampling in `rowwise`. Outside
    `jit`, each new function object is compiled anew.

    Args:
        fn: takes arrays of `tile` rows, some of them zeros for padding, and returns a pytree of such arrays.
            Row `i` of its results must depend on row `i` of its arguments alone. It may close over weights.
        *rows: arrays, or pytrees of them, with one leading axis of the same length.
        tile: the rows in a tile, a power of two. A batch costs a whole number of tiles, and results have the
            same bits only for the same `tile`. On a CPU, 8 suits float32 batches of at most 8 rows.

    Raises:
        InputError: if the leading axes differ, or `fn` does not return one row for each row.

    Example:
        >>> import jax
        >>> from jaxfront.determinism import invariant
        >>> gate = up = jax.numpy.ones((3, 8))
        >>> invariant.rowwise(lambda gate, up: jax.nn.silu(gate) * up, gate, up).shape
        (3, 8)
    """
    tile = whole_number("tile", tile, minimum=1)
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, rows))
    shapes = [x.shape for x in leaves]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise InputError(f"rows have shapes {shapes}; give arrays whose leading axes have the same length.")
    return on_each_device(functools.partial(_rowwise, fn, tile), jax.tree.unflatten(structure, leaves))


def _rowwise(fn: Function, tile: int, *rows: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(rows)
    key_types = _key_types(leaves)
    leaves = [_key_data(x) for x in leaves]
    examples = _wrap_keys([example_tile(x, tile) for x in leaves], key_types)
    # Tracing turns what `fn` closes over into arguments, which the rules for `grad` and `vmap` can see.
    traced, outputs = jax.make_jaxpr(fn, return_shape=True)(*jax.tree.unflatten(structure, examples))
    outputs, output_structure = jax.tree.flatten(outputs)
    for y in outputs:
        if y.shape[:1] != (tile,):
            raise InputError(f"fn made shape {y.shape} from {tile} rows; return one row for each row.")
    jaxpr = traced.jaxpr
    shared = list(traced.consts)
    if any(isinstance(x, jax.core.Tracer) for x in shared):
        # From jax 0.12 a jaxpr holds its constants, and the caches that it goes into must hold no tracers.
        evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr)
        jaxpr = jax.make_jaxpr(evaluate)(shared, *examples).jaxpr
    results = map_rows(_Traced(jaxpr, key_types), tile, leaves, shared)
    results = _wrap_keys(results, _key_types(outputs))
    return jax.tree.unflatten(output_structure, results)


@dataclasses.dataclass(frozen=True)
class _Traced:
    """A jaxpr as a tile function. Equal ones share a compilation."""

    jaxpr: core.Jaxpr
    key_types: _KeyTypes

    def __call__(self, tiles: Arrays, shared: Arrays) -> Arrays:
        arguments = [*shared, *_wrap_keys(tiles, self.key_types)]
        # What `fn` closed over is either the jaxpr's constants or its first arguments.
        constants = len(arguments) - len(self.jaxpr.invars)
        results = jax.core.eval_jaxpr(self.jaxpr, arguments[:constants], *arguments[constants:])
        return [_key_data(y) for y in results]


def _key_types(arrays: Arrays) -> _KeyTypes:
    return tuple(x.dtype if is_key(x) else None for x in arrays)


def _key_data(x: jax.typing.ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return jax.random.key_data(x) if is_key(x) else x


def _wrap_keys(arrays: Arrays, key_types: _KeyTypes) -> Arrays:
    return [
        x if dtype is None else jax.random.wrap_key_data(x, dtype=dtype)  # type: ignore[arg-type]
        for x, dtype in zip(arrays, key_types, strict=True)
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _map_rows(fn: TileFunction, tile: int, rows: Arrays, shared: PyTree) -> Arrays:
    return vmap_as_rows(functools.partial(map_tiles, fn, tile))(rows, shared)


def _forward(
    fn: TileFunction, tile: int, rows: Arrays, shared: PyTree
) -> tuple[Arrays, tuple[Arrays, PyTree]]:
    return _map_rows(fn, tile, rows, shared), (rows, shared)


def _backward(
    fn: TileFunction, tile: int, saved: tuple[Arrays, PyTree], cotangents: Arrays
) -> tuple[list[jax.Array | None], PyTree]:
    rows, shared = saved
    # Integers have no gradients.
    float_outputs = [i for i, g in enumerate(cotangents) if g.dtype != jax.dtypes.float0]
    float_inputs = [i for i, x in enumerate(rows) if jnp.issubdtype(x.dtype, jnp.inexact)]
    cotangents = [cotangents[i] for i in float_outputs]
    input_count = len(rows)

    def float_results(tiles: Arrays, shared: PyTree) -> Arrays:
        results = fn(tiles, shared)
        return [results[i] for i in float_outputs]

    def pull_back_tile(tiles: Arrays, shared: PyTree) -> Arrays:
        _, pull_back = jax.vjp(lambda inputs: float_results(inputs, shared), list(tiles[:input_count]))
        (gradients,) = pull_back(list(tiles[input_count:]))
        return [gradients[i] for i in float_inputs]

    gradients = _map_rows(pull_back_tile, tile, [*rows, *cotangents], shared)
    by_input = dict(zip(float_inputs, gradients, strict=True))
    # The gradient of shared arrays is a sum over the batch, so it needs no loop. The padding repeats a real
    # row, since `fn` may have no finite derivative at zero.
    tiles = [split(x, tile, "edge") for x in rows]
    _, pull_back = jax.vjp(lambda arrays: jax.vmap(float_results, (0, None))(tiles, arrays), shared)
    (shared_gradient,) = pull_back([split(g, tile) for g in cotangents])
    return [by_input.get(i) for i in range(input_count)], shared_gradient


_map_rows.defvjp(_forward, _backward)

# `map_tiles` for use under `vmap` and `grad`. `fn` is hashable and closes over no arrays.
map_rows = jax.jit(_map_rows, static_argnums=(0, 1))
