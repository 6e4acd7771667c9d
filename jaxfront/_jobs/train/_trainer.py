"""The training loop, with its checkpoints and timing.

A step looks up its rows, runs the jitted `Step`, updates the table and records the fingerprints. The loop
waits for the device only at the end of a window of steps, where it reads the loss and the clock.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TypedDict, cast

import jax
import numpy as np
import optax
from jax.profiler import StepTraceAnnotation, TraceAnnotation
from jax.sharding import Mesh

from jaxfront import cost, determinism, embedding
from jaxfront._io.store._checkpoint import MANIFEST
from jaxfront._jobs.train._memory import check_memory, release_idle_memory
from jaxfront._jobs.train._options import DiskTier, TrainOptions
from jaxfront._jobs.train._sharding import MeshLayout
from jaxfront._jobs.train._step import Dense, Diverged, Step
from jaxfront._jobs.train.input._pairs import Example, Pairs, Sampler
from jaxfront._run._outcome import Results
from jaxfront._run._progress import progress
from jaxfront._run.launch._launch import ALONE, Launch
from jaxfront._run.workdir._lines import MetricsFile

_WINDOW_STEPS = 10  # A checkpoint, and a process's first step, also end a window.


@dataclasses.dataclass
class Totals:
    """Sums over a whole run, which its checkpoints carry across a resume."""

    hits: int = 0
    misses: int = 0
    timed_steps: int = 0
    timed_seconds: float = 0.0


class _Window:
    """Some consecutive steps, with no checkpoint among them."""

    def __init__(self, table: embedding.Table, *, is_timed: bool) -> None:
        self._table = table
        self._is_timed = is_timed
        self._first_step = table.step
        self._first_stats = table.stats
        self._start = time.perf_counter()

    def close(self, totals: Totals, batch_size: int) -> dict[str, float | None]:
        """Adds the window to `totals`, and returns its own rates."""
        seconds = time.perf_counter() - self._start
        steps = self._table.step - self._first_step
        hits = self._table.stats.hits - self._first_stats.hits
        misses = self._table.stats.misses - self._first_stats.misses
        totals.hits += hits
        totals.misses += misses
        if self._is_timed:
            totals.timed_steps += steps
            totals.timed_seconds += seconds
        rate = steps * batch_size / seconds if self._is_timed else None
        return {"hit_rate": hits / (hits + misses), "samples_per_second": rate}


class _Extra(TypedDict):
    """What a checkpoint holds beside the table."""

    dense: Dense
    totals: dict[str, float]


class _TableOptions(DiskTier):
    """Those that a new table and a restored one both take."""

    cache_rows: int
    optimizer: optax.GradientTransformation
    policy: str
    implementation: str | None
    mesh: Mesh | None


def example_ids(example: Example[np.ndarray]) -> dict[str, np.ndarray]:
    return {"user": example.users, "item": example.items}


@functools.lru_cache(maxsize=4)
def _step_for(
    dim: int, learning_rate: float, l2: float, layout: MeshLayout | None
) -> tuple[Step, jax.stages.Wrapped]:
    """The step and its jitted form, kept so that a profile or a process's next run need not compile it."""
    step = Step(TrainOptions(dim=dim, learning_rate=learning_rate, l2=l2), layout)
    return step, jax.jit(step)


class Trainer:
    """Holds a run's state, from the checkpoint in `checkpoint` if there is one.

    The options are settled. Steps count from 0.
    """

    def __init__(self, options: TrainOptions, pairs: Pairs, checkpoint: Path, launch: Launch = ALONE) -> None:
        self._options = options
        self._checkpoint = checkpoint
        self._processes = launch.processes
        self._steps = cast(int, options.steps)
        with launch.processes.together():
            check_memory(options, pairs, launch.processes.count)
        layout = None
        if launch.mesh is not None:
            layout = MeshLayout(launch.mesh, launch.processes, options.batch_size, options.negatives)
        self._ids_of = layout.ids if layout else example_ids
        self._mask_of = layout.mask if layout else None
        self._sample = Sampler(
            pairs,
            steps=self._steps,
            batch_size=options.batch_size,
            negatives=options.negatives,
            seed=options.seed,
        )
        step, self._jitted = _step_for(options.dim, options.learning_rate, options.l2, layout)
        self.model = step.model
        self.dense = step.initial()
        self.totals = Totals()
        self._open_table(launch)
        if layout:
            self.dense = layout.replicate(self.dense)

    def _open_table(self, launch: Launch) -> None:
        """A checkpoint also restores the dense weights and the totals."""
        options = self._options
        checkpoint = self._checkpoint
        settings: _TableOptions = {
            "cache_rows": cast(int, options.cache_rows),
            "optimizer": optax.adagrad(options.learning_rate),
            "policy": options.policy,
            "implementation": options.implementation,
            "mesh": launch.mesh,
            **options.disk_tier(checkpoint.parent),
        }
        if launch.processes.first((checkpoint / MANIFEST).exists())[0]:
            self.table = embedding.Table.restore(checkpoint, extra=self._extra(), **settings)
            self.dense = jax.device_put(self.table.extra["dense"])
            self.totals = Totals(**self.table.extra["totals"])
        else:
            self.table = embedding.Table(options.dim, seed=options.seed, **settings)

    def _extra(self) -> _Extra:
        return {"dense": self.dense, "totals": dataclasses.asdict(self.totals)}

    def train(self, log: determinism.Recorder, metrics: MetricsFile) -> None:
        """Takes the steps that remain, with a progress bar."""
        with progress("train", initial=self.table.step, total=self._steps, unit="step") as bar:
            for loss in self.steps(log, metrics, self._checkpoint):
                if loss is not None:
                    hit_rate = self.table.stats.hit_rate
                    bar.set_postfix(loss=f"{loss:.3f}", hit_rate=f"{hit_rate:.2f}", refresh=False)
                    bar.update(self.table.step - bar.n)

    def steps(
        self, log: determinism.Recorder, metrics: MetricsFile, checkpoint: Path
    ) -> Generator[float | None, None, None]:
        """Yields after each step that remains, with its loss if that was read. The last ends on a checkpoint.

        The stages have spans, which any JAX profiler records. `draw` lies within `lookup`, some steps ahead.
        """
        first = self.table.step
        drawn = map(self._draw, range(first, self._steps))
        examples = self.table.prefetch(drawn, ids=self._ids_of, mask=self._mask_of)
        window = _Window(self.table, is_timed=False)  # A process's first step compiles.
        for step in range(first, self._steps):
            loss = None
            with StepTraceAnnotation("train", step_num=step):
                fingerprints = self._take_step(examples, log)
                is_checkpoint = self._is_checkpoint(step + 1)
                if is_checkpoint or step == first or (step + 1) % _WINDOW_STEPS == 0:
                    loss = self._log_metrics(step, fingerprints, window, metrics)
                    if is_checkpoint:
                        self._save(checkpoint, log, metrics)
                    if is_checkpoint or step == first:
                        release_idle_memory()
                    window = _Window(self.table, is_timed=True)
            yield loss
        next(examples, None)  # Ends the table's thread, with all processes together.

    def _is_checkpoint(self, steps_done: int) -> bool:
        every = self._options.checkpoint_every
        return steps_done == self._steps or (every > 0 and steps_done % every == 0)

    def _draw(self, step: int) -> Example[np.ndarray]:
        with TraceAnnotation("draw"):
            return self._sample(step)

    def _take_step(
        self, examples: Iterator[tuple[embedding.Batch, Example[np.ndarray]]], log: determinism.Recorder
    ) -> determinism.Summary:
        step = self.table.step
        with TraceAnnotation("lookup"):
            batch, example = next(examples)
        with TraceAnnotation("step"):
            self.dense, grads, fingerprints = self._jitted(self.dense, batch, example)
            if self.table.implementation == "cpu":  # Its update would wait at once, and be blamed for it.
                jax.block_until_ready(grads)
        with TraceAnnotation("update"):
            self.table.update(batch, grads)
        with TraceAnnotation("fingerprints"):
            log.record(step, fingerprints)
        return fingerprints

    def _log_metrics(
        self, step: int, fingerprints: determinism.Summary, window: _Window, metrics: MetricsFile
    ) -> float:
        """Waits for the step that ends `window`, and returns its loss."""
        with TraceAnnotation("metrics"):
            loss = fingerprints.sum("loss")
            if not math.isfinite(loss):
                raise Diverged(f"the loss is {loss} at step {step}")
            metrics.append(step=step, loss=loss, **window.close(self.totals, self._options.batch_size))
        return loss

    def _save(self, checkpoint: Path, log: determinism.Recorder, metrics: MetricsFile) -> None:
        with TraceAnnotation("checkpoint"):
            # The logs must reach the disk first: a resume can drop their lines, but not redo them.
            with self._processes.together():
                log.flush()
                metrics.sync()
            extra = None if self._processes.index else self._extra()  # The processes' timings differ.
            # Few rows of a large table change between checkpoints. The last is whole, as it stays on disk.
            self.table.save(checkpoint, extra=extra, incremental=self.table.step < self._steps)

    def speed(self) -> Results:
        """The results that describe the table's and the step's work."""
        totals = self.totals
        flops, nbytes = self._work_per_step()
        lookups = totals.hits + totals.misses
        samples = totals.timed_steps * self._options.batch_size
        return {
            "implementation": self.table.implementation,
            "cache_rows": self.table.cache_rows,
            "policy": self._options.policy,
            "hit_rate": totals.hits / lookups if lookups else None,
            "samples_per_second": samples / totals.timed_seconds if samples else None,
            "flops_per_step": flops,
            "nbytes_per_step": nbytes,
        }

    def _work_per_step(self) -> tuple[int, int | None]:
        """The jitted step's FLOPs in matrix products, and its memory traffic, both over all devices.

        The traffic is XLA's count of what each compiled kernel reads and writes, whether a processor's cache
        serves it or not, or None if the backend has no count. The table's lookup and update are in neither.
        """
        example = self._sample(self._steps - 1)
        mask = self._mask_of(example) if self._mask_of else None
        batch = self.table.lookup(self._ids_of(example), mask=mask, insert=False)
        arguments = self.dense, batch, example
        counts = self._jitted.lower(*arguments).compile().cost_analysis() or {}
        nbytes_each = counts.get("bytes accessed", 0)
        nbytes = int(nbytes_each) * (self._options.devices or 1) if nbytes_each > 0 else None
        return cost.count_flops(self._jitted, *arguments).matmul, nbytes
