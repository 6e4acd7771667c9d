"""The row that a key has before anything is written to it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError, is_number
from jaxfront.embedding._rows._initial_rows import bell_rows, key_seeds

Initializer = float | Callable[..., Any]

# The user's function always runs on this many keys, so that a row's bits ignore how many were new.
_BLOCK_ROWS = 256


class InitialRows:
    """Maps keys to float32 `[n, dim]`. A row depends only on the seed, the feature and the id."""

    def __init__(self, initializer: Initializer, dim: int, seed: int) -> None:
        self.seed, self._dim = seed, dim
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
        seeds = key_seeds(keys, np.uint64(self.seed))
        if self.deviation is not None:
            return bell_rows(seeds, self._dim, self.deviation)
        blocks = np.pad(seeds, ((0, -len(keys) % _BLOCK_ROWS), (0, 0))).reshape(-1, _BLOCK_ROWS, 2)
        return np.concatenate([self._block(block) for block in blocks])[: len(keys)]


def _prng_key(bits: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")
