"""The training loop, with its checkpoints and timing."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxfront import cost, determinism, embedding
from jaxfront.io._checkpoint import MANIFEST
from jaxfront.runs._launch import ALONE, Launch
from jaxfront.runs._metrics import MetricsFile, Totals
from jaxfront.runs._pairs import Example, Pairs, Sampler
from jaxfront.runs._progress import progress
from jaxfront.runs._shares import Shares
from jaxfront.runs._step import Diverged, Step
from jaxfront.runs._train_options import TrainOptions

# The loop waits for the device, reads the clock and writes a line of metrics once in this many steps.
_WINDOW_STEPS = 10


def example_ids(example: Example) -> dict[str, np.ndarray]:
    return {"user": example.users, "item": example.items}


class Trainer:
    """Holds a run's state, from the checkpoint in `checkpoint` if there is one. Steps count from 0."""

    def __init__(self, options: TrainOptions, pairs: Pairs, checkpoint: Path, launch: Launch = ALONE) -> None:
        self._options, self._checkpoint, self._processes = options, checkpoint, launch.processes
        shares = None
        self._pickers: dict[str, Any] = {"ids": example_ids}
        if launch.mesh is not None:
            shares = Shares(launch.mesh, launch.processes, options.batch_size, options.negatives)
            self._pickers = {"ids": shares.ids, "mask": shares.mask}
        self._sample = Sampler(
            pairs, batch_size=options.batch_size, negatives=options.negatives, seed=options.seed
        )
        self._step = Step(options, shares)
        self._jitted = jax.jit(self._step)
        self.model, self.dense, self.totals = self._step.model, self._step.initial(), Totals()
        settings: dict[str, Any] = {
            "cache_rows": options.cache_rows,
            "optimizer": optax.adagrad(options.learning_rate),
            "policy": options.policy,
            "implementation": options.implementation,
            "mesh": launch.mesh,
        }
        if launch.processes.first((checkpoint / MANIFEST).exists())[0]:
            self.table = embedding.Table.restore(checkpoint, extra=self._extra(), **settings)
            self.dense = jax.device_put(self.table.extra["dense"])
            self.totals = Totals(**self.table.extra["totals"])
        else:
            self.table = embedding.Table(options.dim, seed=options.seed, **settings)
        if shares:
            self.dense = shares.on_all(self.dense)

    def _extra(self) -> dict[str, Any]:
        return {"dense": self.dense, "totals": dataclasses.asdict(self.totals)}

    def work_per_step(self) -> tuple[int, int | None]:
        """The jitted step's FLOPs in matrix products, and its memory traffic, both over all devices.

        The traffic is XLA's count of what each compiled kernel reads and writes, whether a processor's cache
        serves it or not, or None if the backend has no count. The table's lookup and update are in neither.
        """
        example = self._sample(0)
        batch = self.table.lookup(
            **{name: pick(example) for name, pick in self._pickers.items()}, insert=False
        )
        arguments = self.dense, batch, example
        counts = self._jitted.lower(*arguments).compile().cost_analysis() or {}
        nbytes_each = counts.get("bytes accessed", 0)
        nbytes = int(nbytes_each) * (self._options.devices or 1) if nbytes_each > 0 else None
        return cost.count_flops(self._step, *arguments).matmul, nbytes

    def train(self, steps: int, log: determinism.Recorder, metrics: MetricsFile) -> None:
        """Trains until the table has had `steps` updates, and ends on a checkpoint."""
        table, every, first = self.table, self._options.checkpoint_every, self.table.step
        examples = table.prefetch(map(self._sample, range(first, steps)), **self._pickers)
        with progress("train", initial=first, total=steps, unit="step") as bar:
            window = _Window(table)
            for step, (batch, example) in enumerate(examples, first):
                self.dense, grads, fingerprints = self._jitted(self.dense, batch, example)
                table.update(batch, grads)
                log.record(step, fingerprints)
                done = step + 1
                is_checkpoint = done == steps or (every > 0 and done % every == 0)
                if not (is_checkpoint or step == first or done % _WINDOW_STEPS == 0):
                    continue
                loss = fingerprints.sum("loss")
                if not math.isfinite(loss):
                    raise Diverged(f"the loss is {loss} at step {step}")
                # A process's first step is the one that compiles, so it is not timed.
                rates = window.close(self.totals, self._options.batch_size, is_timed=step != first)
                metrics.append(step=step, loss=loss, **rates)
                bar.set_postfix(loss=f"{loss:.3f}", hit_rate=f"{table.stats.hit_rate:.2f}", refresh=False)
                bar.update(done - bar.n)
                if is_checkpoint:
                    # The logs must reach the disk first: a resume can drop their lines, but not redo them.
                    with self._processes.together():
                        log.flush()
                        metrics.sync()
                    table.save(self._checkpoint, extra=self._extra())
                window = _Window(table)


class _Window:
    """Some consecutive steps, with no checkpoint among them."""

    def __init__(self, table: embedding.Table) -> None:
        self._table, self._step, self._stats = table, table.step, table.stats
        self._start = time.perf_counter()

    def close(self, totals: Totals, batch_size: int, *, is_timed: bool) -> dict[str, float | None]:
        """Adds the window to `totals`, and returns its own rates."""
        seconds, steps = time.perf_counter() - self._start, self._table.step - self._step
        hits, misses = (
            self._table.stats.hits - self._stats.hits,
            self._table.stats.misses - self._stats.misses,
        )
        totals.hits += hits
        totals.misses += misses
        if is_timed:
            totals.timed_steps += steps
            totals.timed_seconds += seconds
        rate = steps * batch_size / seconds if is_timed else None
        return {"hit_rate": hits / (hits + misses), "samples_per_second": rate}
