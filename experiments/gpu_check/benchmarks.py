"""Times calls, and puts each benchmark's contenders beside each other and beside its ceiling."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

OURS, PYTORCH = "jaxfront", "PyTorch"
COPY, MATRIX, UPLOAD = "copy", "matrix", "upload"

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 5, 0.1, 50


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """One piece of work, which several parts may time.

    Attributes:
        ceiling: The benchmark whose best rate bounds this one's: `COPY`, `MATRIX` or `UPLOAD`.
        work: The least that a call must do, in that ceiling's unit: FLOPs, or bytes read and written.
        least_share: The target for our share of the ceiling.
        least_speedup: The target for our speed over that of each contender in XLA.
        most_seconds: The target for our time.
    """

    name: str
    ceiling: str
    work: float
    least_share: float | None = None
    least_speedup: float | None = None
    most_seconds: float | None = None


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], Any], *, toy: bool) -> float:
    """The median over rounds of calls queued back to back, after one that compiles.

    `wait` takes the last call's result and returns when the device is done. A slow call is timed once, and
    a toy run times the first.
    """

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    first = run(1)
    if toy:
        return first
    one = run(1)
    if one > 5 * _ROUND_SECONDS:
        return one
    calls = min(int(_ROUND_SECONDS / one) + 1, _MOST_CALLS)
    return statistics.median(run(calls) for _ in range(_ROUNDS))


def compare(timings: Iterable[dict[str, Any]], *, judge: bool) -> dict[str, dict[str, Any]]:
    """For each benchmark, the contenders' seconds and shares of the ceiling, and the targets' verdicts."""
    times: dict[Benchmark, dict[str, float]] = {}
    for timing in timings:
        times.setdefault(Benchmark(**timing["benchmark"]), {})[timing["contender"]] = timing["seconds"]
    rates = {benchmark.name: benchmark.work / min(seconds.values()) for benchmark, seconds in times.items()}

    compared = {}
    for benchmark, seconds in times.items():
        rate = rates.get(benchmark.ceiling)
        shares = {name: benchmark.work / each / rate for name, each in seconds.items()} if rate else {}
        compared[benchmark.name] = {
            "ceiling": benchmark.ceiling,
            "ceiling_rate": rate,
            "work": benchmark.work,
            "seconds": seconds,
            "share_of_ceiling": shares,
            "targets_met": _targets_met(benchmark, seconds, shares) if judge and OURS in seconds else {},
        }
    return compared


def _targets_met(
    benchmark: Benchmark, seconds: dict[str, float], shares: dict[str, float]
) -> dict[str, bool]:
    met = {}
    if benchmark.most_seconds:
        met[f"{1e3 * benchmark.most_seconds:.4g} ms"] = seconds[OURS] <= benchmark.most_seconds
    if benchmark.least_share and shares:
        met[f"{benchmark.least_share:.0%} of the ceiling"] = shares[OURS] >= benchmark.least_share
    if speedup := benchmark.least_speedup:
        for rival in (name for name in seconds if "XLA" in name):
            met[f"{speedup:g} x {rival}"] = seconds[rival] >= speedup * seconds[OURS]
    return met
