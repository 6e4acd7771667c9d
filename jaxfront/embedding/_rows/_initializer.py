"""The row that a key has before anything is written to it.

By default it comes from our own integer hash, so it is the same on every machine and version of JAX.
Checkpoints rely on these exact values for the ids that they have not seen.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError, is_number
from jaxfront._numba._jit import kernel
from jaxfront.embedding._hashes import mix32, mix64
from jaxfront.pallas.cache._layout import FEATURE, HIGH, LOW

Initializer = float | Callable[..., jax.Array]

# The user's function always runs on this many keys, so that a row's bits ignore how many were new.
_BLOCK_ROWS = 256

# The mean and the standard deviation of a sum of four uniform 16-bit integers.
_MEAN = 2 * (2**16 - 1)
_DEVIATION = ((2**32 - 1) / 3) ** 0.5


class InitialRows:
    """Maps keys to float32 `[n, dim]`. A row depends only on the seed, the feature and the id."""

    def __init__(self, initializer: Initializer, dim: int, seed: int) -> None:
        self.seed = seed
        self._dim = dim
        self.deviation: float | None = None
        if callable(initializer):
            self._block = jax.jit(
                jax.vmap(lambda bits: initializer(_prng_key(bits), (dim,), jnp.float32).astype(jnp.float32))
            )
            self._check_function()
        elif is_number(initializer) and 0 <= float(initializer) < math.inf:
            self.deviation = float(initializer)
        else:
            raise InputError(
                f"initializer is {initializer!r}. Give a standard deviation, or a function "
                "(key, shape, dtype) such as those of jax.nn.initializers."
            )

    def _check_function(self) -> None:
        remedy = f"It is called as initializer(key, ({self._dim},), float32), for one row, under jit."
        try:
            shape = self._block(np.zeros((_BLOCK_ROWS, 2), np.uint32)).shape[1:]
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise InputError(f"initializer failed: {str(error).splitlines()[0]} {remedy}") from error
        if shape != (self._dim,):
            raise InputError(f"initializer returned shape {shape}. {remedy}")

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        seeds = _key_seeds(keys, np.uint64(self.seed))
        if self.deviation is not None:
            return _nearly_normal_rows(seeds, self._dim, self.deviation)
        blocks = np.pad(seeds, ((0, -len(keys) % _BLOCK_ROWS), (0, 0))).reshape(-1, _BLOCK_ROWS, 2)
        return np.concatenate([self._block(block) for block in blocks])[: len(keys)]


def _prng_key(bits: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


@kernel
def _key_seeds(keys: np.ndarray, seed: np.uint64) -> np.ndarray:
    """Returns uint32 `[n, 2]`: 64 bits for each key, distinct for the ids of one feature."""
    seeds = np.empty((len(keys), 2), np.uint32)
    for i in range(len(keys)):
        salt = mix64(mix64(seed) + np.uint64(keys[i, FEATURE]))
        word = mix64(salt + mix64(np.uint64(keys[i, HIGH]) << np.uint64(32) | np.uint64(keys[i, LOW])))
        seeds[i, 0], seeds[i, 1] = word, word >> np.uint64(32)
    return seeds


@kernel
def _nearly_normal_rows(seeds: np.ndarray, dim: int, deviation: float) -> np.ndarray:
    """Returns float32 `[n, dim]`, nearly normal: each value is a scaled sum of four uniform integers.

    It lies within 3.47 standard deviations. The one rounding is that of a single product, which no library or
    instruction set can change.
    """
    rows = np.empty((len(seeds), dim), np.float32)
    scale = np.float32(deviation / _DEVIATION)
    for i in range(len(seeds)):
        start, salt = seeds[i, 0], seeds[i, 1]
        for column in range(dim):
            first = mix32(np.uint32(mix32(np.uint32(start + 2 * column)) ^ salt))
            second = mix32(np.uint32(mix32(np.uint32(start + 2 * column + 1)) ^ salt))
            total = (first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16)
            rows[i, column] = np.float32(np.int32(total - _MEAN)) * scale
    return rows
