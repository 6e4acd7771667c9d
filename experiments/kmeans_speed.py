"""Times KMeans beside faiss and scikit-learn: whole fits from the same centroids, one process each.

    python -m experiments.kmeans_speed

Exits with status 1 if the inertias disagree.
"""

import dataclasses
import multiprocessing
import os
import pathlib
import time
from collections.abc import Callable
from concurrent import futures
from importlib import metadata

import numpy as np
from absl import app, flags

_ROWS = flags.DEFINE_integer("rows", 200_000, "Rows of standard normal float32 data.", lower_bound=1)
_COLUMNS = flags.DEFINE_integer("columns", 256, "Columns of the data.", lower_bound=1)
_K = flags.DEFINE_integer("k", 1024, "Clusters.", lower_bound=1)
_ITERATIONS = flags.DEFINE_integer("iterations", 10, "Centroid updates in a fit.", lower_bound=1)
_REPEATS = flags.DEFINE_integer("repeats", 3, "Timed fits each, of which the fastest counts.", lower_bound=1)
_IMPLEMENTATION = flags.DEFINE_enum("implementation", "cpu", ["cpu", "xla"], "Ours to time.")

_INERTIA_TOLERANCE = 1e-4  # The peers label in float32, so their paths part from ours at near ties.


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int
    columns: int
    k: int
    iterations: int
    repeats: int
    implementation: str


# Each contender fits from the first k rows and returns its centroids and a description of itself.
Fit = Callable[[np.ndarray, Workload], tuple[np.ndarray, str]]


def fit_jaxfront(x: np.ndarray, work: Workload) -> tuple[np.ndarray, str]:
    from jaxfront import kmeans

    options = {"max_iter": work.iterations, "tol": 0, "implementation": work.implementation}
    result = kmeans.fit(x, work.k, init=x[: work.k], **options)
    return result.centroids, f"jaxfront ({result.kernel})"


def fit_faiss(x: np.ndarray, work: Workload) -> tuple[np.ndarray, str]:
    """Unlike the others, faiss does not label the rows after its last update: it makes one pass fewer."""
    import faiss

    no_sampling = {"min_points_per_centroid": 1, "max_points_per_centroid": len(x)}
    model = faiss.Kmeans(work.columns, work.k, niter=work.iterations, **no_sampling)
    model.train(x, init_centroids=x[: work.k])
    return model.centroids, f"faiss {faiss.__version__}"


def fit_scikit_learn(x: np.ndarray, work: Workload) -> tuple[np.ndarray, str]:
    from sklearn.cluster import KMeans

    model = KMeans(work.k, init=x[: work.k].copy(), n_init=1, max_iter=work.iterations, tol=0, copy_x=False)
    return model.fit(x).cluster_centers_, f"scikit-learn {metadata.version('scikit-learn')}"


def inertia(x: np.ndarray, centroids: np.ndarray) -> float:
    """In float64 NumPy, so that no contender marks its own work."""
    c = centroids.astype(np.float64)
    blocks = (x[start : start + 2048].astype(np.float64) for start in range(0, len(x), 2048))
    return float(sum(((c * c).sum(1) - 2 * b @ c.T).min(1).sum() + (b * b).sum() for b in blocks))


def measure(fit: Fit, work: Workload) -> tuple[str, float, float]:
    """Name, seconds and inertia. A first, untimed fit pays for imports and compilation."""
    x = np.random.default_rng(0).standard_normal((work.rows, work.columns), np.float32)
    fit(x, dataclasses.replace(work, iterations=1))
    seconds = []
    for _ in range(work.repeats):
        start = time.perf_counter()
        centroids, name = fit(x, work)
        seconds.append(time.perf_counter() - start)
    return name, min(seconds), inertia(x, centroids)


def measure_in_new_process(fit: Fit, work: Workload) -> tuple[str, float, float]:
    """A process each keeps thread pools apart, and lets each OpenBLAS pick its fastest kernels."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    cpu_info = pathlib.Path("/proc/cpuinfo")
    if fit is fit_faiss and cpu_info.exists() and "avx512vl" in cpu_info.read_text().split():
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"  # Its OpenBLAS does not recognise recent CPUs.
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, fit, work).result()


def main(_: list[str]) -> int:
    work = Workload(*(flag.value for flag in (_ROWS, _COLUMNS, _K, _ITERATIONS, _REPEATS, _IMPLEMENTATION)))
    print(
        f"{work.rows:,} x {work.columns}, k = {work.k}, {work.iterations} iterations, "
        f"best of {work.repeats}, {os.cpu_count()} cores"
    )
    print(f"{'':28}{'seconds':>8}{'over ours':>11}{'inertia':>16}", flush=True)
    results = []
    for fit in (fit_jaxfront, fit_faiss, fit_scikit_learn):
        name, seconds, found = measure_in_new_process(fit, work)
        results.append((seconds, found))
        print(f"{name:28}{seconds:8.2f}{seconds / results[0][0]:10.2f}x{found:16.1f}", flush=True)
    (our_seconds, our_inertia), *peers = results
    print(f"jaxfront runs at {min(peers)[0] / our_seconds:.2f}x the speed of the faster peer.")
    gap = max(abs(found - our_inertia) for _, found in peers) / our_inertia
    agree = gap <= _INERTIA_TOLERANCE
    print(f"The inertias {'agree' if agree else 'DISAGREE'}: they differ by {gap:.1e}, relative.")
    return 0 if agree else 1


if __name__ == "__main__":
    app.run(main)
