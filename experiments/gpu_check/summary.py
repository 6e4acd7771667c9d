"""What the check prints. It stays under 12,000 characters, since a remote runner may return no more."""

import textwrap
from collections.abc import Iterator
from typing import Any

from experiments.gpu_check import runner
from experiments.gpu_check.benchmarks import MATRIX

_REASONS_CHARACTERS, _MOST_A_REASON = 5000, 1000


def progress(name: str, outcome: runner.Outcome) -> str:
    passed = sum(check["passed"] for check in outcome.checks)
    return (
        f"{name:<18} {outcome.status:<11} {passed:>2} of {len(outcome.checks):>2} checks, "
        f"{outcome.seconds:5.1f} of {outcome.limit_seconds:.0f} s"
    )


def _benchmark_lines(name: str, benchmark: dict[str, Any]) -> Iterator[str]:
    def figure(contender: str, seconds: float) -> str:
        share = benchmark["share_of_ceiling"].get(contender)
        return f"{contender} {1e3 * seconds:,.3f}" + ("" if share is None else f" ({share:.1%})")

    ceiling, rate = benchmark["ceiling"], benchmark["ceiling_rate"]
    if name != ceiling:
        yield f"  {name}; {ceiling} ceiling"
    elif ceiling == MATRIX:
        yield f"  The {ceiling} ceiling: {rate / 1e12:,.1f} TFLOP/s"
    else:
        yield f"  The {ceiling} ceiling: {rate / 1e9:,.1f} GB/s"
    yield "      " + ", ".join(figure(*timed) for timed in benchmark["seconds"].items())
    if targets := benchmark["targets_met"]:
        yield "      " + ", ".join(f"{'met' if met else 'MISSED'} {what}" for what, met in targets.items())


def _lines(results: dict[str, Any]) -> Iterator[str]:
    if results["benchmarks"]:
        yield "Milliseconds a call, and shares of the ceiling"
    for name, benchmark in results["benchmarks"].items():
        yield from _benchmark_lines(name, benchmark)

    others = {name: part for name, part in results["parts"].items() if part["status"] != runner.PASSED}
    for name, part in others.items():
        width = min(_REASONS_CHARACTERS // len(others), _MOST_A_REASON)
        yield textwrap.shorten(f"{part['status'].upper()} {name}: {part['reason']}", width).rstrip(":")

    environment = results["environment"]
    where = f"on {environment['device']}" if results["on_gpu"] else "at toy size on the CPU"
    verdict = "Passed" if results["passed"] else "FAILED"
    yield f"{verdict} {where}, with jax {environment['jax']}, in {results['seconds']:.0f} s."
    if not results["on_gpu"]:
        yield "No GPU was used and the kernels were interpreted, so the times mean nothing."


def describe(results: dict[str, Any]) -> str:
    return "\n".join(_lines(results))
