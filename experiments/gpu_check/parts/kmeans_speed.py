"""Times a Lloyd iteration whose rows stay on the device, and one whose rows all cross from the host."""

import statistics
import time

import numpy as np

from experiments.gpu_check import workloads
from experiments.gpu_check.benchmarks import OURS
from experiments.gpu_check.report import Report, require, require_same_bits
from jaxfront import kmeans

_ITERATIONS = 4


def main(report: Report) -> None:
    sizes = report.size(workloads.FULL, toy=workloads.TOY).lloyd
    x, centroids = sizes.data()

    def fit(memory_chunks: int, *, overlap: bool = True) -> tuple[kmeans.Result, float]:
        """The fit, and its median iteration but for the first, which may compile."""
        clock: list[float] = []
        result = kmeans.fit(
            x,
            sizes.k,
            init=centroids,
            max_iter=_ITERATIONS,
            tol=0,
            chunk_rows=sizes.chunk_rows,
            memory_nbytes=memory_chunks * x[: sizes.chunk_rows].nbytes,
            overlap=overlap,
            implementation=report.implementation,
            callback=lambda _: clock.append(time.perf_counter()),
        )
        return result, statistics.median(np.diff(clock)[1:].tolist())

    with report.check("fits on the device and from the host give the same bits"):
        resident, seconds = fit(2 * sizes.chunks)
        report.timing(sizes.resident, OURS, seconds)
        for contender, overlap in {OURS: True, "without overlap": False}.items():
            streamed, seconds = fit(3, overlap=overlap)  # Three chunks are in flight, so none can stay.
            copies = sum(event.stage == "copy" for event in streamed.timings.events)
            require(copies >= sizes.chunks * streamed.steps, f"only {copies} chunks were copied")
            report.timing(sizes.streamed, contender, seconds)
            require_same_bits("the centroids", streamed.centroids, resident.centroids)
