"""Where the time went."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import NamedTuple

from jaxfront.kmeans._stream._progress import Progress

_STAGES = ("read", "copy", "compute", "wait")
_NO_CHUNK = -1


class Event(NamedTuple):
    """One stage's work on one chunk.

    Attributes:
        stage: "read", "copy", "compute" or "wait".
        phase: What the work was for: "check", "sample", "seed", "iterate", "update", "relocate" or "label".
        sweep: The number of the pass over the data, from 0.
        chunk: The number of the chunk in that pass, or -1 for work between passes.
        start_seconds: When it began, from the start of the call.
        stop_seconds: When it ended.
    """

    stage: str
    phase: str
    sweep: int
    chunk: int
    start_seconds: float
    stop_seconds: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timings:
    """How long each stage of the pipeline was busy. Stages overlap, so they can add up to over the total.

    Attributes:
        read_seconds: Reading chunks and converting their type.
        copy_seconds: Copying them to the device.
        compute_seconds: Computing, compilation included.
        wait_seconds: Standing idle for a chunk: the part of reading and copying that was not hidden.
        total_seconds: The whole call.
        events: Every `Event`, in order of their starts.
        devices: How many of this process's devices shared the work. Chunk i went to device `i % devices`,
            and the stages' seconds are summed over them.
    """

    read_seconds: float
    copy_seconds: float
    compute_seconds: float
    wait_seconds: float
    total_seconds: float
    events: tuple[Event, ...] = dataclasses.field(repr=False)
    devices: int = 1

    def trace(self) -> dict[str, list[dict[str, object]]]:
        """The events in Chrome's trace format, with one track for each stage of each device.

        Returns:
            A dictionary that opens in Perfetto or in Chrome's tracing page once it is saved as JSON.
        """
        tracks: list[dict[str, object]] = [
            {"ph": "M", "name": "thread_name", "pid": device, "tid": number, "args": {"name": stage}}
            for device in range(self.devices)
            for number, stage in enumerate(_STAGES)
        ]
        bars = [
            {
                "ph": "X",
                "name": event.phase,
                "pid": max(event.chunk, 0) % self.devices,
                "tid": _STAGES.index(event.stage),
                "ts": event.start_seconds * 1e6,
                "dur": (event.stop_seconds - event.start_seconds) * 1e6,
                "args": {"sweep": event.sweep, "chunk": event.chunk},
            }
            for event in self.events
        ]
        return {"traceEvents": tracks + bars}


class Interval(NamedTuple):
    start_seconds: float
    stop_seconds: float


class Timeline:
    """Collects the events of one call, and holds its progress bar. Any thread may record."""

    def __init__(self, show_progress: bool, devices: int) -> None:
        self.progress = Progress(show_progress)
        self._devices = devices
        self._origin = time.perf_counter()
        self._events: list[Event] = []
        self._reported = 0
        self._phase = ""
        self._sweep = -1

    def now(self) -> float:
        """Seconds from the start of the call."""
        return time.perf_counter() - self._origin

    def since(self, start_seconds: float) -> Interval:
        return Interval(start_seconds, self.now())

    def begin_sweep(self, phase: str) -> None:
        self._phase = phase
        self._sweep += 1

    def record(self, stage: str, chunk: int, interval: Interval) -> None:
        self._events.append(Event(stage, self._phase, self._sweep, chunk, *interval))

    @contextlib.contextmanager
    def computing(self, phase: str) -> Iterator[None]:
        """Records work between sweeps."""
        start = self.now()
        yield
        self._events.append(Event("compute", phase, self._sweep, _NO_CHUNK, start, self.now()))

    def new_events(self) -> tuple[Event, ...]:
        """The events since the last call."""
        first, self._reported = self._reported, len(self._events)
        return _in_order(self._events[first:])

    def timings(self) -> Timings:
        seconds = dict.fromkeys(_STAGES, 0.0)
        for event in self._events:
            seconds[event.stage] += event.stop_seconds - event.start_seconds
        return Timings(
            read_seconds=seconds["read"],
            copy_seconds=seconds["copy"],
            compute_seconds=seconds["compute"],
            wait_seconds=seconds["wait"],
            total_seconds=self.now(),
            events=_in_order(self._events),
            devices=self._devices,
        )


def _in_order(events: list[Event]) -> tuple[Event, ...]:
    return tuple(sorted(events, key=lambda event: event.start_seconds))
