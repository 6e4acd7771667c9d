"""A row's digest, sum and maximum in one pass over memory, in the forms that XLA vectorises."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront.determinism._hash._hash import Array, Lanes, namespace, position_terms

_INT32 = np.iinfo(np.int32)
_MINUS_INFINITY_BITS = np.uint32(0xFF800000)
# A long row is scanned in blocks, so that only the block with the maximum is read again for the argmax.
_BLOCK = 1024
_FEWEST_BLOCKS = 4


class Scan(NamedTuple):
    """For each row: the sums that `seal` makes a digest of, and the sum and maximum of the values."""

    lanes: Lanes
    total: Array
    peak: Array


def highest(peaks: Array, axis: int | tuple[int, ...]) -> Array:
    """The maximum of floats, and NaN if there is one. On CPU, XLA's own drops NaNs at some shapes."""
    xp = namespace(peaks)
    return xp.where(xp.isnan(peaks).any(axis), np.float32(np.nan), peaks.max(axis, initial=-np.inf))


def scan_rows(words: Sequence[Array], values: Array) -> Scan:
    """Reduces the last axis, which is not empty, of the elements' `words` and their float32 `values`."""
    return _reduce([*position_terms(words), values])


def scan_long_rows(words: Sequence[Array], values: Array) -> tuple[Scan, Array, Array]:
    """As `scan_rows`, and the start and the values of a stretch of each row that holds its first maximum."""
    *leading, length = values.shape
    blocks, axis = length // _BLOCK, values.ndim - 1
    if blocks < _FEWEST_BLOCKS:
        return scan_rows(words, values), np.int32(0), values
    operands, edge = [*position_terms(words), values], blocks * _BLOCK
    parts = _reduce([x[..., :edge].reshape(*leading, blocks, _BLOCK) for x in operands])
    if edge < length:
        tail = _reduce([x[..., None, edge:] for x in operands])
        parts = jax.tree.map(lambda *both: jnp.concatenate(both, axis), parts, tail)
    lanes = parts.lanes[0].sum(axis, np.uint32), parts.lanes[1].sum(axis, np.uint32)
    block = jax.lax.argmax(parts.peak, axis, np.int32)
    start = jnp.minimum(block * np.int32(_BLOCK), np.int32(length - _BLOCK))

    def stretch(row: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(row, start, _BLOCK)

    for _ in leading:
        stretch = jax.vmap(stretch)
    return Scan(lanes, parts.total.sum(axis), highest(parts.peak, axis)), start, stretch(values, start)


def _reduce(operands: Sequence[Array]) -> Scan:
    """One variadic reduction, which XLA fuses with its producers.

    A float maximum would keep the loop from being vectorised, so integer extremes of the bits stand in for
    it. As int32, floats with a clear sign bit keep their order, NaN on top, and the others come below them
    in reverse. As uint32, a NaN with its sign bit set is above all else.
    """
    first, second, values = operands
    signed, unsigned = (jax.lax.bitcast_convert_type(values, dtype) for dtype in (np.int32, np.uint32))
    zero = np.uint32(0)
    steps = (jax.lax.add, jax.lax.add, jax.lax.add, jax.lax.max, jax.lax.min, jax.lax.max)
    first, second, total, most, least, top = jax.lax.reduce(
        (first, second, values, signed, signed, unsigned),
        (zero, zero, np.float32(0), np.int32(_INT32.min), np.int32(_INT32.max), zero),
        lambda left, right: tuple(step(a, b) for step, a, b in zip(steps, left, right, strict=True)),
        (values.ndim - 1,),
    )
    peak = jax.lax.bitcast_convert_type(jnp.where(most >= 0, most, least), np.float32)
    return Scan((first, second), total, jnp.where(top > _MINUS_INFINITY_BITS, np.float32(np.nan), peak))
