"""Trains a DLRM on click logs in Criteo's layout, with all 26 id columns in one tiered table.

    python -m experiments.dlrm --data=day_0.gz,day_1.gz --test_data=day_2.gz

A line holds a label of 0 or 1, 13 numbers, and 26 ids of up to 16 hexadecimal digits. Any cell but the label
may be empty. Cells are unquoted, with tabs, commas or semicolons between them. Files may be gzipped, and are
streamed without shuffling. Each id column is a feature, so there is no vocabulary to build, and a missing id
is masked. It saves no checkpoint. For a large log, try --batch_size=2048 --cache_rows=4194304.

It uses only jaxfront's public interface. Bad input exits with status 2.
"""

import dataclasses
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from tqdm import tqdm

from experiments import criteo, dlrm_metrics
from experiments.criteo import CATEGORICAL, DENSE, BadLog, Rows
from experiments.dlrm_model import Dlrm
from jaxfront import embedding

_HELD_OUT_EVERY = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags, which `_define_flags` describes."""

    data: Sequence[str]
    test_data: Sequence[str] = ()
    skip_bad_lines: bool = False
    epochs: int = 1
    batch_size: int = 256
    dim: int = 16
    cache_rows: int = 65_536
    policy: str = "decay"
    row_learning_rate: float = 0.05
    dense_learning_rate: float = 0.002
    seed: int = 0


def _by_column(values: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(CATEGORICAL, values.T, strict=True))


def _ids(rows: Rows) -> dict[str, np.ndarray]:
    return _by_column(rows.ids)


def _mask(rows: Rows) -> dict[str, np.ndarray]:
    return _by_column(rows.has_id)


# A large batch's `rows` are padded to one of a few sizes. Only these two small functions see that size,
# so the model compiles once.
@jax.jit
def _vectors(batch: embedding.Batch, rows: jax.Array) -> jax.Array:
    columns = batch.gather(rows)
    return jnp.stack([columns[name] for name in CATEGORICAL], axis=1)


@jax.jit
def _row_gradients(batch: embedding.Batch, vector_gradients: jax.Array) -> jax.Array:
    _, pull_back = jax.vjp(lambda rows: _vectors(batch, rows), batch.rows)
    return pull_back(vector_gradients)[0]


class Trainer:
    """The table, and the dense model with its optimizer."""

    def __init__(self, options: Options) -> None:
        self.table = embedding.Table(
            dim=options.dim,
            cache_rows=options.cache_rows,
            optimizer=embedding.rowwise_adagrad(options.row_learning_rate),
            policy=options.policy,
            initializer=0.05,
            seed=options.seed,
        )
        model, optimizer = Dlrm(), optax.adam(options.dense_learning_rate)

        @jax.jit
        def start(key: jax.Array) -> Any:
            params = model.init(
                key, jnp.zeros((1, len(DENSE))), jnp.zeros((1, len(CATEGORICAL), options.dim))
            )
            return params, optimizer.init(params)

        def loss(params: Any, vectors: jax.Array, dense: jax.Array, labels: jax.Array) -> jax.Array:
            """A sum, so that a row's gradient does not depend on the batch's size."""
            losses = optax.sigmoid_binary_cross_entropy(model.apply(params, dense, vectors), labels == 1)
            return jnp.where(jnp.isnan(labels), 0, losses).sum()

        def dense_step(
            params: Any, state: Any, vectors: jax.Array, dense: jax.Array, labels: jax.Array
        ) -> Any:
            gradients, vector_gradients = jax.grad(loss, (0, 1))(params, vectors, dense, labels)
            updates, state = optimizer.update(gradients, state)
            return optax.apply_updates(params, updates), state, vector_gradients

        self._params, self._state = start(jax.random.key(options.seed))
        self._dense_step, self._apply = jax.jit(dense_step), jax.jit(model.apply)

    def train(self, batches: Iterable[Rows]) -> Iterator[int]:
        """Takes one lookup and one step for each batch, and yields how many rows it had."""
        for batch, rows in self.table.prefetch(batches, ids=_ids, mask=_mask):
            self._params, self._state, gradients = self._dense_step(
                self._params, self._state, _vectors(batch, batch.rows), rows.dense, rows.labels
            )
            self.table.update(batch, _row_gradients(batch, gradients))
            yield int(np.count_nonzero(~np.isnan(rows.labels)))

    def predict(self, rows: Rows) -> np.ndarray:
        """Returns the log-odds of a click, and leaves the table as it was."""
        batch = self.table.lookup(_ids(rows), mask=_mask(rows), insert=False)
        return np.asarray(self._apply(self._params, rows.dense, _vectors(batch, batch.rows)))


def _blocks(options: Options, *, held_out: bool) -> Iterator[Rows]:
    seen = 0
    for path in options.test_data if held_out and options.test_data else options.data:
        for block in criteo.read(path, skip_bad_lines=options.skip_bad_lines):
            numbers = np.arange(seen, seen := seen + len(block.labels)) + 1
            yield block if options.test_data else block.take((numbers % _HELD_OUT_EVERY == 0) == held_out)


def _check_files(options: Options) -> None:
    """Finds before training what would otherwise stop the run after it."""
    is_reread = options.epochs > 1 or not options.test_data
    for path in [*options.data, *options.test_data]:
        if os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path):
            next(criteo.read(path, skip_bad_lines=options.skip_bad_lines))
        elif is_reread and path in options.data:
            raise BadLog(f"{path} is a pipe, which can be read only once. Give --test_data and one epoch.")


def _evaluate(trainer: Trainer, options: Options) -> dict[str, Any]:
    batches = criteo.batches(_blocks(options, held_out=True), options.batch_size)
    parts = [(rows.labels.copy(), trainer.predict(rows)) for rows in batches]
    if not parts:
        raise BadLog(f"Under {_HELD_OUT_EVERY} rows are too few to hold one out. Give --test_data.")
    labels, logits = map(np.concatenate, zip(*parts, strict=True))
    labels, logits = labels[~np.isnan(labels)], logits[~np.isnan(labels)]
    if not np.isfinite(logits).all():
        raise ValueError("Training diverged. Lower --row_learning_rate or --dense_learning_rate.")
    auc = dlrm_metrics.auc(labels, logits)
    return {
        "held_out_rows": len(labels),
        "auc": None if math.isnan(auc) else auc,
        "log_loss": dlrm_metrics.log_loss(labels, logits),
        "constant_log_loss": dlrm_metrics.constant_log_loss(labels),
    }


def run(options: Options) -> dict[str, Any]:
    """Trains, and returns the held-out quality and the table's statistics."""
    _check_files(options)
    trainer, start, rows = Trainer(options), time.perf_counter(), 0
    epochs = itertools.chain.from_iterable(_blocks(options, held_out=False) for _ in range(options.epochs))
    with tqdm(desc="Training", unit=" rows", unit_scale=True, mininterval=2, delay=2) as bar:
        for count in trainer.train(criteo.batches(epochs, options.batch_size)):
            rows += count
            bar.update(count)
    seconds, table = time.perf_counter() - start, trainer.table
    return {
        "rows": rows,
        "steps": table.step,
        "seconds": seconds,
        **_evaluate(trainer, options),
        "ids": len(table),
        "cache_rows": table.cache_rows,
        "implementation": table.implementation,
        **{
            name: getattr(table.stats, name)
            for name in ("hit_rate", "evictions", "bytes_to_cache", "bytes_to_host", "stalled_seconds")
        },
    }


def summary(results: dict[str, Any]) -> str:
    auc = "undefined, as they all have one label" if results["auc"] is None else f"{results['auc']:.4f}"
    return (
        "Trained   {rows:,} rows in {steps:,} steps and {seconds:.1f} s, with reading and compiling\n"
        "Held out  {held_out_rows:,} rows: AUC {0}, log loss {log_loss:.4f} "
        "(a constant gets {constant_log_loss:.4f})\n"
        "Table     {ids:,} ids over {cache_rows:,} cache rows ({implementation}), hit rate {hit_rate:.3f}, "
        "{evictions:,} evictions\n"
        "Moved     {1:,.1f} MB to the cache and {2:,.1f} MB to the host\n"
        "Stalled   {stalled_seconds:.1f} s on lookups"
    ).format(auc, results["bytes_to_cache"] / 1e6, results["bytes_to_host"] / 1e6, **results)


def _define_flags() -> None:
    flags.DEFINE_list("data", None, "Click logs to train on, in order, gzipped or not.", required=True)
    flags.DEFINE_list("test_data", [], "Logs to evaluate on. Without them, every tenth row is held out.")
    flags.DEFINE_bool("skip_bad_lines", False, "Name a malformed line and go on, instead of stopping.")
    flags.DEFINE_integer("epochs", Options.epochs, "Passes over the logs.", lower_bound=1)
    flags.DEFINE_integer("batch_size", Options.batch_size, "Rows a step.", lower_bound=1)
    flags.DEFINE_integer("dim", Options.dim, "The length of an embedding.", lower_bound=1)
    flags.DEFINE_integer("cache_rows", Options.cache_rows, "Rows in the table's cache.", lower_bound=1)
    flags.DEFINE_enum("policy", Options.policy, ["decay", "lru", "lfu"], "The cache's eviction policy.")
    for name, optimizer in ("row_learning_rate", "Row-wise Adagrad"), ("dense_learning_rate", "Adam"):
        flags.DEFINE_float(name, getattr(Options, name), f"{optimizer}'s.", lower_bound=0)
    flags.DEFINE_integer("seed", Options.seed, "Decides the initial values.", 0, 2**31 - 1)
    flags.DEFINE_bool("json", False, "Print the results as one JSON object.")
    flags.register_validator("data", bool, "Give at least one file.")


def main(arguments: list[str]) -> int:
    if arguments[1:]:
        raise app.UsageError(f"{arguments[1]} is not a flag. Put commas between the files of --data.", 2)
    options = Options(**{field.name: flags.FLAGS[field.name].value for field in dataclasses.fields(Options)})
    try:
        results = run(options)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    print(json.dumps(results) if flags.FLAGS.json else summary(results))
    return 0


if __name__ == "__main__":
    _define_flags()
    logging.set_verbosity(logging.WARNING)
    app.run(main)
