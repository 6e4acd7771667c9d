"""Which CPU kernel runs, and that the choice changes no answer."""

import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._numba._target import HAS_VNNI
from jaxfront.kmeans._engines.cpu._products import SUMS_IN_INT16

CPU_INFO = pathlib.Path("/proc/cpuinfo")
FLAGS = set(CPU_INFO.read_text().split() if CPU_INFO.exists() else [])

NATIVE = "vnni" if HAS_VNNI else "avx2" if SUMS_IN_INT16 else "portable"
AVX2 = "+avx,+avx2,+fma"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq"

# Numba's CPU name and features, the hardware flags that they need, and the kernel that they should get.
MASKS = {
    "baseline": ("generic", "", set(), "portable"),
    "avx2": ("haswell", AVX2, {"avx2"}, "avx2"),
    "avx512": ("skylake-avx512", AVX512, {"avx512bw", "avx512vl"}, "avx2"),
    "avx-vnni": ("haswell", AVX2 + ",+avxvnni", {"avx_vnni"}, "vnni"),
}

FIT = """
import gc, sys, numpy as np
gc.disable()
from jaxfront import kmeans
x = np.load(sys.argv[1])
result = kmeans.fit(x, 70, init=x[:70], max_iter=5, implementation="cpu")
np.savez(sys.argv[2], centroids=result.centroids, labels=result.labels)
print(result.kernel)
if result.kernel == "vnni":  # The prefilter too, at the widest registers.
    from jaxfront.kmeans._engines.cpu import _search
    _search._LEAST_PREFILTERED_VALUES = 0
    assert kmeans.fit(x, 70, init=x[:70], max_iter=5, implementation="cpu").inertia == result.inertia
gc.freeze()
"""

# The AVX-512 VNNI kernel, with its one instruction spelt out in portable code as Intel's manual defines it.
EMULATE_VNNI = """
from llvmlite import ir
from jaxfront._numba import _target

def vpdpbusd(b, args):
    sums, unsigned, signed = args
    lanes = sums.type
    for shift in (0, 8, 16, 24):
        x = b.and_(b.lshr(unsigned, lanes(shift)), lanes(255))
        sums = b.add(sums, b.mul(x, b.ashr(b.shl(signed, lanes(24 - shift)), lanes(24))))
    return sums

real_lanes = _target.REGISTER_LANES
vars(_target).update(HAS_VNNI=True, HAS_AVX2=True, REGISTER_LANES=16, REGISTERS=32)
from jaxfront.kmeans._engines.cpu import _products
vars(_products).update(_int8_products=vpdpbusd, REGISTER_LANES=real_lanes)
"""

COMPILE = """
import re, numba
from jaxfront._numba._jit import lean_kernel
from jaxfront.kmeans._engines.cpu.screen._bounds import Coding, bound_tile
words, floats = numba.types.CPointer(numba.int32), numba.types.CPointer(numba.float32)
signature = (words, floats, numba.typeof(Coding(True, 1, 1, 1)))
tile = lean_kernel(lambda words, floats, coding: bound_tile(words, floats, words, floats, coding, floats))
tile.compile(signature)
print(*sorted(set(re.findall(r"(vpdpbusd|vpmaddubsw)\\s+%(.mm)", tile.inspect_asm(signature))))[0])
"""


def python(code, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    root = pathlib.Path(__file__).parents[4]
    done = subprocess.run(command, env=environment | variables, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def assert_same_fit(random, assert_exact, tmp_path):
    """Fits in a new process, after some code and with some variables, and returns the kernel's name."""
    x = random.standard_normal((1000, 147), np.float32) + np.float32(1e4)
    np.save(tmp_path / "x.npy", x)

    def check(code, **variables):
        files = tmp_path / "x.npy", tmp_path / "result.npz"
        kernel = python(code + FIT, *files, **variables)
        with np.load(files[1]) as result:
            assert_exact(x, result["centroids"], result["labels"])
            np.testing.assert_array_equal(
                result["centroids"], kmeans.fit(x, 70, init=x[:70], max_iter=5).centroids
            )
        return kernel

    return check


@pytest.mark.parametrize("mask", [mask for mask, m in MASKS.items() if m[2] <= FLAGS and m[3] != NATIVE])
@pytest.mark.slow
def test_masked_features_choose_the_kernel_and_change_no_label(mask, assert_same_fit):
    name, features, _, kernel = MASKS[mask]
    assert assert_same_fit("", NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == kernel


@pytest.mark.skipif(HAS_VNNI, reason="the other tests run the real instruction")
@pytest.mark.slow
def test_the_vnni_kernel_with_its_instruction_emulated(assert_same_fit, tmp_path):
    # The cache cannot see the patch, so these kernels are kept apart from the real ones.
    assert assert_same_fit(EMULATE_VNNI, NUMBA_CACHE_DIR=str(tmp_path)) == "vnni"


@pytest.mark.skipif(not SUMS_IN_INT16, reason="needs x86, and the masks cover a CPU with VNNI")
@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("cascadelake", AVX512 + ",+avx512vnni", "vpdpbusd zmm"),
        pytest.param("haswell", AVX2 + ",+avxvnni", "vpdpbusd ymm", marks=pytest.mark.large),
        pytest.param("skylake-avx512", AVX512, "vpmaddubsw zmm", marks=pytest.mark.large),
    ],
)
def test_the_tile_compiles_for_other_cpus(name, features, expected):
    assert python(COMPILE, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == expected


@pytest.mark.skipif(NATIVE == "portable", reason="CPU without an int8 kernel")
def test_int8_gives_way_to_float32_only_where_it_is_too_coarse(random, assert_exact):
    x = random.standard_normal((3000, 64), np.float32)
    x[0] *= 1e9
    assert kmeans.fit(x + np.float32(1e4), 256, max_iter=2).kernel == NATIVE
    groups = x[1:] + 1e4 * np.eye(5, 64, dtype=np.float32)[np.arange(2999) % 5]
    result = kmeans.fit(groups, 512, max_iter=2)
    assert result.kernel == NATIVE
    assert_exact(groups[::7], result.centroids, result.labels[::7])
    x = x[1:] * np.float32(1e-3)
    x[:, 0] = 10 ** random.uniform(-6, 6, len(x))  # Most rows are close together, but in no few tight groups.
    x[:, 1] = 5 * np.sign(x[:, 1])
    result = kmeans.fit(x, 512, init="random", max_iter=2)
    assert result.kernel == NATIVE + "+portable"
    assert_exact(x, result.centroids, result.labels)


@pytest.mark.parametrize("columns", [64, 128, 129, 300])
def test_codes_at_their_limits_do_not_overflow(columns, random, assert_exact):
    # Rows of one magnitude, on all columns or on a few, meet their copies: the largest sums that there are.
    signs = random.choice(np.float32([-1, 1]), (60, columns))
    signs[:6] = 1
    places = np.arange(columns)
    masks = [places >= 0, places % 4 < 2, places % 4 > 1, places < 2, places < 8, places >= columns - 3]
    half = signs * np.tile(masks, (10, 1))
    centroids = np.vstack([half, -half, np.zeros((120, columns), np.float32)])  # The centre is zero.
    x = np.vstack([centroids[:120], 0.9 * centroids[:120]])
    assert_exact(x, centroids, *kmeans.predict(x, centroids, return_distances=True, implementation="cpu"))


@pytest.mark.parametrize(("columns", "k", "spread"), [(3, 300, 0), (24, 40, 2), (24, 1100, 5), (140, 90, 0)])
def test_skipping_centroids_that_hardly_moved_changes_no_label(
    metric, columns, k, spread, random, assert_exact
):
    x = spread * random.standard_normal((k, columns))[np.arange(3000) % k]
    x = (x + random.standard_normal(x.shape)).astype(np.float32)
    init = x[random.integers(len(x), size=k)]  # Repeats leave empty clusters, which then jump.

    def check(step):
        np.testing.assert_array_equal(step.labels, kmeans.predict(x, step.centroids, metric=metric))

    result = kmeans.fit(x, k, init=init, metric=metric, tol=0, callback=check, implementation="cpu")
    assert result.iterations > 2
    assert_exact(x[::10], result.centroids, result.labels[::10], metric=metric)


def test_importing_starts_no_backend_and_loads_no_numba():
    code = """
import sys
from jaxfront import kmeans
from jax._src import xla_bridge
print("numba" in sys.modules, xla_bridge.backends_are_initialized())
"""
    assert python(code) == "False False"
