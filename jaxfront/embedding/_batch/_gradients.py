"""Checks the gradients of one step's batches and adds them up by key."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._scatter import set_distinct
from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._batch._distinct import deduplicate
from jaxfront.embedding._batch._segments import take
from jaxfront.embedding._types import Array


def _checked(batch: object, grads: object, dim: int) -> Array:
    if not isinstance(batch, Batch):
        raise InputError(f"update got a {type(batch).__name__} for a batch. Pass what lookup returned.")
    if isinstance(grads, jax.core.Tracer):
        raise InputError("grads is being traced. Return it from the jitted step, and call update outside.")
    shape = (len(batch._keys), dim)
    if not isinstance(grads, jax.Array | np.ndarray):
        found = f"a {type(grads).__name__}"
    elif grads.shape != shape or not jnp.issubdtype(grads.dtype, jnp.floating):
        found = f"{grads.dtype}{list(grads.shape)}"
    else:
        # JAX may read a NumPy array after `update` has returned and the caller has reused it.
        return grads.astype(np.float32) if isinstance(grads, np.ndarray) else grads
    raise InputError(f"grads is {found}. Give the gradient with respect to batch.rows: float32{list(shape)}.")


def paired(batch: object, grads: object, dim: int) -> tuple[list[Batch], list[Array]]:
    """Returns `update`'s arguments as two lists of one length."""
    if not isinstance(batch, list | tuple):
        return paired([batch], [grads], dim)
    if not batch or not isinstance(grads, list | tuple) or len(grads) != len(batch):
        raise InputError(
            f"update got a list of {len(batch)} batches. Give one or more, with as many gradients."
        )
    return list(batch), [_checked(one, each, dim) for one, each in zip(batch, grads, strict=True)]


@jax.jit
def _add(total: jax.Array, positions: jax.Array, grads: jax.Array) -> jax.Array:
    # One batch's keys are distinct, so this needs no scatter that adds.
    return set_distinct(total, (positions,), take(total, positions) + grads.astype(jnp.float32))


class KeyUnion(NamedTuple):
    """The padded distinct keys of some batches and, if those are several, where each one's keys went."""

    keys: np.ndarray
    positions: np.ndarray | None

    @classmethod
    def of(cls, keys: Sequence[np.ndarray]) -> Self:
        if len(keys) == 1:
            return cls(keys[0], None)
        distinct = deduplicate(np.concatenate(keys))
        return cls(distinct.keys, distinct.positions)

    def summed(self, grads: Sequence[Array], device: jax.Device | None) -> Array:
        """Each key's gradient, added in the batches' order."""
        if self.positions is None:
            return grads[0]
        total = jnp.zeros((len(self.keys), grads[0].shape[1]), jnp.float32, device=device)
        start = 0
        for each in grads:
            total = _add(total, self.positions[start : start + len(each)], each)
            start += len(each)
        return total
