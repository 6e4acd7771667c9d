"""A row's digest, sum and maximum in one pass over memory, in the forms that XLA vectorises."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront.determinism._hash._mixing import Lanes, namespace, position_terms
from jaxfront.determinism._types import Array

_INT32 = np.iinfo(np.int32)
_MINUS_INFINITY_BITS = np.uint32(0xFF800000)
# A long row is scanned in blocks, so that only the block with the maximum is read again for the argmax.
_BLOCK = 1024
_FEWEST_BLOCKS = 4


class Scan(NamedTuple):
    """For each row: the sums that `seal` makes a digest of, and the sum and maximum of the values."""

    lanes: Lanes
    total: jax.Array
    peak: jax.Array


class Window(NamedTuple):
    """For each row: consecutive values that hold its first maximum, and the column at which they start."""

    start: jax.Array | np.int32
    values: jax.Array


def nan_propagating_max(peaks: Array, axis: int | tuple[int, ...]) -> jax.Array:
    """The maximum of floats, and NaN if there is one. On CPU, XLA's own drops NaNs at some shapes."""
    xp = namespace(peaks)
    return xp.where(xp.isnan(peaks).any(axis), np.float32(np.nan), peaks.max(axis, initial=-np.inf))


def scan_rows(words: Sequence[Array], values: Array) -> Scan:
    """Reduces the last axis, which is not empty, of the elements' `words` and their float32 `values`."""
    return _reduce([*position_terms(words), values])


def scan_long_rows(words: Sequence[Array], values: jax.Array) -> tuple[Scan, Window]:
    """As `scan_rows`, and where to look for each row's argmax."""
    *leading, length = values.shape
    blocks = length // _BLOCK
    if blocks < _FEWEST_BLOCKS:
        return scan_rows(words, values), Window(np.int32(0), values)
    axis = values.ndim - 1
    edge = blocks * _BLOCK
    operands = [*position_terms(words), values]
    parts = _reduce([x[..., :edge].reshape(*leading, blocks, _BLOCK) for x in operands])
    if edge < length:
        tail = _reduce([x[..., None, edge:] for x in operands])
        parts = jax.tree.map(lambda *both: jnp.concatenate(both, axis), parts, tail)
    lanes = parts.lanes[0].sum(axis, np.uint32), parts.lanes[1].sum(axis, np.uint32)
    block = jax.lax.argmax(parts.peak, axis, np.int32)
    start = jnp.minimum(block * np.int32(_BLOCK), np.int32(length - _BLOCK))

    def slice_block(row: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(row, start, _BLOCK)

    for _ in leading:
        slice_block = jax.vmap(slice_block)
    rows = Scan(lanes, parts.total.sum(axis), nan_propagating_max(parts.peak, axis))
    return rows, Window(start, slice_block(values, start))


def _reduce(operands: Sequence[Array]) -> Scan:
    """One variadic reduction, which XLA fuses with its producers.

    A float maximum would keep the loop from being vectorised, so integer extremes of the bits stand in for
    it. As int32, floats with a clear sign bit keep their order, NaN on top, and the others come below them
    in reverse. As uint32, a NaN with its sign bit set is above all else.
    """
    first, second, values = operands
    signed = jax.lax.bitcast_convert_type(values, np.int32)
    unsigned = jax.lax.bitcast_convert_type(values, np.uint32)
    arrays, identities, reducers = zip(
        (first, np.uint32(0), jax.lax.add),
        (second, np.uint32(0), jax.lax.add),
        (values, np.float32(0), jax.lax.add),
        (signed, np.int32(_INT32.min), jax.lax.max),
        (signed, np.int32(_INT32.max), jax.lax.min),
        (unsigned, np.uint32(0), jax.lax.max),
        strict=True,
    )
    first, second, total, signed_max, signed_min, unsigned_max = jax.lax.reduce(
        arrays,
        identities,
        lambda left, right: tuple(reducer(a, b) for reducer, a, b in zip(reducers, left, right, strict=True)),
        (values.ndim - 1,),
    )
    peak = jax.lax.bitcast_convert_type(jnp.where(signed_max >= 0, signed_max, signed_min), np.float32)
    has_negative_nan = unsigned_max > _MINUS_INFINITY_BITS
    return Scan((first, second), total, jnp.where(has_negative_nan, np.float32(np.nan), peak))
