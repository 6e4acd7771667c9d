"""Which axis of each argument and output is the batch."""

from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._leaves import leaf_name
from jaxfront.determinism._trace._tracing import is_array

Shape: TypeAlias = tuple[int, ...]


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


def input_axes(args: tuple[PyTree, ...], in_axes: PyTree) -> tuple[dict[int, int], int]:
    """The batch axis of each array that has one, by its index among the arrays; and the number of rows."""
    given = axis_of_each_leaf("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)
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


def axis_of_each_leaf(option: str, axes: PyTree, tree: PyTree) -> list[object]:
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


def growing_axis(name: str, shapes: tuple[Shape, Shape], sizes: tuple[int, int]) -> int | None:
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


def possible_layouts(name: str, shape: Shape, axis: object, size: int) -> list[Layout]:
    """Of an output that has `shape` at batch size `size`. One without a batch axis has none."""
    if axis is None:
        return []
    axis = _valid_axis("out_axes", axis, name, shape)
    if shape[axis] % size:
        raise InputError(f"Axis {axis} of {name!r}, of shape {shape}, does not hold {size} rows.")
    return [Layout(axis), Layout(axis, is_interleaved=True)] if shape[axis] > size else [Layout(axis)]


def _valid_axis(option: str, axis: object, name: str, shape: Shape) -> int:
    if isinstance(axis, int | np.integer) and not isinstance(axis, bool) and -len(shape) <= axis < len(shape):
        return int(axis) % len(shape)
    raise InputError(
        f"{option} gives axis {axis!r} for {name!r}, of shape {shape}; give one of its axes, or None "
        "if it has no batch axis."
    )
