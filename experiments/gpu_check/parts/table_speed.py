"""Times training steps on a table whose cache misses, with and without reading ahead."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.gpu_check import workloads
from experiments.gpu_check.benchmarks import OURS
from experiments.gpu_check.report import Report
from jaxfront import embedding


@jax.jit
def _gradient(batch: embedding.Batch) -> jax.Array:
    return jax.grad(lambda rows: jnp.sin(batch.gather(rows)).sum())(batch.rows)


def main(report: Report) -> None:
    sizes = report.size(workloads.FULL, toy=workloads.TOY).table
    ids, optimizer = sizes.data(), optax.sgd(workloads.LEARNING_RATE)
    for contender, prefetch in {OURS: True, "without prefetch": False}.items():
        with report.check(f"training steps, {contender}"):
            table = embedding.Table(
                sizes.dim, cache_rows=2 * sizes.ids, optimizer=optimizer, implementation=report.implementation
            )
            # Each step waits for its lookup's victims, so the host never runs far ahead of the device.
            clock = []
            for batch in table.prefetch(ids) if prefetch else map(table.lookup, ids):
                table.update(batch, _gradient(batch))
                clock.append(time.perf_counter())
            with_a_full_cache = np.diff(clock)[sizes.steps // 2 :]
            report.timing(sizes.step, contender, statistics.median(with_a_full_cache.tolist()))
            report.note(hit_rate=table.stats.hit_rate)
