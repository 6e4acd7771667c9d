"""A digest for each row, with the statistics that say how large a difference is."""

import dataclasses
import math
from types import ModuleType
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._hash._digest import row_digests, rows_may_be_sharded, seal_rows
from jaxfront.determinism._hash._leaves import as_array, element_words, is_key
from jaxfront.determinism._hash._mixing import namespace
from jaxfront.determinism._hash._one_pass import scan_long_rows
from jaxfront.determinism._types import Array

MAX_INDEX = np.int32(2**31 - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What `fingerprint` keeps of each row of a tensor. A pytree, so it can be sliced and stacked.

    Attributes:
        digest: `uint32[..., 2]`, the digest of each row.
        sum: `float32[...]`. Its last bits may depend on the batch and the device.
        max: `float32[...]`; NaN if the row holds one, and -inf if it is empty.
        argmax: `int32[...]`, the first place of the maximum.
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

    Args:
        logits: any array of numbers, booleans or PRNG keys, with up to 2**31 - 1 elements in a row.

    Raises:
        InputError: for any other value.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxfront import determinism
        >>> determinism.fingerprint(jnp.array([[0.0, 2.0], [3.0, 1.0]])).argmax
        Array([1, 0], dtype=int32)
    """
    x = as_array(logits, "logits")
    if isinstance(x, jax.Array):
        return _fingerprint_on_device(x, x.shape[-1:])
    return jax.device_put(fingerprint_rows(x, x.shape[-1:]))


def can_scan(values: Array) -> TypeGuard[jax.Array]:
    """Whether `_one_pass` takes these magnitudes."""
    if not isinstance(values, jax.Array) or values.dtype != np.float32:
        return False
    return 0 < values.shape[-1] <= int(MAX_INDEX) and not rows_may_be_sharded(values)


def fingerprint_rows(x: Array, row_shape: tuple[int, ...]) -> Fingerprint:
    """The fingerprint of each row of `x`, or of each element if `row_shape` is `()`. Stays where `x` is."""
    values = magnitudes(x)
    dtype = str(x.dtype)
    if row_shape and can_scan(values):
        rows, window = scan_long_rows(element_words(x), values)
        digests = jnp.stack(seal_rows(rows.lanes, dtype, row_shape), -1)
        _, offset = _first_maximum(window.values)
        return Fingerprint(digests, rows.total, rows.peak, jnp.add(window.start, offset), dtype, row_shape)
    values = values if row_shape else values[..., None]
    with np.errstate(over="ignore", invalid="ignore"):
        peak, argmax = _first_maximum(values)
        total = values.astype(np.float32).sum(axis=-1)
    digests = namespace(x).stack(row_digests(x, row_shape), -1)
    # Only inside this library does a fingerprint hold NumPy arrays.
    return Fingerprint(digests, total, peak, argmax, dtype, row_shape)  # type: ignore[arg-type]


def magnitudes(x: Array) -> Array:
    """`x` as real numbers of at least 32 bits."""
    if is_key(x):
        return element_words(x)[-1]
    if isinstance(x, jax.Array):
        x = jax.lax.stop_gradient(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return namespace(x).abs(x)
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


def _first_maximum(values: Array) -> tuple[Array, Array]:
    """The float32 maximum and the argmax of the last axis. On CPU, two reductions beat XLA's argmax."""
    xp = namespace(values)
    *leading, length = values.shape
    if length == 0:
        return xp.full(leading, -np.inf, np.float32), xp.zeros(leading, np.int32)
    columns = flat_indices(xp, (length,), values.ndim)
    peak = values.max(axis=-1)
    at_peak = xp.where(values == peak[..., None], columns, MAX_INDEX)
    at_nan = xp.where(values != values, columns, MAX_INDEX)
    if not isinstance(values, jax.Array) or rows_may_be_sharded(values):
        place, nan = at_peak.min(axis=-1), at_nan.min(axis=-1)
    else:
        # Variadic for the same reason as the digest's sum: XLA then fuses it with its producers.
        place, nan = jax.lax.reduce((at_peak, at_nan), (MAX_INDEX, MAX_INDEX), _minima, (values.ndim - 1,))
    # `peak` cannot be trusted to be NaN: see `nan_propagating_max`.
    has_nan = nan < MAX_INDEX
    return xp.where(has_nan, np.float32(np.nan), peak.astype(np.float32)), xp.where(has_nan, nan, place)


def _minima(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    return jnp.minimum(a[0], b[0]), jnp.minimum(a[1], b[1])


def flat_indices(xp: ModuleType, shape: tuple[int, ...], ndim: int) -> Array:
    """Numbers the elements of `shape` in row-major order, as the last axes of `ndim`."""
    count = math.prod(shape)
    if count > MAX_INDEX:
        raise InputError(f"A run of {count} entries is too long for an int32 argmax; reshape or split it.")
    return xp.arange(count, dtype=np.int32).reshape((1,) * (ndim - len(shape)) + shape)


_fingerprint_on_device = jax.jit(fingerprint_rows, static_argnums=1)
