"""When KMeans reads, copies and computes each chunk in its median iteration, with and without overlap."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._figures import Page, category_axis, format_seconds, linear_axis, style
from jaxfront._jobs.cluster._files import TIMELINE
from jaxfront._run.figures import (
    Figure,
    NothingToShow,
    Omissions,
    StoredRun,
    counted,
    grouped,
    labels,
    paginate,
    read_log,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TRACKS = {"wait": 2, "read": 0, "copy": 1, "compute": 2}  # Counted from the top, in the order of drawing.
_LOOKS: dict[str, style.AreaLook] = {
    "read": {"facecolor": style.SKY, "edgecolor": style.BLACK, "linewidth": 0.3},
    "copy": {"facecolor": style.ORANGE, "edgecolor": style.BLACK, "linewidth": 0.3},
    "compute": {"facecolor": style.BLUE, "edgecolor": style.BLACK, "linewidth": 0.3},
    "wait": {"facecolor": "white", "edgecolor": style.VERMILION, "hatch": style.HATCH, "linewidth": 0},
}
_MOST_CHUNKS = 24


class Row(NamedTuple):
    """An event on the first device, in seconds from the start of the pass, which takes `pass_seconds`.

    It is the median of so many `passes`. `in_pass` is false for the work of the passes before and after.
    """

    run: str
    hardware: str
    overlap: bool
    pass_seconds: float
    passes: int
    fastest_pass_seconds: float
    slowest_pass_seconds: float
    stage: str
    chunk: int
    in_pass: bool
    start_seconds: float
    stop_seconds: float


class _Event(NamedTuple):
    """A line of the log. The clock and `sweep` start anew for each resume and level."""

    resumes: int
    level: int
    sweep: int
    stage: str
    phase: str
    chunk: int
    start_seconds: int | float
    stop_seconds: int | float


@dataclasses.dataclass
class _Pass:
    """It lasts from when its first chunk is asked for until its last is done."""

    resumes: int
    level: int
    sweep: int
    start: float = math.inf
    stop: float = -math.inf
    reads_data: bool = False

    @property
    def seconds(self) -> float:
        return self.stop - self.start

    def shows(self, event: _Event) -> bool:
        """Whether the event is its own, or another pass's at the same time."""
        is_meanwhile = event.stop_seconds > self.start and event.start_seconds < self.stop
        has_same_clock = (event.resumes, event.level) == (self.resumes, self.level)
        return has_same_clock and (event.sweep == self.sweep or is_meanwhile)


def tabulate(runs: Sequence[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    rows = omissions.read_each(runs, _median_pass)
    for run in rows:
        if all(row.stage == "compute" for row in rows[run]):
            omissions.add(
                f"The data of {run.path} stayed in memory, so its iterations read and copy "
                "nothing. Give a --memory_mib below the data's size, and another --workdir."
            )
    names = labels(list(rows), ["overlap"], _overlaps)
    for group in grouped(rows, lambda run: run.input_sha256):
        if len({_overlaps(run) for run in group}) == 1:
            state, flag = ("without", "nooverlap") if _overlaps(group[0]) else ("with", "overlap")
            omissions.add(
                f"Has no run {state} overlap. Run: jaxfront cluster {group[0].workdir.typed_flags()} "
                f"--{flag} --workdir=DIR"
            )
        yield from paginate([[row._replace(run=names[run]) for row in rows[run]] for run in group], 6)


def _overlaps(run: StoredRun) -> bool:
    return run.flags.get("overlap", True)


def _median_pass(run: StoredRun) -> list[Row]:
    passes = sorted(_timed_passes(run), key=lambda one: (one.seconds, one.resumes, one.level, one.sweep))
    median = passes[(len(passes) - 1) // 2]
    # Our CPU kernels may be chosen on a machine that has an accelerator.
    is_cpu = (run.results or run.flags).get("implementation") == "cpu"
    hardware = run.devices_of("cpu") if is_cpu else run.hardware
    return [
        Row(
            run="",
            hardware=hardware,
            overlap=_overlaps(run),
            pass_seconds=median.seconds,
            passes=len(passes),
            fastest_pass_seconds=passes[0].seconds,
            slowest_pass_seconds=passes[-1].seconds,
            stage=event.stage,
            chunk=event.chunk,
            in_pass=event.sweep == median.sweep,
            start_seconds=event.start_seconds - median.start,
            stop_seconds=event.stop_seconds - median.start,
        )
        for event in _events(run)
        if event.stage in _TRACKS and median.shows(event)
    ]


def _timed_passes(run: StoredRun) -> list[_Pass]:
    """The iterations that read data or, if none did, all of them."""
    passes: dict[tuple[int, int, int], _Pass] = {}
    for event in _events(run) if (run.path / TIMELINE).exists() else ():
        if event.phase == "iterate":
            key = event.resumes, event.level, event.sweep
            if key not in passes:
                passes[key] = _Pass(*key)
            one = passes[key]
            one.reads_data |= event.stage == "read"
            if event.stage in ("wait", "compute"):
                one.start = min(one.start, event.start_seconds)
                one.stop = max(one.stop, event.stop_seconds)
    timed = [one for one in passes.values() if one.stop > one.start]
    if not timed:
        if run.finished().get("iterations"):
            raise InputError(f"{TIMELINE} lacks its iterations. Use an intact copy.")
        raise NothingToShow(
            "its timeline holds no iteration. Give a run of `cluster` that has fitted centroids."
        )
    timed = [one for one in timed if one.reads_data] or timed
    return timed[1:-1] or timed[-1:]  # The first compiles, and the last has no next one to read for.


def _events(run: StoredRun) -> Iterator[_Event]:
    """Those of the first device's chunks. The log is read twice, as it may be too long to hold."""
    local_devices = max(run.devices // run.processes, 1)
    events = read_log(run.path / TIMELINE, _Event)
    return (event for event in events if event.chunk >= 0 and event.chunk % local_devices == 0)


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: (row.overlap, row.run))
    longest = max(row.pass_seconds for row in rows)
    span = min(longest, *map(_crowded_from, panels))
    scale, unit = (1, "s") if span >= 2 else (1e3, "ms") if span >= 2e-3 else (1e6, "µs")
    is_mixed = len({row.hardware for row in rows}) > 1
    grid = page.panels([36] * len(panels))
    for axes, panel in zip(grid, panels, strict=True):
        page.title(axes, *_heading(panel, is_mixed), _spread(panel[0]))
        _draw_tracks(axes, panel, span, scale)
        category_axis(axes, ["Read", "Copy", "Compute"], width=page.width)
        linear_axis(axes.xaxis, most=7)
        axes.set(xlim=(0, 1.01 * span * scale), ylim=(2.6, -0.55))
        axes.tick_params(labelbottom=axes is grid[-1])
    grid[-1].set_xlabel(f"Time ({unit})")
    if any(row.stage == "wait" for row in rows):
        page.area_key("waiting for a chunk", **_LOOKS["wait"])

    if not is_mixed:
        page.note(f"Measured on {rows[0].hardware}.")
    if any("CPU" in row.hardware and row.stage == "copy" for row in rows):
        page.note("A CPU's copy crosses no bus.")
    is_ahead = any(not row.in_pass and row.start_seconds < span for row in rows)
    page.note("Chunks are numbered" + (", and reading runs ahead into the next pass." if is_ahead else "."))
    chunks = [sorted({row.chunk for row in panel}) for panel in panels]
    if any(len(numbers) > 1 and numbers[1] > 1 for numbers in chunks):
        page.note("Only the first device is shown.")
    if span < longest:
        page.note(f"Shown is the start of a pass of {counted(max(map(len, chunks)), 'chunk')}.")


def _heading(panel: list[Row], names_hardware: bool) -> list[str]:
    first = panel[0]
    waits = [row.stop_seconds - row.start_seconds for row in panel if row.stage == "wait" and row.in_pass]
    waiting = f"{sum(waits) / first.pass_seconds:.0%} of it waiting" if waits else "all in memory"
    time = f"{format_seconds(first.pass_seconds)} a pass, {waiting}"
    mode = "With overlap" if first.overlap else "Without overlap"
    details = [*filter(None, [first.run, f"on {first.hardware}" if names_hardware else ""])]
    return [", ".join([mode, *details]), time] if details else [f"{mode}: {time}"]


def _spread(row: Row) -> str:
    if row.passes == 1:
        return "The only pass that is timed"
    fastest, slowest = map(format_seconds, (row.fastest_pass_seconds, row.slowest_pass_seconds))
    return f"The median of {row.passes:,} passes, from {fastest} to {slowest}"


def _crowded_from(panel: list[Row]) -> float:
    """The time beyond which the chunks would be too narrow to see."""
    stops = sorted(row.stop_seconds for row in panel if row.stage == "compute" and row.in_pass)
    return stops[_MOST_CHUNKS - 1] if len(stops) > 1.5 * _MOST_CHUNKS else math.inf


def _draw_tracks(axes: Axes, panel: list[Row], span: float, scale: float) -> None:
    end = min(span, panel[0].pass_seconds)
    for stage, track in _TRACKS.items():
        bars = [
            (max(row.start_seconds, 0), min(row.stop_seconds, end), row.chunk)
            for row in panel
            if row.stage == stage and row.stop_seconds >= 0 and row.start_seconds <= end
        ]
        extents = [(scale * start, scale * (stop - start)) for start, stop, _ in bars]
        axes.broken_barh(extents, (track - 0.4, 0.8), **_LOOKS[stage])
        colour = "white" if stage == "compute" else style.BLACK
        for start, stop, chunk in bars:
            has_room = (stop - start) / span > 0.004 + 0.018 * len(str(chunk))
            if stage != "wait" and has_room:
                middle = scale * (start + stop) / 2
                axes.text(middle, track, str(chunk), color=colour, size=6, ha="center", va="center_baseline")


FIGURE = Figure(
    "kmeans_timeline",
    tabulate,
    draw,
    remedy="Run: jaxfront cluster --data=FILE --k=K --workdir=DIR, and again with --nooverlap",
)
