"""The assignment kernel that all other GPUs use.

A Hopper GPU runs Blackwell's form of it, which copies by TMA. Mosaic compiles the form with `cp.async` only
for Ampere and Ada.
"""

from experiments.gpu_check.assignment import check_kernel
from experiments.gpu_check.report import Report
from jaxfront.kmeans._engines.pallas._search import target_of

_BLACKWELL = 10.0


def main(report: Report) -> None:
    target = target_of(report.kernels)
    if target.instruction != "mma":
        target = target._replace(capability=_BLACKWELL)
    check_kernel(report, target)
