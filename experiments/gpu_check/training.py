"""One training run, on a table or on a dense matrix, for the parts that compare the two."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfront import embedding


class Method(NamedTuple):
    optimizer: optax.GradientTransformation
    distance: Callable[[jax.Array], jax.Array]


# Its gradients are integers and its factors powers of two, so no order of adding and no FMA changes a bit.
MOMENTUM = Method(optax.sgd(2.0**-6, momentum=0.5), jnp.abs)
ADAGRAD = Method(optax.adagrad(0.1), jnp.square)


class Training(NamedTuple):
    """Each step pulls the rows of `batch` of the `keys` towards random targets."""

    keys: int
    batch: int
    dim: int
    steps: int

    @property
    def ids(self) -> np.ndarray:
        """Of both signs, and alike in their low halves."""
        return (np.arange(self.keys) - self.keys // 2) << 31

    def _examples(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        random = np.random.default_rng(0)
        for _ in range(self.steps):
            picks = random.integers(0, self.keys, self.batch)
            picks[::4] = random.zipf(1.2, len(picks[::4])) % self.keys
            yield picks, random.standard_normal((self.batch, self.dim), np.float32)

    def on_a_table(self, method: Method, cache_rows: int, implementation: str) -> tuple[Any, embedding.Table]:
        """Returns the initial rows and the trained table."""
        table = embedding.Table(
            self.dim, cache_rows=cache_rows, optimizer=method.optimizer, implementation=implementation
        )
        ids = self.ids
        initial = table.read(ids)
        for batch, (_, targets) in table.prefetch(self._examples(), ids=lambda example: ids[example[0]]):
            table.update(batch, _gradient(method.distance, batch, targets))
        return initial, table

    def dense(self, method: Method, initial: np.ndarray) -> np.ndarray:
        """The rows that optax gives on the CPU, if those that a step does not use stay as they are."""
        with jax.default_device(jax.devices("cpu")[0]):
            rows = jnp.asarray(initial)
            state = method.optimizer.init(rows)
            for picks, targets in self._examples():
                rows, state = _dense_step(method, rows, state, picks, targets)
            return np.asarray(rows)


@functools.partial(jax.jit, static_argnums=0)
def _gradient(distance: Callable[..., Any], batch: embedding.Batch, targets: jax.Array) -> jax.Array:
    return jax.grad(lambda rows: distance(batch.gather(rows) - targets).sum())(batch.rows)


@functools.partial(jax.jit, static_argnums=0)
def _dense_step(method: Method, rows: jax.Array, state: Any, picks: jax.Array, targets: jax.Array) -> Any:
    grads = jax.grad(lambda rows: method.distance(rows[picks] - targets).sum())(rows)
    updates, new_state = method.optimizer.update(grads, state, rows)
    is_used = jnp.zeros((len(rows), 1), bool).at[picks].set(True)
    return jax.tree.map(functools.partial(jnp.where, is_used), (rows + updates, new_state), (rows, state))
