"""The main job's training step, as a pure function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxfront import determinism, embedding
from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront._jobs.train._model import Recommender, sampled_softmax_loss
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._sharding import MeshLayout
from jaxfront._jobs.train.input._pairs import Example

# Every pair of every step moves the dense weights, which therefore take smaller steps than a row does.
_DENSE_RATE_SHARE = 0.1


class Diverged(InputError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"Training diverged: {symptom}. Give a lower --learning_rate or --l2, and another --workdir."
        )


class Dense(NamedTuple):
    """All that is trained outside the table."""

    variables: PyTree
    optimizer_state: optax.OptState


class _Candidates(NamedTuple):
    """One value for each pair's true item, and one for each negative."""

    true: jax.Array
    negatives: jax.Array


class Step:
    """Call it on `(dense, batch, example)` for the new `Dense`, the rows' gradient and the fingerprints.

    With `layout`, which laid out the batch, each device scores its own pairs, and XLA adds up the gradients
    of what they share: the dense weights and the negatives.
    """

    __name__ = "train_step"  # What JAX calls it in a trace

    def __init__(self, options: TrainOptions, layout: MeshLayout | None = None) -> None:
        self._layout = layout
        self.model = Recommender(options.dim)
        self._optimizer = optax.adagrad(options.learning_rate * _DENSE_RATE_SHARE)
        self._l2 = options.l2

    def initial(self) -> Dense:
        row = jnp.zeros((1, self.model.dim), jnp.float32)
        variables = self.model.init(jax.random.key(0), row, method="tower")  # No initial value is random.
        return Dense(variables, self._optimizer.init(variables))

    def _loss(
        self, variables: PyTree, rows: jax.Array, batch: embedding.Batch, example: Example[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Summed over the batch, so that a row's gradient does not shrink as the batch grows."""
        vectors = batch.gather(rows)
        n = len(example.users)
        ids = _Candidates(example.items[:n], example.items[n:])
        log_frequencies = _Candidates(example.log_frequencies[:n], example.log_frequencies[n:])
        if self._layout:
            users, items, negatives = self._layout.vectors(vectors)
            penalised = items
            # XLA would otherwise split these first, and then shift the halves between devices.
            ids, log_frequencies = jax.lax.with_sharding_constraint(
                (ids, log_frequencies), self._layout.replicated
            )
        else:
            users = vectors["user"]
            items, negatives = vectors["item"][:n], vectors["item"][n:]
            # With one slice for both uses, XLA could fuse the gradients otherwise and change runs' bits.
            penalised = vectors["item"][:n]
        model = self.model.bind(variables)
        queries = model.tower(users)
        true = model.paired(queries, items, log_frequencies.true)
        sampled = model.scores(queries, negatives, log_frequencies.negatives)
        logits = jnp.column_stack([true, sampled])
        if self._layout:
            logits = self._layout.by_pair(logits)
        is_hit = ids.true[:, None] == ids.negatives[None]
        # On the users' rows instead of their queries, the tower would learn to scale its way round it.
        penalty = self._l2 * (jnp.sum(queries**2) + jnp.sum(penalised**2))
        return sampled_softmax_loss(logits, example.log_expected_draws, is_hit).sum() + penalty, logits

    def update(
        self, dense: Dense, batch: embedding.Batch, example: Example[jax.Array]
    ) -> tuple[Dense, jax.Array, jax.Array, jax.Array]:
        """The new `Dense`, the rows' gradient, the mean loss and the logits."""
        (loss, logits), (dense_grads, row_grads) = jax.value_and_grad(self._loss, (0, 1), has_aux=True)(
            dense.variables, batch.rows, batch, example
        )
        updates, state = self._optimizer.update(dense_grads, dense.optimizer_state)
        dense = Dense(optax.apply_updates(dense.variables, updates), state)
        return dense, row_grads, loss / len(logits), logits

    def __call__(
        self, dense: Dense, batch: embedding.Batch, example: Example[jax.Array]
    ) -> tuple[Dense, jax.Array, determinism.Summary]:
        dense, row_grads, loss, logits = self.update(dense, batch, example)
        fingerprints = determinism.summary({"logits": logits, "loss": loss})
        if self._layout:
            dense, fingerprints = jax.lax.with_sharding_constraint(
                (dense, fingerprints), self._layout.replicated
            )
        return dense, row_grads, fingerprints
