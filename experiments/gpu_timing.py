"""Timing of asynchronous device work."""

import statistics
import time
from collections.abc import Callable
from typing import Any

ROUNDS, MOST_CALLS = 5, 50


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], Any], budget_seconds: float) -> float:
    """The median over rounds of calls queued back to back, after one that compiles.

    `wait` takes the last call's result and returns when the device is done. With no budget it times the
    first call alone.
    """

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    first = run(1)
    if not budget_seconds:
        return first
    one = run(1)
    calls = min(int(budget_seconds / ROUNDS / one), MOST_CALLS)
    return statistics.median(run(calls) for _ in range(ROUNDS)) if calls else one
