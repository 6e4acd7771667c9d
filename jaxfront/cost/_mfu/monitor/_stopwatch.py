"""Times steps that run asynchronously.

Time is read only when the device has finished all earlier steps, so it is known for laps of several steps and
not for each. Between those moments nothing waits. The laps cover all time but that of pauses.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax

Amount = float | jax.Array | None
"""A step's samples, tokens or FLOPs: a number, a scalar that is still on a device, or not known."""

_COMPILATION_EVENTS = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
)


class _Compilations(threading.local):
    """By thread, since one that loads data in the background does not hold up the steps by compiling."""

    count = 0


@functools.cache
def _compilations() -> _Compilations:
    compilations = _Compilations()

    def listen(event: str, duration_secs: float, **_: object) -> None:
        compilations.count += event in _COMPILATION_EVENTS

    jax.monitoring.register_event_duration_secs_listener(listen)
    return compilations


class Step(NamedTuple):
    """One call's work, over all devices."""

    samples: Amount
    lengths: Amount
    flops: Amount
    flops_by_type: Mapping[str, int]


class Lap(NamedTuple):
    """The steps between two waits for the device."""

    steps: list[Step]
    seconds: float | None  # None if a gap in it was taken for a pause.
    compiled: bool = False  # Whether it ends with a call that was traced or compiled.


class Stopwatch:
    """Hands each finished lap to `record`.

    Laps start at one step and double up to `longest`, so figures come early. A call that compiles ends its
    lap, which keeps the wait for the next batch apart from the compilation.

    Attributes:
        pause_time: The seconds of gaps that were taken for pauses, less those in which the device worked.
    """

    def __init__(
        self, record: Callable[[Lap], None], clock: Callable[[], float], longest: int, pause_seconds: float
    ) -> None:
        self._record = record
        self._clock = clock
        self._longest = longest
        self._pause_seconds = pause_seconds
        self._compilations = _compilations()
        self._compilations_before_call = 0

        # The current lap.
        self._steps: list[Step] = []
        self._length = 1
        self._result: object = None  # Of its last step, which is what to wait for.
        self._started_at: float | None = None
        self._idle_seconds = 0.0  # Passed with no step in a lap, and added to the next lap that is timed.

        # What tells a pause from a loop that waits for its steps.
        self._has_paused = False
        self._left_at = 0.0  # When control last went back to the user's loop.
        self._calls = 0
        self._long_gaps: list[int] = []  # After which calls the last two came.
        self._seconds_per_weight: float | None = None
        self._done_at = 0.0  # When the device should be through with the lap's steps so far.
        self.pause_time = 0.0

    def before_step(self, *, is_new: bool) -> None:
        self._detect_pause()
        if is_new or self._has_paused or len(self._steps) >= self._length:
            self._finish_lap()
        self._result = None  # Or a result that the user has dropped would hold memory during the next step.
        self._left_at = self._clock()
        if self._started_at is None:
            self._started_at = self._left_at
        self._compilations_before_call = self._compilations.count

    def after_step(self, step: Step, result: object, *, is_new: bool) -> bool:
        """Returns whether the call was traced or compiled."""
        compiled = is_new or self._compilations.count != self._compilations_before_call
        self._steps.append(step)
        self._done_at = max(self._done_at, self._left_at) + self._expected_seconds(step)
        self._result = result
        self._calls += 1
        if compiled:
            self._finish_lap(compiled=True)
        self._left_at = self._clock()
        return compiled

    def catch_up(self) -> None:
        """Waits for the steps so far, and ends their lap."""
        self._detect_pause()
        self._finish_lap()
        self._left_at = self._clock()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Leaves out the block's time, and no other."""
        self.catch_up()
        was_running = self._started_at is not None
        self._started_at = None
        try:
            yield
        finally:
            if was_running:
                self._started_at = self._left_at = self._clock()

    def reset(self) -> None:
        """Time starts again with the next call."""
        self.catch_up()
        self._started_at = None
        self._idle_seconds = self.pause_time = 0.0

    def _detect_pause(self) -> None:
        """Marks the lap if the user's loop has kept control for longer than `pause_seconds` allows."""
        if self._started_at is None or self._seconds_per_weight is None:
            return
        # The loop may have been waiting for the steps themselves, to read a loss.
        queued = 0.0
        if self._steps:
            queued = max(self._done_at - self._left_at, self._expected_seconds(self._steps[-1]))
        gap = self._clock() - self._left_at
        if gap <= self._pause_seconds + 2 * queued:
            return
        # Long gaps after consecutive steps are part of the loop, as a slow loader's are.
        if self._calls - 1 not in self._long_gaps:
            self._has_paused = True
            self.pause_time += gap - queued
        self._long_gaps = [*(call for call in self._long_gaps if call == self._calls - 1), self._calls]

    def _expected_seconds(self, step: Step) -> float:
        return (self._seconds_per_weight or 0.0) * _weight(step)

    def _finish_lap(self, *, compiled: bool = False) -> None:
        if self._started_at is None:
            return
        if self._steps:
            _wait(self._result)
        now = self._clock()
        seconds = now - self._started_at
        steps = self._steps
        has_paused = self._has_paused
        self._steps = []
        self._has_paused = False
        self._result = None
        self._started_at = self._done_at = now
        if not steps:
            self._idle_seconds += 0.0 if has_paused else seconds
            return
        is_ordinary = not (compiled or has_paused)
        if is_ordinary or self._seconds_per_weight is None:
            self._seconds_per_weight = seconds / sum(map(_weight, steps))
        if is_ordinary:
            seconds += self._idle_seconds
            self._idle_seconds = 0.0
        self._length = min(2 * self._length, self._longest) if is_ordinary else 1
        self._record(Lap(steps, None if has_paused else seconds, compiled))


def _weight(step: Step) -> float:
    """A rough measure of how long a step takes, which does not wait for the device."""
    return max(step.flops, 1) if isinstance(step.flops, int | float) else 1


def _wait(result: object) -> None:
    arrays = [
        leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array) and not leaf.is_deleted()
    ]
    # A step may update in place, or its results may have been donated to something else since.
    for array in arrays or jax.live_arrays():
        try:
            array.block_until_ready()
        except RuntimeError:
            if not array.is_deleted():  # As another thread may have done meanwhile.
                raise
