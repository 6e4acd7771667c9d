"""A function and its arguments, from which batches of any of their rows can be made and run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.determinism._checks import _batch_axes
from jaxfront.determinism._checks._batch_axes import Layout
from jaxfront.determinism._checks._outputs import named_outputs, same_bits
from jaxfront.determinism._hash._leaves import host_copy, is_key
from jaxfront.determinism._trace._tracing import flatten_call
from jaxfront.determinism._types import Array, Function

# One row's part of each array that has a batch axis, by the array's index.
_RowValues: TypeAlias = dict[int, np.ndarray]


@dataclasses.dataclass
class Output:
    """A leaf of the function's result, and the layouts that it may have: none if it has no batch axis."""

    name: str
    layouts: list[Layout]


class BatchedFunction:
    """`fn` as a function of arrays alone, compiled once for each batch size.

    Attributes:
        rows: the number of rows in the arguments.
        axes: the batch axis of each array that has one, by its index among the arrays.
        traced: gives the function as traced at a batch size.
    """

    def __init__(self, fn: Function, args: tuple[PyTree, ...], in_axes: PyTree) -> None:
        arrays, call = flatten_call(fn, args)
        self.axes, self.rows = _batch_axes.input_axes(args, in_axes)
        self._on_host = {index: host_copy(arrays[index]) for index in self.axes}
        self._arrays = [x if index in self.axes else jnp.asarray(x) for index, x in enumerate(arrays)]
        self._program = jax.jit(call)
        self.traced = functools.cache(self._trace)

    def arguments(self, rows: Sequence[int], replace: tuple[int, _RowValues] | None = None) -> list[Array]:
        """The arrays for a batch of `rows`. With `replace`, the row at a place gets other values."""
        arrays = list(self._arrays)
        for index, axis in self.axes.items():
            batch = self._on_host[index].take(rows, axis)
            if replace is not None:
                place, values = replace
                np.moveaxis(batch, axis, 0)[place] = values[index]
            arrays[index] = _placed_like(batch, arrays[index])
        return arrays

    def run(self, rows: Sequence[int]) -> list[np.ndarray]:
        """The leaves of the output for a batch of `rows`."""
        self.traced(len(rows))  # Refuses a size that the function does not take.
        return [host_copy(x) for x in jax.tree.leaves(self._program(*self.arguments(rows)))]

    def perturbations(self, row: int) -> list[_RowValues]:
        """Other values for `row`: far ones, which change most, and near ones, which take its branches."""
        random = np.random.default_rng(0)
        far: _RowValues = {}
        near: _RowValues = {}
        for index, axis in self.axes.items():
            rows = np.moveaxis(self._on_host[index], axis, 0)
            own = rows[row]
            near[index] = own
            if jnp.issubdtype(own.dtype, jnp.inexact):
                near[index] = own * (1 + random.uniform(0.01, 0.03, own.shape)) + 1e-3 * (not own.any())
            far[index] = next((other for other in rows if not same_bits(other, own)), near[index])
        return [far, near]

    def outputs(self, sizes: Sequence[int], out_axes: PyTree) -> list[Output]:
        """The leaves of the result. `sizes` are the batch sizes that will be tried, in rising order."""
        size = sizes[0]
        result = self.traced(size).out_info
        leaves = named_outputs(result)
        axes: Sequence[object]
        if isinstance(out_axes, str) and out_axes == "infer":
            larger = sizes[1] if len(sizes) > 1 else 2 * size
            self.require_same_structure(size, larger)
            grown = jax.tree.leaves(self.traced(larger).out_info)
            axes = [
                _batch_axes.growing_axis(name, (small.shape, large.shape), (size, larger))
                for (name, small), large in zip(leaves, grown, strict=True)
            ]
        else:
            axes = _batch_axes.axis_of_each_leaf("out_axes", out_axes, result)
        return [
            Output(name, _batch_axes.possible_layouts(name, leaf.shape, axis, size))
            for (name, leaf), axis in zip(leaves, axes, strict=True)
        ]

    def require_same_structure(self, size: int, other: int) -> None:
        first, second = self.traced(size).out_tree, self.traced(other).out_tree
        if first != second:
            raise InputError(
                f"fn returns {first} at batch size {size} and {second} at {other}; return one structure."
            )

    def _trace(self, size: int) -> jax.stages.Traced:
        try:
            return self._program.trace(*self.arguments([0] * size))
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"fn cannot be traced at batch size {size} ({cause}); "
                "give in_axes=None for each argument with no batch axis, or the batch_sizes= that fn takes."
            ) from error


def _placed_like(batch: np.ndarray, original: Array) -> Array:
    """`batch` with the key type and the sharding of the argument from which it was taken."""
    if not isinstance(original, jax.Array):
        return batch
    placed: Array = batch
    if is_key(original):
        placed = jax.random.wrap_key_data(jnp.asarray(batch), impl=jax.random.key_impl(original))
    return jax.device_put(placed, original.sharding) if original.committed else placed
