"""One suite for every implementation of the cache's ops, against a model made of Python lists."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

from jaxfront.embedding._cache.cpu import _kernels as kernels
from jaxfront.embedding._cache.device import _xla
from jaxfront.embedding._cache.device._directory import as_words, pallas_lookup
from jaxfront.embedding._cache.policy import _scores
from jaxfront.embedding._cache.policy._names import DECAY, LFU, LRU
from jaxfront.embedding._cache.policy._scores import HALF_LIFE_IN_CAPACITIES, MOST_USES, ONE, tick_at
from jaxfront.pallas.cache import _layout as layout
from jaxfront.pallas.cache._layout import PLANES, WAYS, Tick


class Cpu:
    find = staticmethod(kernels.find)
    scores_after = staticmethod(_scores.scores_after)

    @staticmethod
    def lookup(directory, keys, counts, tick, policy):
        return directory, kernels.lookup(directory, keys, counts, tick, policy)

    @staticmethod
    def evict(directory, keys, scores, tick):
        return directory, *kernels.evict(directory, keys, scores, tick)


class Xla:
    find = staticmethod(jax.jit(_xla.find))

    @staticmethod
    def scores_after(policy, scores, counts, now):
        return jax.jit(_xla.scores_after, static_argnums=0)(policy, scores, counts, np.uint32(now))

    @staticmethod
    def lookup(directory, keys, counts, tick, policy):
        return jax.jit(_xla.lookup, static_argnums=4)(directory, keys, counts, as_words(tick), policy)

    @staticmethod
    def evict(directory, keys, scores, tick):
        slots, victims = jax.jit(_xla.choose_victims)(directory, keys, as_words(tick))
        return jax.jit(_xla.insert)(directory, slots, keys, scores, as_words(tick)), slots, victims


class Pallas:
    """The kernels, on a GPU or in the interpreter."""

    def __init__(self, interpret):
        from jaxfront.pallas.cache._evict import evict

        # The interpreter's program takes longer to optimise than to run.
        options = {"xla_backend_optimization_level": 0} if interpret else None
        jit = functools.partial(jax.jit, compiler_options=options)
        self._lookup = jit(functools.partial(pallas_lookup, interpret=interpret), static_argnums=4)
        self._evict = jit(functools.partial(evict, interpret=interpret))
        self.keys_a_test = 70 if interpret else math.inf

    def lookup(self, directory, keys, counts, tick, policy):
        return self._lookup(directory, keys, counts, as_words(tick), policy)

    def evict(self, directory, keys, scores, tick):
        return self._evict(directory, keys, scores, as_words(tick))


@functools.cache
def _ops(name):
    return {"cpu": Cpu, "xla": Xla}.get(name) or Pallas(interpret=name == "pallas_interpreter")


KERNELS = [pytest.param("pallas_interpreter", marks=pytest.mark.kernels)]
if jax.default_backend() == "gpu":
    KERNELS = ["pallas"]


@pytest.fixture(params=["cpu", "xla", *KERNELS])
def ops(request):
    return _ops(request.param)


@pytest.fixture(params=["xla", *KERNELS])
def other_than_cpu(request):
    return _ops(request.param)


class Rationed:
    """A simulated GPU takes milliseconds a key, so it gets a ration of keys, and Cpu the other steps."""

    def __init__(self, ops):
        self._ops, self._ration = ops, getattr(ops, "keys_a_test", math.inf)
        self._is_limited, self.steps_taken = self._ration < math.inf, 0

    def for_step(self, keys, is_warm):
        count = np.count_nonzero(keys[:, layout.FEATURE])
        if self._is_limited and not (is_warm and count <= self._ration):
            return Cpu
        self._ration -= max(count, 60)
        self.steps_taken += 1
        return self._ops


def bucket_of(key, buckets):
    word = 0
    for part in reversed(key):
        word ^= part
        word = (word ^ word >> 16) * 0x7FEB352D % 2**32
        word = (word ^ word >> 15) * 0x846CA68B % 2**32
        word ^= word >> 16
    return word % buckets


class Model:
    """An LFU cache whose buckets are lists of (key, score, stamp)."""

    def __init__(self, buckets):
        self.buckets = [[] for _ in range(buckets)]

    def lookup(self, key, count, stamp):
        number = bucket_of(key, len(self.buckets))
        for way, (held, score, _) in enumerate(self.buckets[number]):
            if held == key:
                self.buckets[number][way] = (key, score + count, stamp)
                return number * WAYS + way
        return -1

    def evict(self, key, score, stamp):
        number = bucket_of(key, len(self.buckets))
        bucket = self.buckets[number]
        if len(bucket) < WAYS:
            bucket.append((key, score, stamp))
            return number * WAYS + len(bucket) - 1, [0] * 4
        idle = [(held[1], way) for way, held in enumerate(bucket) if held[2] != stamp]
        if not idle:
            return -1, [0] * 4
        victim_score, way = min(idle)
        victim, bucket[way] = bucket[way][0], (key, score, stamp)
        return number * WAYS + way, [*victim, victim_score]


@pytest.mark.parametrize(("buckets", "batch", "steps"), [(1, 300, 6), (3, 300, 12), (20, 16, 260)])
def test_slots_and_victims_are_those_of_the_model(ops, buckets, batch, steps):
    random = np.random.default_rng(buckets)
    halves = [0, 1, 2**31, 2**32 - 1, *random.integers(0, 2**32, 12 + 3 * buckets).tolist()]
    pool = np.array(
        [(low, high, tag) for low in halves for high in halves for tag in (1, 2**32 - 1)], np.uint32
    )
    directory, model, evicted = np.zeros((PLANES, buckets, WAYS), np.uint32), Model(buckets), 0
    rationed = Rationed(ops)
    for stamp in range(1, steps + 1):
        keys = pool[random.choice(len(pool), batch, replace=False)]
        keys[random.random(batch) < (0.05 if stamp % 2 or batch == 16 else 0.8), layout.FEATURE] = 0
        counts = random.integers(1, 3, batch).astype(np.uint32)
        pairs = list(zip(map(tuple, keys.tolist()), counts.tolist(), strict=True))

        runner = rationed.for_step(keys, is_warm=evicted > 20)
        expected = [model.lookup(key, count, stamp) for key, count in pairs]
        if hasattr(runner, "find"):
            assert runner.find(directory, keys).tolist() == expected
        directory, slots = runner.lookup(directory, keys, counts, Tick(stamp, 0), LFU)
        assert slots.tolist() == expected

        keys[np.asarray(slots) >= 0, layout.FEATURE] = 0
        expected = [
            model.evict(key, count, stamp) if is_miss else (-1, [0] * 4)
            for (key, count), is_miss in zip(pairs, keys[:, layout.FEATURE], strict=True)
        ]
        directory, slots, victims = runner.evict(directory, keys, counts, Tick(stamp, 0))
        assert list(zip(slots.tolist(), victims.tolist(), strict=True)) == expected
        directory = np.array(directory)
        evicted += np.count_nonzero(victims[:, layout.FEATURE])
    assert evicted > 50
    assert rationed.steps_taken


def test_the_oldest_row_leaves_after_the_clock_wraps(ops):
    keys = np.array([(low, 0, 1) for low in range(WAYS + 1)], np.uint32)
    stamps = (np.arange(WAYS)[::-1] - 60).astype(np.uint32)
    directory = np.stack([*keys[:WAYS].T, stamps, stamps])[:, None].copy()
    _, slots, _ = ops.evict(directory, keys[WAYS:], np.array([100], np.uint32), Tick(100, 100))
    assert slots.tolist() == [WAYS - 1]


@pytest.mark.parametrize("ops", ["cpu", "xla"], indirect=True)
@pytest.mark.parametrize("start", [1, 2**32 - 5 * ONE])
def test_a_decayed_score_is_the_log_of_the_decayed_count(ops, start):
    random = np.random.default_rng(0)
    scores, weights = np.zeros(64, np.uint32), np.zeros(64)
    for elapsed in np.sort(random.integers(0, 12 * ONE, 30)).tolist():
        counts = (2 ** random.uniform(0, 12, 64)).astype(np.uint32)
        scores = np.asarray(ops.scores_after(DECAY, scores, counts, (start + elapsed) % 2**32))
        weights += counts * 2 ** (elapsed / ONE)
    np.testing.assert_allclose((scores - np.uint32(start)) / ONE, np.log2(weights), atol=math.log2(1.03))


@pytest.mark.parametrize("policy", [LRU, LFU, DECAY])
def test_scores_have_the_same_bits_in_every_implementation(policy):
    random = np.random.default_rng(0)
    now = 2**31 - 1000
    near = now + random.integers(-70 * ONE, 70 * ONE, 5000)
    scores = np.concatenate([[0, 1, now], near, random.integers(0, 2**32, 500)]).astype(np.uint32)
    scores = scores.clip(0, MOST_USES) if policy == LFU else scores
    counts = (2 ** random.uniform(0, 31.9, len(scores))).astype(np.uint32)
    np.testing.assert_array_equal(*(ops.scores_after(policy, scores, counts, now) for ops in (Cpu, Xla)))


@pytest.mark.parametrize("now", [0, 5000, 2**31, 2**32 - 3])
def test_awkward_directories_give_the_same_bits_in_every_implementation(other_than_cpu, now):
    """Holes anywhere, shared low halves, tied and extreme scores, and slots that are already in use."""
    random = np.random.default_rng(now)
    pool = np.array(list(itertools.product(range(20), range(20), (1, 2, 3))), np.uint32)
    extremes = [0, 1, *((now + 2**31 + step) % 2**32 for step in (-2, -1, 0, 1))]
    directory = np.zeros((PLANES, 3, WAYS), np.uint32)
    kernels.evict(directory, random.permutation(pool), np.ones(len(pool), np.uint32), Tick(1, now))
    rationed = Rationed(other_than_cpu)
    for stamp in range(2, 42):
        tick, shape = Tick(stamp, now), directory.shape[1:]
        scores = [random.integers(now - 40, now + 40, shape) % 2**32, random.choice(extremes, shape)]
        directory[layout.SCORE] = np.where(random.random(shape) < random.choice([0, 0.02, 1]), *scores[::-1])
        if stamp % 5 == 0:
            directory[layout.SCORE] = random.choice(extremes[2:4], shape)
        directory[layout.STAMP, random.random(shape) < random.choice([0, 0.1, 0.97])] = stamp
        directory[:, random.random(shape) < random.choice([0, 0, 0.05])] = 0
        directory[:, directory[layout.FEATURE] == 0] = 0
        keys = random.permutation(pool)[:300]
        keys[random.random(300) < random.choice([0.05, 0.95]), layout.FEATURE] = 0
        counts = random.integers(1, 9, 300).astype(np.uint32)

        outcomes = []
        for runner in Cpu, rationed.for_step(keys, is_warm=True):
            after, slots = runner.lookup(directory.copy(), keys, counts, tick, DECAY)
            absent = keys * (np.asarray(slots) < 0)[:, None]
            outcomes.append((slots, *runner.evict(after, absent, counts + np.uint32(now), tick)))
        for ours, theirs in zip(*outcomes, strict=True):
            np.testing.assert_array_equal(ours, theirs)
        directory = outcomes[0][1]
    assert rationed.steps_taken


def test_a_bucket_with_more_misses_than_ways_takes_the_first_ones(ops):
    keys = np.array([(2**32 - 1 - low, 0, 1) for low in range(300)], np.uint32)
    keys[:20, layout.FEATURE] = 0
    directory, scores = np.zeros((PLANES, 1, WAYS), np.uint32), np.arange(300, dtype=np.uint32)
    directory, slots, victims = ops.evict(directory, keys, scores, Tick(1, 0))
    assert slots.tolist() == [-1] * 20 + list(range(WAYS)) + [-1] * 152
    np.testing.assert_array_equal(directory[:, 0].T, np.c_[keys, scores, [1] * 300][20 : 20 + WAYS])
    assert not victims.any()


def test_keys_need_not_be_contiguous():
    keys = np.arange(1, 301, dtype=np.uint32).reshape(100, 3)
    directory = np.zeros((PLANES, 5, WAYS), np.uint32)
    slots, _ = kernels.evict(directory, keys, np.ones(100, np.uint32), Tick(1, 0))
    np.testing.assert_array_equal(kernels.find(directory, np.asfortranarray(keys)[::2]), slots[::2])


def test_the_clock_is_exact_after_any_number_of_requests():
    for requests in 0, 999, 10**9 + 7, 2**62:
        half_lives = requests * ONE // (HALF_LIFE_IN_CAPACITIES * 384)
        assert tick_at(DECAY, 2**32 + 7, requests, 384) == (7, (half_lives + 1) % 2**32)
    assert tick_at(LRU, 2**32 + 7, 99, 384) == (7, 7)
    assert tick_at(LFU, 7, 99, 384) == (7, 0)
