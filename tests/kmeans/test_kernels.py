"""Which CPU kernel runs, and that the choice changes no answer."""

import os
import pathlib
import subprocess
import sys
from concurrent import futures

import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront.cpu._simd import HAS_VNNI

CPU_INFO = pathlib.Path("/proc/cpuinfo")
FLAGS = set(CPU_INFO.read_text().split() if CPU_INFO.exists() else [])

# Numba's CPU name and features, the hardware flags that they need, and the kernel that they should get.
MASKS = {
    "baseline": ("generic", "", set(), "portable"),
    "avx2": ("haswell", "+avx,+avx2,+fma", {"avx2"}, "portable"),
    "avx-vnni": ("haswell", "+avx,+avx2,+fma,+avxvnni", {"avx_vnni"}, "vnni"),
}

FIT = """
import sys, numpy as np
from jaxfront import kmeans
x = np.load(sys.argv[1])
result = kmeans.fit(x, 70, init=x[:70], max_iter=3, implementation="cpu")
np.savez(sys.argv[2], centroids=result.centroids, labels=result.labels)
print(result.kernel)
"""


def python(code, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(command, env=environment | variables, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_masked_features_choose_the_kernel_and_change_no_label(random, assert_exact, tmp_path):
    x = random.standard_normal((1000, 37), np.float32) + np.float32(1e4)
    np.save(tmp_path / "x.npy", x)

    def fit_masked(mask):
        name, features, _, _ = MASKS[mask]
        variables = {
            "NUMBA_CPU_NAME": name,
            "NUMBA_CPU_FEATURES": features,
            "NUMBA_CACHE_DIR": str(tmp_path / mask),
        }
        return python(FIT, tmp_path / "x.npy", tmp_path / f"{mask}.npz", **variables)

    runnable = {mask: kernel for mask, (_, _, needs, kernel) in MASKS.items() if needs <= FLAGS}
    with futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(fit_masked, runnable)) == list(runnable.values())
    native = kmeans.fit(x, 70, init=x[:70], max_iter=3)
    for mask in runnable:
        with np.load(tmp_path / f"{mask}.npz") as masked:
            assert_exact(x, masked["centroids"], masked["labels"])
            np.testing.assert_array_equal(masked["centroids"], native.centroids)


@pytest.mark.skipif(not HAS_VNNI, reason="CPU without VNNI")
def test_int8_gives_way_to_float32_only_where_it_is_too_coarse(random, assert_exact):
    x = random.standard_normal((3000, 64), np.float32)
    x[0] *= 1e9
    assert kmeans.fit(x + np.float32(1e4), 256, max_iter=2).kernel == "vnni"
    x[:, 0] += 300 * np.sign(x[:, 1])
    result = kmeans.fit(x, 256, max_iter=2)
    assert result.kernel == "vnni+portable"
    assert_exact(x, result.centroids, result.labels)


def test_importing_starts_no_backend_and_loads_no_numba():
    code = """
import sys
from jaxfront import kmeans
from jax._src import xla_bridge
print("numba" in sys.modules, xla_bridge.backends_are_initialized())
"""
    assert python(code) == "False False"
