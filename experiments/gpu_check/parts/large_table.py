"""A cache and a directory of over 2^32 words each, where a 32-bit position would wrap round."""

import gc

import jax.numpy as jnp
import numpy as np

from experiments.gpu_check.parts.cache_kernels import distinct_keys
from experiments.gpu_check.report import Report, require, require_same_bits
from experiments.gpu_check.training import MOMENTUM, Training
from jaxfront._core._dispatch import default_device
from jaxfront.embedding._cache.device._directory import ops_of
from jaxfront.embedding._cache.policy._names import LRU
from jaxfront.pallas.cache._layout import PLANES, WAYS, Tick

# Of each, the last fifth lies past 2^32 words.
_WORDS = 5 * 2**30
# JAX takes memory in powers of two, and the other parts need some too.
_LEAST_MEMORY_NBYTES = 32 << 30


def _check_records(report: Report) -> None:
    training = report.size(
        Training(keys=2**16, batch=2**14, dim=64, steps=6), toy=Training(keys=384, batch=128, dim=4, steps=2)
    )
    cache_rows = report.size(_WORDS, toy=4096) // (2 * training.dim)  # A row and its momentum.
    initial, table = training.on_a_table(MOMENTUM, cache_rows, report.implementation)
    require_same_bits("the rows", table.read(training.ids), training.dense(MOMENTUM, initial))
    require(table.stats.hits, "no row was read from the cache")
    if not report.toy:
        nbytes = default_device().memory_stats()["bytes_in_use"]
        require(nbytes >= 4 * _WORDS, f"the cache takes only {nbytes:,} bytes")


def _check_directory(report: Report) -> None:
    buckets, count = report.size((_WORDS // (PLANES * WAYS), 2**16), toy=(4, 16))
    ops, keys = ops_of(report.implementation), distinct_keys(count)
    scores = np.arange(1, count + 1, dtype=np.uint32)
    directory = jnp.zeros((PLANES, buckets, WAYS), jnp.uint32)

    def require_held(op: str, scores: np.ndarray, stamp: int) -> None:
        held = directory[:, slots // WAYS, slots % WAYS].T
        expected = np.column_stack([keys, scores, np.full_like(scores, stamp)])
        require_same_bits(f"the slots' words after {op}", held, expected)

    directory, slots, _ = ops.evict(directory, keys, scores, Tick(np.uint32(7), np.uint32(7)))
    slots = np.asarray(slots)
    require_held("eviction", scores, stamp=7)
    directory, found = ops.lookup(directory, keys, scores, Tick(np.uint32(8), np.uint32(9)), LRU)
    require_same_bits("the slots that lookup found", found, slots)
    require_held("lookup", np.full_like(scores, 9), stamp=8)


def main(report: Report) -> None:
    if not report.toy and (nbytes := default_device().memory_stats()["bytes_limit"]) < _LEAST_MEMORY_NBYTES:
        report.skip(f"JAX has {nbytes >> 30} GiB on this GPU, and it needs {_LEAST_MEMORY_NBYTES >> 30}")
        return
    with report.check("a large cache gives dense optax's bits"):
        _check_records(report)
    gc.collect()  # The two need not fit together.
    with report.check("a large directory holds what the kernels put in it"):
        _check_directory(report)
