"""DLRM (Naumov et al., 2019), over embedding vectors that it does not own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class Dlrm(nn.Module):
    """An MLP makes one more vector of the numbers, and another reads it and all vectors' dot products."""

    bottom: tuple[int, ...] = (64,)
    top: tuple[int, ...] = (256, 64)

    @nn.compact
    def __call__(self, dense: jax.Array, vectors: jax.Array) -> jax.Array:
        """Returns the log-odds of a click.

        Args:
            dense: `[n, numbers]`, with NaN where one is missing.
            vectors: `[n, ids, dim]`, with zeros where one is missing.
        """
        is_missing = jnp.isnan(dense)
        x = jnp.concatenate([jnp.where(is_missing, 0, dense), is_missing.astype(dense.dtype)], axis=1)
        for width in (*self.bottom, vectors.shape[2]):
            x = nn.relu(nn.Dense(width)(x))
        vectors = jnp.concatenate([x[:, None], vectors], axis=1)
        first, second = np.tril_indices(vectors.shape[1], -1)
        x = jnp.concatenate([x, jnp.einsum("nid,njd->nij", vectors, vectors)[:, first, second]], axis=1)
        for width in self.top:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[:, 0]
