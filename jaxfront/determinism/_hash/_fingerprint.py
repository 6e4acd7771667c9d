"""Per-row digests, with the figures that say how large a difference is."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._hash._digest import merge_digests, row_digests, rows_may_be_sharded, seal_rows
from jaxfront.determinism._hash._hash import Array, namespace, on_device
from jaxfront.determinism._hash._leaves import as_array, element_words, is_key
from jaxfront.determinism._hash._one_pass import highest, scan_long_rows, scan_rows

_MAX_INDEX = np.int32(2**31 - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What `fingerprint` keeps of each row of a tensor. A pytree, so it can be sliced and stacked.

    Attributes:
        digest: uint32[..., 2], the digest of each row.
        sum: float32[...]. Its last bits may depend on the batch and the device.
        max: float32[...]; NaN if the row holds one, and -inf if it is empty.
        argmax: int32[...], the first place of the maximum.
        dtype: the name of the tensor's type.
        row_shape: `(n,)` for rows of n elements, and `()` for a scalar.
    """

    digest: jax.Array
    sum: jax.Array
    max: jax.Array
    argmax: jax.Array
    dtype: str = dataclasses.field(metadata={"static": True})
    row_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor."""
        return self.sum.shape + self.row_shape


def fingerprint(logits: jax.typing.ArrayLike) -> Fingerprint:
    """Returns the digest, sum, maximum and argmax of each row (the last axis). Works under jit.

    `fingerprint(x).digest[i]` equals `digest(x[i])`, so it depends neither on the batch nor on the row's
    place in it. A scalar is one row. Complex numbers are summarised by their magnitudes.

    >>> fingerprint(jnp.array([[0.0, 2.0], [3.0, 1.0]])).argmax
    Array([1, 0], dtype=int32)
    """
    x = as_array(logits, "logits")
    if on_device(x):
        return _fingerprint_on_device(x, x.shape[-1:])
    return jax.device_put(_fingerprint(x, x.shape[-1:]))


def summarise(tensor: Array | Fingerprint, keep: int) -> Array:
    """A new uint32[..., 6] array with an entry for each index of the first `keep` axes of `tensor`.

    An entry is the digest of the part at that index, the bits of its float32 sum and maximum, and the row
    and the column of that maximum. Nothing waits for the device.
    """
    sample = tensor.digest if isinstance(tensor, Fingerprint) else tensor
    return (_summarise_on_device if on_device(sample) else _summarise)(tensor, keep)


def summarise_whole(tensor: Array | Fingerprint) -> Array:
    """`summarise(tensor, 0)`. On one device, only the row with the maximum is searched for the argmax."""
    is_matrix = on_device(tensor) and len(tensor.shape) == 2 and 0 not in tensor.shape
    return _summarise_matrix(tensor) if is_matrix and jax.device_count() == 1 else summarise(tensor, 0)


@jax.jit
def _summarise_matrix(x: jax.Array) -> jax.Array:
    values, dtype = _magnitudes(x), str(x.dtype)
    if not _can_scan(values):
        return _summarise(x, 0)
    rows = scan_rows(element_words(x), values)
    lanes = merge_digests(seal_rows(rows.lanes, dtype, x.shape[1:]), dtype, x.shape, 0)
    row = jax.lax.argmax(rows.peak, 0, np.int32)
    column = jax.lax.argmax(values[row], 0, np.int32)
    return _pack(*lanes, rows.total.sum(), rows.peak[row], row, column)


def _can_scan(values: Array) -> bool:
    is_float32 = on_device(values) and values.dtype == np.float32
    return is_float32 and 0 < values.shape[-1] <= _MAX_INDEX and not rows_may_be_sharded(values)


def _fingerprint(x: Array, row_shape: tuple[int, ...]) -> Fingerprint:
    xp = namespace(x)
    values, dtype = _magnitudes(x), str(x.dtype)
    if row_shape and _can_scan(values):
        rows, start, stretch = scan_long_rows(element_words(x), values)
        digests = jnp.stack(seal_rows(rows.lanes, dtype, row_shape), -1)
        place = start + _first_maximum(stretch)[1]
        return Fingerprint(digests, rows.total, rows.peak, place, dtype, row_shape)
    values = values if row_shape else values[..., None]
    with np.errstate(over="ignore", invalid="ignore"):
        peak, place = _first_maximum(values)
        total = values.astype(np.float32).sum(axis=-1)
    return Fingerprint(xp.stack(row_digests(x, row_shape), -1), total, peak, place, dtype, row_shape)


def _magnitudes(x: Array) -> Array:
    """`x` as real numbers of at least 32 bits."""
    if is_key(x):
        return element_words(x)[-1]
    if on_device(x):
        x = jax.lax.stop_gradient(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return abs(x)
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


def _first_maximum(values: Array) -> tuple[Array, Array]:
    """The float32 maximum and the argmax of the last axis. On CPU, two reductions beat XLA's argmax."""
    xp = namespace(values)
    *leading, length = values.shape
    if length == 0:
        return xp.full(leading, -np.inf, np.float32), xp.zeros(leading, np.int32)
    columns = _indices(xp, (length,), values.ndim)
    peak = values.max(axis=-1)
    at_peak = xp.where(values == peak[..., None], columns, _MAX_INDEX)
    at_nan = xp.where(values != values, columns, _MAX_INDEX)
    if not on_device(values) or rows_may_be_sharded(values):
        place, nan = at_peak.min(axis=-1), at_nan.min(axis=-1)
    else:
        # Variadic for the same reason as the digest's sum: XLA then fuses it with its producers.
        place, nan = jax.lax.reduce((at_peak, at_nan), (_MAX_INDEX, _MAX_INDEX), _minima, (values.ndim - 1,))
    # `peak` cannot be trusted to be NaN: see `highest`.
    has_nan = nan < _MAX_INDEX
    return xp.where(has_nan, np.float32(np.nan), peak.astype(np.float32)), xp.where(has_nan, nan, place)


def _minima(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    return jnp.minimum(a[0], b[0]), jnp.minimum(a[1], b[1])


def _indices(xp: Any, shape: tuple[int, ...], ndim: int) -> Array:
    """Numbers the elements of `shape` in row-major order, as the last axes of `ndim`."""
    count = math.prod(shape)
    if count > _MAX_INDEX:
        raise InputError(f"A run of {count} entries is too long for an int32 argmax; reshape or split it.")
    return xp.arange(count, dtype=np.int32).reshape((1,) * (ndim - len(shape)) + shape)


def _summarise(tensor: Array | Fingerprint, keep: int) -> Array:
    rows = tensor if isinstance(tensor, Fingerprint) else _fingerprint(tensor, tensor.shape[keep:][-1:])
    xp = namespace(rows.digest)
    lanes = merge_digests((rows.digest[..., 0], rows.digest[..., 1]), rows.dtype, rows.shape, keep)
    # The axes are reduced where they are: a reshape would refuse some explicit shardings.
    axes, row_counts = tuple(range(keep, rows.sum.ndim)), rows.sum.shape[keep:]
    numbers = _indices(xp, row_counts, rows.sum.ndim)
    with np.errstate(over="ignore", invalid="ignore"):
        total = rows.sum.sum(axes)
        peak = highest(rows.max, axes)
    holds_peak = (rows.max == xp.expand_dims(peak, axes)) | xp.isnan(rows.max)
    row = xp.where(holds_peak, numbers, _MAX_INDEX).min(axes, initial=max(numbers.size - 1, 0))
    column = xp.where(numbers == xp.expand_dims(row, axes), rows.argmax, 0).sum(axes, np.int32)
    return _pack(*lanes, total, peak, row, column)


def _pack(*figures: Array) -> Array:
    return namespace(*figures).stack([figure.view(np.uint32) for figure in figures], -1)


_fingerprint_on_device = jax.jit(_fingerprint, static_argnums=1)
_summarise_on_device = jax.jit(_summarise, static_argnums=1)
