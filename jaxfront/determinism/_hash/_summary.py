"""Six words for each record of a log, computed on the device.

They are the two lanes of the digest, the bits of the float32 sum and maximum, and the row and the column of
that maximum. Two indices, unlike one flat index, fit in 32 bits each.
"""

import dataclasses
import struct

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._digest import merge_digests, seal_rows
from jaxfront.determinism._hash._fingerprint import (
    MAX_INDEX,
    Fingerprint,
    can_scan,
    fingerprint_rows,
    flat_indices,
    magnitudes,
)
from jaxfront.determinism._hash._leaves import as_array, element_words, leaf_name
from jaxfront.determinism._hash._mixing import namespace
from jaxfront.determinism._hash._one_pass import nan_propagating_max, scan_rows
from jaxfront.determinism._types import Array

_WORDS = struct.Struct("=2I2f2I")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summary:
    """What `summary` returns. A pytree with one leaf.

    Attributes:
        words: `uint32[tensors, 6]`: for each tensor its digest (two words), the bits of its float32 sum and
            maximum, and the row and the column of that maximum.
        tensors: the name, type and shape of each.
    """

    words: jax.Array
    tensors: tuple[tuple[str, str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})

    def sum(self, name: str) -> float:
        """Returns the float32 sum of the tensor `name`. Waits for the device.

        Raises:
            InputError: if there is no such tensor.
        """
        names = [tensor[0] for tensor in self.tensors]
        if name not in names:
            raise InputError(f"This summary has no tensor {name!r}; give one of {names}.")
        return float(np.asarray(self.words).view(np.float32)[names.index(name), 2])


def summary(pytree: PyTree) -> Summary:
    """Does inside jit all that `Recorder.record` would do on the device for the arrays in `pytree`.

    Recording the result writes the same records as recording `pytree`, at the least cost to a short step.
    Give it to `record` alone: it is for whole tensors, not for requests. The recorder keeps the result
    itself, so do not donate it.

    Args:
        pytree: arrays and fingerprints.

    Example:
        >>> import jax
        >>> from jaxfront import determinism
        >>> jax.jit(determinism.summary)({"loss": 1.5}).sum("loss")
        1.5
    """
    words = []
    tensors = []
    for path, leaf in jax.tree.leaves_with_path(pytree, is_leaf=lambda node: isinstance(node, Fingerprint)):
        name = leaf_name(path)
        tensor = leaf if isinstance(leaf, Fingerprint) else as_array(leaf, name)
        is_matrix = isinstance(tensor, jax.Array) and tensor.ndim == 2 and tensor.size > 0
        words.append(
            _summarise_matrix(tensor) if is_matrix and jax.device_count() == 1 else summarise(tensor, 0)
        )
        tensors.append((name, str(tensor.dtype), tensor.shape))
    return Summary(jnp.stack(words) if words else jnp.zeros((0, 6), np.uint32), tuple(tensors))


def summarise(tensor: Array | Fingerprint, keep: int) -> Array:
    """A new `uint32[..., 6]` with the words of each index of the first `keep` axes. It does not wait."""
    sample = tensor.digest if isinstance(tensor, Fingerprint) else tensor
    return (_summarise_on_device if isinstance(sample, jax.Array) else _summarise)(tensor, keep)


def read_words(data: bytes, index: int, shape: tuple[int, ...]) -> tuple[str, float, float, int]:
    """The digest, sum, maximum and row-major argmax of a part of `shape`, whose words are number `index`."""
    first, second, total, peak, row, column = _WORDS.unpack_from(data, index * _WORDS.size)
    return f"{first << 32 | second:016x}", total, peak, row * shape[-1] + column if shape else 0


def _summarise(tensor: Array | Fingerprint, keep: int) -> Array:
    rows = tensor if isinstance(tensor, Fingerprint) else fingerprint_rows(tensor, tensor.shape[keep:][-1:])
    xp = namespace(rows.digest)
    lanes = merge_digests((rows.digest[..., 0], rows.digest[..., 1]), rows.dtype, rows.shape, keep)
    # The axes are reduced where they are: a reshape would refuse some explicit shardings.
    axes = tuple(range(keep, rows.sum.ndim))
    row_numbers = flat_indices(xp, rows.sum.shape[keep:], rows.sum.ndim)
    with np.errstate(over="ignore", invalid="ignore"):
        total = rows.sum.sum(axes)
        peak = nan_propagating_max(rows.max, axes)
    holds_peak = (rows.max == xp.expand_dims(peak, axes)) | xp.isnan(rows.max)
    row = xp.where(holds_peak, row_numbers, MAX_INDEX).min(axes, initial=max(row_numbers.size - 1, 0))
    column = xp.where(row_numbers == xp.expand_dims(row, axes), rows.argmax, 0).sum(axes, np.int32)
    return _pack(*lanes, total, peak, row, column)


_summarise_on_device = jax.jit(_summarise, static_argnums=1)


@jax.jit
def _summarise_matrix(x: jax.Array) -> Array:
    """`summarise(x, 0)` on one device, where only the row with the maximum is searched for the argmax."""
    values = magnitudes(x)
    if not can_scan(values):
        return _summarise(x, 0)
    rows = scan_rows(element_words(x), values)
    lanes = merge_digests(seal_rows(rows.lanes, str(x.dtype), x.shape[1:]), str(x.dtype), x.shape, 0)
    row = jax.lax.argmax(rows.peak, 0, np.int32)
    column = jax.lax.argmax(values[row], 0, np.int32)
    return _pack(*lanes, rows.total.sum(), rows.peak[row], row, column)


def _pack(*values: Array) -> Array:
    return namespace(*values).stack([value.view(np.uint32) for value in values], -1)
