"""Times a JAX function for a report."""

from collections.abc import Callable
from typing import Any

import jax

from experiments.gpu_check.benchmarks import Benchmark, seconds_per_call
from experiments.gpu_check.report import Report


def time_call(
    report: Report, benchmark: Benchmark, contender: str, function: Callable[..., Any], *arguments: Any
) -> None:
    """The arguments go to the device beforehand."""
    arguments = jax.device_put(arguments)
    seconds = seconds_per_call(lambda: function(*arguments), jax.block_until_ready, toy=report.toy)
    report.timing(benchmark, contender, seconds)
