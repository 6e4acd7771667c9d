"""Where the time went, and the progress bar."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

_STAGES = ("read", "copy", "compute", "wait")
_NO_CHUNK = -1


class Event(NamedTuple):
    """One stage's work on one chunk, in seconds from the start of the call."""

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
      events: (stage, phase, sweep, chunk, start_seconds, stop_seconds), in order of their starts. `sweep`
        numbers the passes over the data, and `chunk` is -1 for work between them.
      devices: How many of this process's devices shared the work. Chunk i was device i % devices's, and the
        stages' seconds are summed over them.
    """

    read_seconds: float
    copy_seconds: float
    compute_seconds: float
    wait_seconds: float
    total_seconds: float
    events: tuple[Event, ...] = dataclasses.field(repr=False)
    devices: int = 1

    def trace(self) -> dict[str, Any]:
        """The events in Chrome's trace format, one track a stage. Perfetto draws it once saved as JSON."""
        tracks = [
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


class Timeline:
    """Collects the events of one call, and shows its progress. Any thread may record and advance."""

    def __init__(self, progress: bool, devices: int) -> None:
        self._devices = devices
        self._origin = time.perf_counter()
        self._events: list[Event] = []
        self._reported = 0
        self._phase, self._sweep = "", -1
        self._progress = progress
        self._bar: Any = None

    def now(self) -> float:
        return time.perf_counter() - self._origin

    def begin_sweep(self, phase: str, rows: int, title: str) -> None:
        self._phase, self._sweep = phase, self._sweep + 1
        self.begin_bar(title or phase, rows, " rows")

    def record(self, stage: str, chunk: int, start: float, stop: float) -> None:
        self._events.append(Event(stage, self._phase, self._sweep, chunk, start, stop))

    @contextlib.contextmanager
    def computing(self, phase: str) -> Iterator[None]:
        """Records work between sweeps."""
        start = self.now()
        yield
        self._events.append(Event("compute", phase, self._sweep, _NO_CHUNK, start, self.now()))

    def fresh_events(self) -> tuple[Event, ...]:
        """The events since the last call."""
        first, self._reported = self._reported, len(self._events)
        return _in_order(self._events[first:])

    def timings(self) -> Timings:
        seconds = dict.fromkeys(_STAGES, 0.0)
        for event in self._events:
            seconds[event.stage] += event.stop_seconds - event.start_seconds
        totals = {f"{stage}_seconds": value for stage, value in seconds.items()}
        events = _in_order(self._events)
        return Timings(**totals, total_seconds=self.now(), events=events, devices=self._devices)

    def begin_bar(self, title: str, total: int, unit: str) -> None:
        if not self._progress:
            return
        if self._bar is None:
            self._bar = _new_bar(desc=title, total=total, unit=unit)
        else:
            self._bar.desc, self._bar.unit = title, unit
            self._bar.reset(total)

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _in_order(events: list[Event]) -> tuple[Event, ...]:
    return tuple(sorted(events, key=lambda event: event.start_seconds))


def _new_bar(**options: Any) -> Any:
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 5

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the call.
        due = 0.0

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            """Waits until it is due even after a reset, so that quick sweeps flood no log."""
            if time.monotonic() >= self.due:
                self.due = time.monotonic() + interval
                super().refresh(*args, **kwargs)

    style = {"miniters": 0, "smoothing": 0, "unit_scale": True, "dynamic_ncols": True}
    return Bar(file=sys.stderr, mininterval=0, **style, **options)
