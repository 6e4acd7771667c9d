"""A function and its arguments, from which batches of any of their rows can be made and run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.determinism._checks._outputs import named_outputs, same_bits
from jaxfront.determinism._hash._leaves import host_copy, is_key, leaf_name
from jaxfront.determinism._trace._tracing import flatten_call, is_array
from jaxfront.determinism._types import Array, Function

# One row's part of each array that has a batch axis, by the array's index.
_RowValues: TypeAlias = dict[int, np.ndarray]
_Shape: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    """Where an output has its rows.

    A reshape may have merged the batch with another axis. A row is then one block of `axis` or, if
    `is_interleaved`, every `size`th index of it.
    """

    axis: int
    is_interleaved: bool = False

    def row(self, output: np.ndarray, place: int, size: int) -> np.ndarray:
        """The part of `output` that belongs to the row at `place` of a batch of `size`."""
        rows = np.moveaxis(output, self.axis, 0)
        length = len(rows) // size
        return rows[place::size] if self.is_interleaved else rows[place * length : (place + 1) * length]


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
        self.axes, self.rows = _input_axes(args, in_axes)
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
                _growing_axis(name, (small.shape, large.shape), (size, larger))
                for (name, small), large in zip(leaves, grown, strict=True)
            ]
        else:
            axes = _axis_of_each_leaf("out_axes", out_axes, result)
        return [
            Output(name, _possible_layouts(name, leaf.shape, axis, size))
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


def _input_axes(args: tuple[PyTree, ...], in_axes: PyTree) -> tuple[dict[int, int], int]:
    """The batch axis of each array that has one, by its index among the arrays; and the number of rows."""
    given = _axis_of_each_leaf("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)
    leaves = zip(jax.tree.leaves_with_path(args), given, strict=True)
    arrays = [(f"args/{leaf_name(path)}", x, axis) for (path, x), axis in leaves if is_array(x)]
    axes = {}
    names_by_length = {}
    for index, (name, x, axis) in enumerate(arrays):
        if axis is not None and x.ndim:
            axes[index] = _valid_axis("in_axes", axis, name, x.shape)
            names_by_length[x.shape[axes[index]]] = name
    if not axes:
        raise InputError("No argument has a batch axis; pass the batch as an array, with an axis in in_axes.")
    if len(names_by_length) > 1:
        found = " and ".join(f"{name!r} has {length}" for length, name in list(names_by_length.items())[:2])
        raise InputError(
            f"The arguments differ in their numbers of rows: {found}. Give None for each argument that has "
            "no batch axis, as in in_axes=(None, 0)."
        )
    (rows,) = names_by_length
    if rows < 2:
        raise InputError(f"The batch has {rows} row{'s' * (rows == 0)}; give at least two that differ.")
    return axes, rows


def _axis_of_each_leaf(option: str, axes: PyTree, tree: PyTree) -> list[object]:
    """The entry of `axes`, which is a prefix of `tree`, for each leaf. They are not yet checked."""
    found: list[object] = []
    try:
        jax.tree.map(
            lambda axis, part: found.extend([axis] * len(jax.tree.leaves(part))),
            axes,
            tree,
            is_leaf=lambda node: node is None,
        )
    except ValueError as error:
        raise InputError(
            f"{option} is {axes!r}, which does not fit; as for jax.vmap, give an axis or None, for all or "
            "for each."
        ) from error
    return found


def _growing_axis(name: str, shapes: tuple[_Shape, _Shape], sizes: tuple[int, int]) -> int | None:
    """The axis that is proportional to the batch size, of an output that has `shapes` at those `sizes`."""
    small, large = shapes
    if small == large:
        return None
    axes = [axis for axis, (a, b) in enumerate(zip(small, large, strict=False)) if a != b]
    if len(small) != len(large) or len(axes) > 1 or small[axes[0]] * sizes[1] != large[axes[0]] * sizes[0]:
        raise InputError(
            f"{name!r} has shape {small} at batch size {sizes[0]} and {large} at {sizes[1]}, so its rows "
            "cannot be told apart; return one axis that grows with the batch, or leave it out with "
            "out_axes=None."
        )
    return axes[0]


def _possible_layouts(name: str, shape: _Shape, axis: object, size: int) -> list[Layout]:
    """Of an output that has `shape` at batch size `size`. One without a batch axis has none."""
    if axis is None:
        return []
    axis = _valid_axis("out_axes", axis, name, shape)
    if shape[axis] % size:
        raise InputError(f"Axis {axis} of {name!r}, of shape {shape}, does not hold {size} rows.")
    return [Layout(axis), Layout(axis, is_interleaved=True)] if shape[axis] > size else [Layout(axis)]


def _valid_axis(option: str, axis: object, name: str, shape: _Shape) -> int:
    if isinstance(axis, int | np.integer) and not isinstance(axis, bool) and -len(shape) <= axis < len(shape):
        return int(axis) % len(shape)
    raise InputError(
        f"{option} gives axis {axis!r} for {name!r}, of shape {shape}; give one of its axes, or None "
        "if it has no batch axis."
    )
