"""What a digest sees of a pytree: the path of each leaf, and its elements as 32-bit words."""

from collections.abc import Hashable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._types import Array

KeyPath: TypeAlias = tuple[Hashable, ...]


def path_parts(path: KeyPath) -> list[str | int]:
    """The keys, indices and attribute names along a leaf's path, free of the way that JAX prints them."""
    parts: list[str | int] = []
    for entry in path:
        part: object
        if isinstance(entry, jax.tree_util.SequenceKey):
            part = entry.idx
        elif isinstance(entry, jax.tree_util.GetAttrKey):
            part = entry.name
        else:
            part = getattr(entry, "key", entry)
        parts.append(int(part) if isinstance(part, int | np.integer) else str(part))
    return parts


def leaf_name(path: KeyPath) -> str:
    """A leaf's name in logs and messages."""
    return "/".join(map(str, path_parts(path))) if path else "value"


def is_key(x: object) -> bool:
    """Whether `x` holds or describes typed PRNG keys."""
    return isinstance(x, (jax.Array, jax.ShapeDtypeStruct)) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def host_copy(x: Array) -> np.ndarray:
    """A NumPy copy of an array, or of the data of PRNG keys."""
    return np.array(jax.random.key_data(x) if is_key(x) else x)


def as_array(leaf: object, name: str) -> Array:
    """Returns `leaf` as an array of numbers. What is not on a device stays in NumPy and keeps all 64 bits."""
    if isinstance(leaf, jax.Array):
        return leaf
    x = np.asarray(leaf)
    x = x.astype(x.dtype.newbyteorder("<"), copy=False) if x.dtype.byteorder == ">" else x
    # Long doubles hold padding bytes of no fixed value, and NumPy counts timedeltas as integers.
    if x.dtype.char in "gGm" or not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)):
        raise InputError(
            f"{name!r} is a {type(leaf).__name__} of type {x.dtype}, which has no digest; give booleans, "
            "PRNG keys or numbers of up to 64 bits (encode text as a uint8 array)."
        )
    return x


def element_words(x: Array) -> list[Array]:
    """The bits of the elements of `x`, low word first, as unsigned arrays of its shape."""
    if is_key(x):
        return _last_axis(jax.random.key_data(x))
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return element_words(x.real) + element_words(x.imag)
    if x.dtype == bool:
        return [x.astype(np.uint32 if isinstance(x, jax.Array) else np.uint8)]
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if isinstance(x, jax.Array):
        if bits == 64:
            return _last_axis(jax.lax.bitcast_convert_type(x, np.uint32))
        return [jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(np.uint32)]
    if bits == 64:
        return _last_axis(x[..., None].view(np.uint32))
    word = x.view(f"u{x.dtype.itemsize}")
    # NumPy keeps a 4-bit or 2-bit number in a byte whose other bits mean nothing.
    return [word & np.uint8(2**bits - 1) if bits < 8 else word]


def _last_axis(x: Array) -> list[Array]:
    return [x[..., i] for i in range(x.shape[-1])]
