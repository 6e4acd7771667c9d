"""The cache's lookup and eviction kernels against XLA, bit for bit, with enough blocks to fill the GPU."""

import collections

import jax
import jax.numpy as jnp
import numpy as np

from experiments.gpu_check.report import Report, require, require_same_bits
from jaxfront.embedding._cache.device._directory import ops_of
from jaxfront.embedding._cache.device._self_check import check_kernels
from jaxfront.embedding._cache.policy._names import DECAY, LFU, LRU, POLICIES
from jaxfront.embedding._cache.policy._scores import ONE
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, PLANES, WAYS, Tick


def distinct_keys(count: int) -> np.ndarray:
    """Keys that use all 32 bits of each word. Neighbours share their low half."""
    keys = np.random.default_rng(0).integers(1, 2**32, (count, KEY_WORDS), np.uint32)
    keys[:, 0] = np.arange(count, dtype=np.uint32) // 2 * np.uint32(2_654_435_761)
    return keys


def _tick(policy: int, turn: int) -> Tick:
    stamp = 2**32 - 100 + turn
    now = {LRU: stamp, LFU: 0, DECAY: 2**31 + (turn - 3) * ONE}[policy]
    return Tick(np.uint32(stamp), np.uint32(now))


def _compare(implementation: str, policy: int, buckets: int, turns: int) -> collections.Counter[str]:
    """Both implementations serve the same batches, each about as large as the cache, and count the cases."""
    random, count = np.random.default_rng(policy), buckets * WAYS * 9 // 8 - 3
    pool = distinct_keys(3 * count)
    ours, reference = ops_of(implementation), ops_of("xla")
    found, expected = (jnp.zeros((PLANES, buckets, WAYS), jnp.uint32) for _ in range(2))
    cases: collections.Counter[str] = collections.Counter()
    for turn in range(turns):
        keys, tick = pool[random.permutation(len(pool))[:count]], _tick(policy, turn)
        keys[::29] = 0
        counts = (2 ** random.uniform(0, 20, count)).astype(np.uint32)

        found, found_slots = ours.lookup(found, keys, counts, tick, policy)
        expected, slots = reference.lookup(expected, keys, counts, tick, policy)
        require_same_bits(f"the slots of lookup {turn}", found_slots, slots)
        require_same_bits(f"the directory after lookup {turn}", found, expected)

        is_hit = np.asarray(slots) >= 0
        misses, scores = keys * ~is_hit[:, None], tick.now + counts % 7
        found, found_slots, found_victims = ours.evict(found, misses, scores, tick)
        expected, slots, victims = reference.evict(expected, misses, scores, tick)
        require_same_bits(f"the slots of eviction {turn}", found_slots, slots)
        require_same_bits(f"the victims of eviction {turn}", found_victims, victims)
        require_same_bits(f"the directory after eviction {turn}", found, expected)

        slots, victims = jax.device_get((slots, victims))
        cases["hits"] += int(is_hit.sum())
        cases["victims"] += int(np.count_nonzero(victims[:, FEATURE]))
        cases["keys with no room"] += int(np.count_nonzero((slots < 0) & (misses[:, FEATURE] != 0)))
    return cases


def main(report: Report) -> None:
    buckets, turns = report.size((1021, 8), toy=(1, 2))
    for name in report.size(list(POLICIES), toy=["decay"]):
        with report.check(f"lookup and eviction under {name} give XLA's bits"):
            cases = _compare(report.kernels, POLICIES.index(name), buckets, turns)
            require(all(cases.values()), f"the batches left a case untried: {dict(cases)}")
            report.note(**{name: cases})
    if not report.toy:  # The kernels' own tests interpret it.
        with report.check("the kernels pass their self-check"):
            check_kernels()
