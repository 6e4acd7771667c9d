"""Brings arrays to the host without waiting for a device, also where other processes hold parts of them."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront.determinism._types import Array


def start_transfer(name: str, array: Array) -> Array:
    """Returns `array`, which is on its way to the host."""
    if isinstance(array, jax.core.Tracer):
        raise InputError(
            f"{name!r} cannot be recorded inside jit, grad or vmap; return its fingerprint from the function "
            "and record that."
        )
    if isinstance(array, jax.Array) and not is_spread(array):
        array.copy_to_host_async()
    return array


def copy_integers(name: str, value: npt.ArrayLike) -> Array:
    """A copy of `value` that is on the host or on its way there."""
    if isinstance(value, jax.Array):
        array = start_transfer(name, value.copy())
    else:
        try:
            array = np.array(value)
        except ValueError as error:
            raise InputError(f"{name} has rows of different lengths; pad them to one.") from error
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise InputError(f"{name} has shape {array.shape} and type {array.dtype}; give integers.")
    return array


def are_ready(arrays: Iterable[Array]) -> bool:
    """Whether reading `arrays` would not wait for a device."""
    return all(array.is_ready() for array in arrays if hasattr(array, "is_ready"))


def to_host(array: Array) -> np.ndarray:
    """`array` in NumPy, with zeros for the parts that only other processes hold."""
    if not (isinstance(array, jax.Array) and is_spread(array)):
        return np.asarray(array)
    whole = np.zeros(array.shape, array.dtype)
    for shard in array.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def held_here(array: Array, leading_shape: tuple[int, ...]) -> np.ndarray | bool:
    """For each index of the leading axes, whether this process holds that part of `array`."""
    if not (isinstance(array, jax.Array) and is_spread(array)):
        return True
    held = np.zeros(leading_shape, bool)
    for shard in array.addressable_shards:
        held[shard.index[: len(leading_shape)]] = True
    return held
