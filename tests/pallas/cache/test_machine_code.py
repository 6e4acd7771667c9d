"""The cache's kernels as compiled for each GPU, on the largest directory that int32 slots allow."""

import mmap
import re
import tempfile

import numpy as np
import pytest

from jaxfront.embedding._cache.cpu import _kernels as cpu
from jaxfront.embedding._cache.policy._names import DECAY, LFU, LRU
from jaxfront.embedding._cache.policy._scores import ONE
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, PLANES, SCORE, STAMP, WAYS, Tick
from tests.embedding.cache.test_ops import bucket_of
from tests.pallas.cache.emulated import EmulatedCache
from tests.pallas.compiler import GPUS
from tests.pallas.ptx_emulator import KernelError

BUCKETS, KEYS = 2**24 - 3, 1001
NBYTES = 4 * PLANES * BUCKETS * WAYS
TICK = Tick(stamp=9, now=2**32 - ONE)


def sparse_directory(homes, buckets):
    """43 GB that take up only the pages that are touched."""
    with tempfile.TemporaryFile() as file:
        file.truncate(NBYTES)
        pages = mmap.mmap(file.fileno(), NBYTES)
    pages.madvise(mmap.MADV_RANDOM)
    directory = np.ndarray((PLANES, BUCKETS, WAYS), np.uint32, pages)
    directory[:, homes] = buckets
    return directory


@pytest.fixture(scope="module")
def case():
    """Keys, their uses, and their full buckets, which hold every second key. Most of the batch is padding."""
    random = np.random.default_rng(0)
    keys = random.integers(1, 2**32, (KEYS, KEY_WORDS), np.uint32)
    real = np.r_[:70, KEYS - 30 : KEYS]
    keys[70:-30, FEATURE] = 0
    homes = np.array([bucket_of(key, BUCKETS) for key in keys[real].tolist()])
    buckets = random.integers(1, 2**32, (PLANES, len(real), WAYS), np.uint32)
    buckets[SCORE] = np.uint32(TICK.now) - random.integers(0, 20 * ONE, (len(real), WAYS), np.uint32)
    buckets[STAMP] = random.choice([TICK.stamp, 1], (len(real), WAYS))
    buckets[:KEY_WORDS, np.arange(0, 100, 2), random.permutation(WAYS)[:50]] = keys[real[::2]].T
    return keys, (2 ** random.uniform(0, 31, KEYS)).astype(np.uint32), homes, buckets


def assert_same_as_on_the_cpu(cache, case, policy=None):
    keys, counts, homes, buckets = case
    ours, theirs = sparse_directory(homes, buckets), sparse_directory(homes, buckets)
    if policy is None:
        keys = keys * (cpu.find(theirs, keys) < 0)[:, None]
        outputs, expected = cache.evict(ours, keys, counts, TICK)[1:], cpu.evict(theirs, keys, counts, TICK)
    else:
        if policy == LFU:
            ours[SCORE, homes] = theirs[SCORE, homes] = buckets[SCORE] // 2
        outputs = cache.lookup(ours, keys, counts, TICK, policy)[1:]
        expected = (cpu.lookup(theirs, keys, counts, TICK, policy),)
    assert np.count_nonzero(expected[0] >= 0) == 50
    assert expected[0].max() > 0.9 * 2**31
    for got, wanted in zip((*outputs, ours[:, homes]), (*expected, theirs[:, homes]), strict=True):
        np.testing.assert_array_equal(got, wanted)


BOTH_KERNELS = pytest.mark.parametrize("policy", [DECAY, None], ids=["lookup", "evict"])


@BOTH_KERNELS
@pytest.mark.parametrize("gpu", GPUS)
def test_nothing_spills_and_the_directory_is_not_copied(compile_for, gpu, policy):
    program = EmulatedCache(compile_for, gpu).program(BUCKETS, KEYS, policy)
    program.assert_no_spills()
    program.assert_no_expanded_scatters()
    program.assert_in_place(NBYTES)
    program.assert_temporaries_below(64 * KEYS)


@BOTH_KERNELS
@pytest.mark.parametrize("gpu", GPUS)
def test_offsets_past_32_bits_are_right_and_no_threads_race(compile_for, case, gpu, policy):
    assert_same_as_on_the_cpu(EmulatedCache(compile_for, gpu), case, policy)


@pytest.mark.parametrize("policy", [LRU, LFU, DECAY])
def test_a_lookup_touches_16_sectors_for_a_miss_and_20_for_a_hit(compile_for, case, policy):
    cache = EmulatedCache(compile_for, "h100")
    assert_same_as_on_the_cpu(cache, case, policy)
    assert cache.sectors["directory"] == 50 * 16 + 50 * 20


def test_a_lookup_has_its_whole_bucket_in_flight_and_waits_for_no_other_warp(compile_for):
    ptx = EmulatedCache(compile_for, "h100").program(BUCKETS, KEYS, DECAY).kernels[0].ptx
    probe = ptx[ptx.index("ld.global") :]
    assert not re.search(r"bar\.sync|\.shared|\batom\.|\bred\.|\bbra\b", probe)
    steps = re.findall(r"ld\.global\.v4|setp\.eq", probe[probe.index("ld.global.v4") :])
    assert steps[:5] == ["ld.global.v4"] * 4 + ["setp.eq"]


@BOTH_KERNELS
def test_a_missing_barrier_between_reading_and_writing_scores_is_caught(compile_for, case, policy):
    cache = EmulatedCache(compile_for, "h100", lambda ptx: re.sub(r"bar\.warp\.sync[^;]*;", "", ptx))
    with pytest.raises(KernelError, match="race"):
        assert_same_as_on_the_cpu(cache, case, policy)


@BOTH_KERNELS
def test_a_32_bit_offset_is_caught(compile_for, case, policy):
    cache = EmulatedCache(compile_for, "h100", lambda ptx: ptx.replace("mul.wide.u32", "mul.lo.u32"))
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        assert_same_as_on_the_cpu(cache, case, policy)


def test_a_missing_bounds_check_is_caught(compile_for, case):
    cache = EmulatedCache(compile_for, "h100", lambda ptx: re.sub(r"@%p\d+ (?=ld\.global\.nc)", "", ptx))
    with pytest.raises(KernelError, match="out of bounds"):
        assert_same_as_on_the_cpu(cache, case, DECAY)
