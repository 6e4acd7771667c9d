"""What a monitor keeps of its laps: totals, and a window of the latest."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxfront.cost._mfu.monitor._rates import Interval, total
from jaxfront.cost._mfu.monitor._stopwatch import Amount, Lap

# A few shapes compile once each. A loop that compiles more often pays for it as it does for its steps.
_WARM_UP_COMPILATIONS = 5


class _TimedLap(NamedTuple):
    work: Interval  # Over all devices.
    flops_by_type: Counter[str]
    compiled: bool


class History:
    """Laps that compiled are kept apart, since whether they count depends on how many more there will be."""

    def __init__(self, window_size: int) -> None:
        self._window_size = window_size
        self.clear()

    def clear(self) -> None:
        self.batches = 0
        self.samples: float = 0
        self.lengths: float = 0
        self._window: deque[_TimedLap] = deque()
        self._seconds: float = 0
        self._untimed_batches = 0
        self._compilations = 0
        self._compiling_seconds: float = 0
        self._compiling_batches = 0

    def record(self, lap: Lap) -> None:
        batches = len(lap.steps)
        samples = _on_host(step.samples for step in lap.steps)
        lengths = _on_host(step.lengths for step in lap.steps)
        self.batches += batches
        self.samples += sum(amount or 0 for amount in samples)
        self.lengths += sum(amount or 0 for amount in lengths)
        self._compilations += lap.compiled
        if lap.seconds is None or (lap.compiled and self._compilations == 1):
            self._untimed_batches += batches
            return
        if lap.compiled:
            self._compiling_seconds += lap.seconds
            self._compiling_batches += batches
        else:
            self._seconds += lap.seconds
        flops = _on_host(step.flops for step in lap.steps)
        flops_by_type: Counter[str] = Counter()
        for step in lap.steps:
            for name, amount in step.flops_by_type.items():
                flops_by_type[name] += amount
        work = Interval(lap.seconds, batches, total(samples), total(lengths), total(flops))
        self._window.append(_TimedLap(work, flops_by_type, lap.compiled))
        while (
            sum(one.work.batches for one in self._window) - self._window[0].work.batches >= self._window_size
        ):
            self._window.popleft()

    @property
    def keeps_compiling(self) -> bool:
        return self._compilations > _WARM_UP_COMPILATIONS

    @property
    def has_timed_laps(self) -> bool:
        return bool(self._window)

    @property
    def timed_seconds(self) -> float:
        return self._seconds + self._compiling_seconds if self.keeps_compiling else self._seconds

    @property
    def untimed_batches(self) -> int:
        return self._untimed_batches + (0 if self.keeps_compiling else self._compiling_batches)

    def window(self, world_size: int) -> list[Interval]:
        """One device's share of the latest laps that count."""
        laps = [lap for lap in self._window if self.keeps_compiling or not lap.compiled]
        return [
            Interval(seconds, batches, *(amount and amount / world_size for amount in amounts))
            for seconds, batches, *amounts in (lap.work for lap in laps)
        ]

    def flops_by_type(self) -> Counter[str]:
        """Of the latest laps."""
        return sum((lap.flops_by_type for lap in self._window), Counter())


def _on_host(amounts: Iterable[Amount]) -> list[float | None]:
    return [amount.item() if isinstance(amount, jax.Array) else amount for amount in amounts]
