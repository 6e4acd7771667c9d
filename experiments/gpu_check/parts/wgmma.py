"""The assignment kernel that Hopper GPUs use."""

from experiments.gpu_check.assignment import check_kernel
from experiments.gpu_check.report import Report
from jaxfront.kmeans._engines.pallas._search import target_of


def main(report: Report) -> None:
    target = target_of(report.kernels)
    if target.instruction == "wgmma":
        check_kernel(report, target)
    else:
        report.skip(f"compute capability {target.capability} has no wgmma")
