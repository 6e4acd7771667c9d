"""The training loop, with its checkpoints and timing."""

import dataclasses
import functools
import math
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TypedDict, cast

import jax
import numpy as np
import optax
from jax.profiler import StepTraceAnnotation, TraceAnnotation

from jaxfront import cost, determinism, embedding
from jaxfront._io.store._checkpoint import MANIFEST
from jaxfront._jobs.train._memory import check_memory, release_idle_memory
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._sharding import MeshLayout
from jaxfront._jobs.train._step import Dense, Diverged, Step
from jaxfront._jobs.train.input._pairs import Example, Pairs, Sampler
from jaxfront._run._outcome import Results
from jaxfront._run._progress import progress
from jaxfront._run.launch._launch import ALONE, Launch
from jaxfront._run.workdir._lines import MetricsFile

# The loop waits for the device, reads the clock and writes a line of metrics once in this many steps.
_WINDOW_STEPS = 10


@dataclasses.dataclass
class Totals:
    """Sums over a whole run, which its checkpoints carry across a resume."""

    hits: int = 0
    misses: int = 0
    timed_steps: int = 0
    timed_seconds: float = 0.0


class _Extra(TypedDict):
    """What a checkpoint holds beside the table."""

    dense: Dense
    totals: dict[str, float]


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
        # The keywords of a lookup, each with the function that makes it of an example
        self._pickers: dict[str, Any] = {"ids": example_ids}
        if launch.mesh is not None:
            layout = MeshLayout(launch.mesh, launch.processes, options.batch_size, options.negatives)
            self._pickers = {"ids": layout.ids, "mask": layout.mask}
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
            self.dense = layout.on_all(self.dense)

    def _open_table(self, launch: Launch) -> None:
        """A checkpoint also restores the dense weights and the totals."""
        options, checkpoint = self._options, self._checkpoint
        settings: dict[str, Any] = {
            "cache_rows": options.cache_rows,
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
        table, first = self.table, self.table.step
        every = self._options.checkpoint_every
        examples = table.prefetch(map(self._draw, range(first, self._steps)), **self._pickers)
        window = _Window(table)
        for step in range(first, self._steps):
            with StepTraceAnnotation("train", step_num=step):
                fingerprints = self._take_step(examples, log)
                loss = None
                done = step + 1
                is_checkpoint = done == self._steps or (every > 0 and done % every == 0)
                if is_checkpoint or step == first or done % _WINDOW_STEPS == 0:
                    with TraceAnnotation("metrics"):
                        if not math.isfinite(loss := fingerprints.sum("loss")):
                            raise Diverged(f"the loss is {loss} at step {step}")
                        # A process's first step is the one that compiles, so it is not timed.
                        rates = window.close(self.totals, self._options.batch_size, is_timed=step != first)
                        metrics.append(step=step, loss=loss, **rates)
                    if is_checkpoint:
                        self._save(checkpoint, log, metrics)
                    if step == first or is_checkpoint:
                        release_idle_memory()
                    window = _Window(table)
            yield loss
        next(examples, None)  # Ends the table's thread, with all processes together.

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

    def _save(self, checkpoint: Path, log: determinism.Recorder, metrics: MetricsFile) -> None:
        with TraceAnnotation("checkpoint"):
            # The logs must reach the disk first: a resume can drop their lines, but not redo them.
            with self._processes.together():
                log.flush()
                metrics.sync()
            # Of a large table, few rows change between two. The last is whole, as it stays on the disk.
            extra = None if self._processes.index else self._extra()  # Each has its own timings.
            self.table.save(checkpoint, extra=extra, incremental=self.table.step < self._steps)

    def speed(self) -> Results:
        """The results that describe the table's and the step's work."""
        totals = self.totals
        flops, nbytes = self._work_per_step()
        samples = totals.timed_steps * self._options.batch_size
        return {
            "implementation": self.table.implementation,
            "cache_rows": self.table.cache_rows,
            "policy": self._options.policy,
            "hit_rate": totals.hits / lookups if (lookups := totals.hits + totals.misses) else None,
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
        batch = self.table.lookup(
            **{name: pick(example) for name, pick in self._pickers.items()}, insert=False
        )
        arguments = self.dense, batch, example
        counts = self._jitted.lower(*arguments).compile().cost_analysis() or {}
        nbytes_each = counts.get("bytes accessed", 0)
        nbytes = int(nbytes_each) * (self._options.devices or 1) if nbytes_each > 0 else None
        return cost.count_flops(self._jitted, *arguments).matmul, nbytes


class _Window:
    """Some consecutive steps, with no checkpoint among them."""

    def __init__(self, table: embedding.Table) -> None:
        self._table = table
        self._first_step, self._first_stats = table.step, table.stats
        self._start = time.perf_counter()

    def close(self, totals: Totals, batch_size: int, *, is_timed: bool) -> dict[str, float | None]:
        """Adds the window to `totals`, and returns its own rates."""
        seconds = time.perf_counter() - self._start
        steps = self._table.step - self._first_step
        hits = self._table.stats.hits - self._first_stats.hits
        misses = self._table.stats.misses - self._first_stats.misses
        totals.hits += hits
        totals.misses += misses
        if is_timed:
            totals.timed_steps += steps
            totals.timed_seconds += seconds
        rate = steps * batch_size / seconds if is_timed else None
        return {"hit_rate": hits / (hits + misses), "samples_per_second": rate}
