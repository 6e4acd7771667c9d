"""A two-tower recommender over embedding rows that it does not own, and its loss."""

import flax.linen as nn
import jax
import jax.numpy as jnp

# A GPU would otherwise multiply float32 as TF32, without a word.
_PRECISION = jax.lax.Precision.HIGHEST


class Recommender(nn.Module):
    """Scores an item for a user as `tower(user) . item + weight * log(item's frequency)`.

    The tower starts as the identity and the weight at 1. The model therefore starts near the popularity
    baseline, and the rows need learn only what popularity does not explain.
    """

    dim: int

    def setup(self) -> None:
        self.residual = nn.Dense(
            self.dim, use_bias=False, kernel_init=nn.initializers.zeros, precision=_PRECISION
        )
        self.popularity_weight = self.param("popularity_weight", nn.initializers.ones, (), jnp.float32)

    def tower(self, users: jax.Array) -> jax.Array:
        """Turns users' rows into the queries that the other methods take."""
        return users + self.residual(users)

    def scores(self, queries: jax.Array, items: jax.Array, log_frequencies: jax.Array) -> jax.Array:
        """Scores every item for every query, as `[queries, items]`."""
        affinity = jnp.matmul(queries, items.T, precision=_PRECISION)
        return affinity + self.popularity_weight * log_frequencies[None]

    def paired(self, queries: jax.Array, items: jax.Array, log_frequencies: jax.Array) -> jax.Array:
        """Scores the i-th item for the i-th query."""
        affinity = jnp.einsum("nd,nd->n", queries, items, precision=_PRECISION)
        return affinity + self.popularity_weight * log_frequencies


def sampled_softmax_loss(logits: jax.Array, log_expected_draws: jax.Array, is_hit: jax.Array) -> jax.Array:
    """Each row's estimate of the softmax cross-entropy over all items, from shared sampled negatives.

    Args:
        logits: `[n, 1 + negatives]`, with the true item's score first.
        log_expected_draws: `[negatives]`: how often each is drawn on average, for the logQ correction.
        is_hit: `[n, negatives]`: whether the negative happens to be the row's true item, and is left out.
    """
    negatives = jnp.where(is_hit, -jnp.inf, logits[:, 1:] - log_expected_draws[None])
    return jax.nn.logsumexp(jnp.concatenate([logits[:, :1], negatives], axis=1), axis=1) - logits[:, 0]
