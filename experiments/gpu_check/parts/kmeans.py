"""KMeans against float64 NumPy, step by step, and against itself with other chunks and in XLA."""

from typing import Any

import numpy as np

from experiments.gpu_check import workloads
from experiments.gpu_check.report import Report, require, require_close, require_same_bits
from jaxfront import kmeans

_ITERATIONS = 3


def _rows(count: int, k: int, columns: int) -> np.ndarray:
    """Overlapping clusters, and a tight one far away whose rows the kernel's first bounds cannot decide."""
    x, _ = workloads.clusters(count, k // 2, columns)
    x[::16] = 30 + workloads.normal(len(x[::16]), columns, seed=2) / 4
    return x


def _require_lloyd_steps(x: np.ndarray, steps: list[tuple[np.ndarray, np.ndarray, float]]) -> None:
    """Each step's labels and inertia follow from its centroids, and those from the labels before."""
    x, means = x.astype(np.float64), None
    for number, (centroids, labels, inertia) in enumerate(steps):
        centroids = centroids.astype(np.float64)
        if means is not None:
            require_close(f"the centroids of step {number}", centroids, means, 2.0**-23)
        nearest = (np.square(centroids).sum(1)[None] - 2 * x @ centroids.T).argmin(1)
        require_same_bits(f"the labels of step {number}", labels, nearest.astype(np.int32))
        require_close(
            f"the inertia of step {number}", inertia, np.square(x - centroids[nearest]).sum(), 1e-10
        )
        sizes = np.bincount(nearest, minlength=len(centroids))
        sums = np.stack([np.bincount(nearest, column, len(centroids)) for column in x.T], 1)
        means = sums / sizes[:, None]


def _require_same_fit(found: kmeans.Result, expected: kmeans.Result) -> None:
    require_same_bits("the labels", found.labels, expected.labels)
    require_same_bits("the centroids", found.centroids, expected.centroids)


def main(report: Report) -> None:
    count, k, columns, chunk_rows = report.size((70_001, 500, 100, 16_384), toy=(1100, 8, 8, 256))
    x = _rows(count, k, columns)

    def fit(implementation: str, **options: Any) -> kmeans.Result:
        result = kmeans.fit(
            x, k, init=x[:k], max_iter=_ITERATIONS, tol=0, implementation=implementation, **options
        )
        require(result.implementation == implementation, f"it ran on {result.implementation}")
        return result

    def against_float64(implementation: str) -> kmeans.Result | None:
        result, steps = None, []
        with report.check(f"a fit on {implementation} whose chunks come from the host follows float64"):
            result = fit(
                implementation,
                chunk_rows=chunk_rows,
                memory_nbytes=3 * x[:chunk_rows].nbytes,
                callback=lambda step: steps.append((step.centroids.copy(), step.labels.copy(), step.inertia)),
            )
            require(len(steps) == _ITERATIONS + 1, f"it took {len(steps)} steps")
            _require_lloyd_steps(x, steps)
            report.note(**{f"kernel on {implementation}": result.kernel})
        return result

    streamed = against_float64(report.implementation)
    if streamed:
        with report.check("one chunk that stays on the device gives the same bits"):
            resident = fit(report.implementation, chunk_rows=count)
            _require_same_fit(resident, streamed)
            require_same_bits("the inertia", resident.inertia, streamed.inertia)
    if report.implementation != "xla" and (reference := against_float64("xla")) and streamed:
        with report.check("the kernel and XLA give the same bits"):
            _require_same_fit(streamed, reference)
