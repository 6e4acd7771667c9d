"""Times the cache's lookup and eviction on a full directory."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from experiments.gpu_check import workloads
from experiments.gpu_check.benchmarks import OURS
from experiments.gpu_check.jax_timing import time_call
from experiments.gpu_check.report import Report, require
from jaxfront.embedding._cache.device._directory import ops_of
from jaxfront.embedding._cache.policy._names import LRU
from jaxfront.pallas.cache._layout import PLANES, WAYS, Tick


class _Directory:
    """A full directory under LRU, and batches of keys that have long left it by the time they come again."""

    def __init__(self, sizes: workloads.Cache, implementation: str) -> None:
        self._ops, self._stamps = ops_of(implementation), itertools.count(1)
        self._words = jnp.zeros((PLANES, sizes.buckets, WAYS), jnp.uint32)
        low, self._ones = jnp.arange(sizes.keys, dtype=jnp.uint32), jnp.ones(sizes.keys, jnp.uint32)
        highs = np.arange(2 * sizes.buckets * WAYS // sizes.keys, dtype=np.uint32)
        self._batches = itertools.cycle(
            [jnp.stack([low, self._ones * high, self._ones], 1) for high in highs]
        )
        for _ in highs:
            self.evict()

    def _tick(self) -> Tick:
        stamp = np.uint32(next(self._stamps))
        return Tick(stamp, stamp)

    def evict(self) -> jax.Array:
        self._newest, tick = next(self._batches), self._tick()
        self._words, slots, _ = self._ops.evict(self._words, self._newest, self._ones * tick.now, tick)
        return slots

    def lookup(self) -> jax.Array:
        self._words, slots = self._ops.lookup(self._words, self._newest, self._ones, self._tick(), LRU)
        return slots


def main(report: Report) -> None:
    sizes = report.size(workloads.FULL, toy=workloads.TOY).cache
    for contender, implementation in {OURS: report.implementation, "XLA": "xla"}.items():
        with report.check(f"{contender} finds the keys that it has just admitted"):
            directory = _Directory(sizes, implementation)
            time_call(report, sizes.lookup, contender, directory.lookup)
            time_call(report, sizes.eviction, contender, directory.evict)
            given, found = np.asarray(directory.evict()), np.asarray(directory.lookup())
            wrong = np.count_nonzero((given < 0) | (found != given))
            require(not wrong, f"{wrong:,} of {sizes.keys:,} keys are not where they were put")
