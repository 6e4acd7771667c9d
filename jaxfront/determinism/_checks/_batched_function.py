"""A function and its arguments, from which batches of any rows can be made and their outputs taken apart."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._hash._leaves import is_key, leaf_name
from jaxfront.determinism._trace._outputs import host_copy, named_outputs, same_bits
from jaxfront.determinism._trace._tracing import is_array, take_call


class Layout(NamedTuple):
    """Where an output has its rows. A reshape may have merged the batch with an earlier axis."""

    axis: int
    is_minor: bool = False

    def row(self, output: np.ndarray, place: int, size: int) -> np.ndarray:
        rows = np.moveaxis(output, self.axis, 0)
        length = len(rows) // size
        return rows[place::size] if self.is_minor else rows[place * length : (place + 1) * length]


class BatchedFunction:
    """`fn` as a function of arrays alone, compiled once for each batch size.

    Attributes:
        rows: the number of rows in the arguments.
        axes: the batch axis of each array that has one, by its index among the arrays.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], in_axes: Any) -> None:
        self._arrays, call = take_call(fn, args)
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self.axes, self.rows = _batch_axes(args, in_axes)
        self._host = {index: host_copy(self._arrays[index]) for index in self.axes}
        self._arrays = [x if index in self.axes else jnp.asarray(x) for index, x in enumerate(self._arrays)]
        self._program = jax.jit(call)
        self.traced = functools.cache(self._trace)

    def arguments(self, rows: Sequence[int], replace: tuple[int, dict[int, Any]] | None = None) -> list[Any]:
        """The arrays for a batch of `rows`; with `replace`, the row at a place gets other values."""
        arrays = list(self._arrays)
        for index, axis in self.axes.items():
            original, batch = arrays[index], self._host[index].take(rows, axis)
            if replace is not None:
                np.moveaxis(batch, axis, 0)[replace[0]] = replace[1][index]
            arrays[index] = batch
            if is_key(original):
                arrays[index] = jax.random.wrap_key_data(
                    jnp.asarray(batch), impl=jax.random.key_impl(original)
                )
            if isinstance(original, jax.Array) and original.committed:
                arrays[index] = jax.device_put(arrays[index], original.sharding)
        return arrays

    def run(self, rows: Sequence[int]) -> list[np.ndarray]:
        """The leaves of the output for a batch of `rows`."""
        self.traced(len(rows))
        return [host_copy(x) for x in jax.tree.leaves(self._program(*self.arguments(rows)))]

    def stand_ins(self, row: int) -> list[dict[int, Any]]:
        """Other values for `row`: far ones, which change most, and near ones, which take its branches."""
        random = np.random.default_rng(0)
        far, near = {}, {}
        for index, axis in self.axes.items():
            rows = np.moveaxis(self._host[index], axis, 0)
            own = rows[row]
            other = next((x for x in rows if not same_bits(x, own)), None)
            near[index] = own
            if jnp.issubdtype(own.dtype, jnp.inexact):
                near[index] = own * (1 + random.uniform(0.01, 0.03, own.shape)) + 1e-3 * (not own.any())
            far[index] = near[index] if other is None else other
        return [far, near]

    def layouts(self, sizes: Sequence[int], out_axes: Any) -> list[tuple[str, list[Layout]]]:
        """The name of each output and the layouts that it may have, of which an unbatched one has none."""
        first = self.traced(sizes[0]).out_info
        names = [name for name, _ in named_outputs(first)]
        shapes = [x.shape for x in jax.tree.leaves(first)]
        if isinstance(out_axes, str) and out_axes == "infer":
            other = sizes[1] if len(sizes) > 1 else 2 * sizes[0]
            self.require_same_outputs(sizes[0], other)
            grown = [x.shape for x in jax.tree.leaves(self.traced(other).out_info)]
            axes = [
                _growing_axis(*facts, sizes[0], other) for facts in zip(names, shapes, grown, strict=True)
            ]
        else:
            axes = _leaf_axes("out_axes", out_axes, first)
        layouts: list[tuple[str, list[Layout]]] = []
        for name, shape, axis in zip(names, shapes, axes, strict=True):
            if axis is None:
                layouts.append((name, []))
                continue
            axis = _valid_axis("out_axes", axis, name, shape)
            if shape[axis] % sizes[0]:
                raise InputError(f"Axis {axis} of {name!r}, of shape {shape}, does not hold {sizes[0]} rows.")
            merged = shape[axis] > sizes[0]
            layouts.append((name, [Layout(axis), Layout(axis, True)] if merged else [Layout(axis)]))
        return layouts

    def require_same_outputs(self, size: int, other: int) -> None:
        first, second = self.traced(size).out_tree, self.traced(other).out_tree
        if first != second:
            raise InputError(
                f"fn returns {first} at batch size {size} and {second} at {other}; return one structure."
            )

    def _trace(self, size: int) -> Any:
        try:
            return self._program.trace(*self.arguments([0] * size))
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(
                f"fn cannot be traced at batch size {size} ({str(error).strip().partition(chr(10))[0]}); "
                "give in_axes=None for each argument with no batch axis, or the batch_sizes= that fn takes."
            ) from error


def _leaf_axes(option: str, axes: Any, tree: Any) -> list[Any]:
    """An entry of `axes`, which is a prefix of `tree`, for each leaf."""
    found: list[Any] = []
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


def _valid_axis(option: str, axis: object, name: str, shape: tuple[int, ...]) -> int:
    if (
        isinstance(axis, bool)
        or not isinstance(axis, int | np.integer)
        or not -len(shape) <= axis < len(shape)
    ):
        raise InputError(
            f"{option} gives axis {axis!r} for {name!r}, of shape {shape}; give one of its axes, or None "
            "if it has no batch axis."
        )
    return int(axis) % len(shape)


def _batch_axes(args: tuple[Any, ...], in_axes: Any) -> tuple[dict[int, int], int]:
    pairs = zip(jax.tree.leaves_with_path(args), _leaf_axes("in_axes", in_axes, args), strict=True)
    arrays = [(f"args/{leaf_name(path)}", x, axis) for (path, x), axis in pairs if is_array(x)]
    axes, lengths = {}, {}
    for index, (name, x, axis) in enumerate(arrays):
        if axis is not None and x.ndim:
            axes[index] = _valid_axis("in_axes", axis, name, x.shape)
            lengths[x.shape[axes[index]]] = name
    if not axes:
        raise InputError("No argument has a batch axis; pass the batch as an array, with an axis in in_axes.")
    if len(lengths) > 1:
        found = " and ".join(f"{name!r} has {length}" for length, name in list(lengths.items())[:2])
        raise InputError(
            f"The arguments differ in their numbers of rows: {found}. Give None for each argument that has "
            "no batch axis, as in in_axes=(None, 0)."
        )
    (rows,) = lengths
    if rows < 2:
        raise InputError(f"The batch has {rows} row{'s' * (rows == 0)}; give at least two that differ.")
    return axes, rows


def _growing_axis(
    name: str, small: tuple[int, ...], large: tuple[int, ...], size: int, other: int
) -> int | None:
    if small == large:
        return None
    axes = [axis for axis, (a, b) in enumerate(zip(small, large, strict=False)) if a != b]
    if len(small) != len(large) or len(axes) > 1 or small[axes[0]] * other != large[axes[0]] * size:
        raise InputError(
            f"{name!r} has shape {small} at batch size {size} and {large} at {other}, so its rows cannot be "
            "told apart; return one axis that grows with the batch, or leave it out with out_axes=None."
        )
    return axes[0]
