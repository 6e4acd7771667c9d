"""When KMeans reads, copies and computes each chunk in a pass, with and without overlap."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._run.figures._kind import Kind, NothingToShow, Omissions, pages
from jaxfront._run.figures._labels import grouped, labels
from jaxfront._run.figures._run import NUMBER, Run, counted, lines

_FIELDS = {
    **dict.fromkeys(("resumes", "level", "sweep"), int),
    **{"stage": str, "phase": str, "chunk": int, "start_seconds": NUMBER, "stop_seconds": NUMBER},
}
_LANES = {"read": 0, "copy": 1, "compute": 2, "wait": 2}
_LOOKS: dict[str, dict[str, Any]] = {
    "read": {"facecolor": _style.SKY, "edgecolor": _style.BLACK},
    "copy": {"facecolor": _style.ORANGE, "edgecolor": _style.BLACK},
    "compute": {"facecolor": _style.BLUE, "edgecolor": _style.BLACK},
    "wait": {"facecolor": "white", "edgecolor": _style.VERMILION, "hatch": "////////", "linewidth": 0},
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


class _Pass:
    """It lasts from when its first chunk is asked for until its last is done."""

    def __init__(self) -> None:
        self.start, self.stop, self.reads = math.inf, -math.inf, False


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    events = {}
    for run in runs:
        with omissions.reading(run):
            events[run] = _typical_pass(run)
            if all(row.stage == "compute" for row in events[run]):
                omissions.add(
                    f"The data of {run.workdir.path} stayed in memory, so its iterations read and copy "
                    "nothing. Give a --memory_mib below the data's size, and another --workdir."
                )
    names = labels(list(events), ["overlap"], _overlaps)
    for group in grouped(events, lambda run: run.input["sha256"]):
        if len({_overlaps(run) for run in group}) == 1:
            state, flag = ("without", "nooverlap") if _overlaps(group[0]) else ("with", "overlap")
            omissions.add(
                f"Has no run {state} overlap. Run: jaxfront cluster {group[0].workdir.typed_flags()} "
                f"--{flag} --workdir=DIR"
            )
        yield from pages([[row._replace(run=names[run]) for row in events[run]] for run in group], 6)


def _overlaps(run: Run) -> bool:
    return run.flags.get("overlap", True)


def _hardware(run: Run) -> str:
    """Our CPU kernels may be chosen on a machine that has an accelerator."""
    is_cpu = (run.results or run.flags).get("implementation") == "cpu"
    return run.devices_of("cpu") if is_cpu else run.hardware


def _events(run: Run) -> Iterator[list[Any]]:
    """Those of the first device's chunks. The log is read twice, as it may be too long to hold."""
    lanes = max(run.devices // run.processes, 1)
    return (line for line in lines(run.workdir.timeline, _FIELDS) if line[5] >= 0 and line[5] % lanes == 0)


def _typical_pass(run: Run) -> list[Row]:
    """The median one of the iterations that read data or, if none did, of all of them."""
    passes: dict[tuple[int, ...], _Pass] = collections.defaultdict(_Pass)
    for *key, stage, phase, _, start, stop in _events(run) if run.workdir.timeline.exists() else ():
        if phase != "iterate":
            continue
        one = passes[tuple(key)]
        one.reads |= stage == "read"
        if stage in ("wait", "compute"):
            one.start, one.stop = min(one.start, start), max(one.stop, stop)
    if not (timed := [key for key, one in passes.items() if one.stop > one.start]):
        if run.finished().get("iterations"):
            raise InputError(f"{run.workdir.timeline.name} lacks its iterations. Use an intact copy.")
        raise NothingToShow(
            "its timeline holds no iteration. Give a run of `cluster` that has fitted centroids."
        )
    timed = [key for key in timed if passes[key].reads] or timed
    timed = timed[1:-1] or timed[-1:]  # The first compiles, and the last has no next one to read for.
    alike = sorted((passes[key].stop - passes[key].start, key) for key in timed)
    seconds, chosen = alike[(len(alike) - 1) // 2]
    one = passes[chosen]
    about = "", _hardware(run), _overlaps(run), seconds, len(alike), alike[0][0], alike[-1][0]
    return [
        Row(*about, stage, chunk, tuple(key) == chosen, start - one.start, stop - one.start)
        for *key, stage, _, chunk, start, stop in _events(run)
        if stage in _LANES
        and tuple(key[:2]) == chosen[:2]
        and (key[2] == chosen[2] or (stop > one.start and start < one.stop))
    ]


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: (row.overlap, row.run))
    longest = max(row.pass_seconds for row in rows)
    span = min(longest, *(_crowded_from(panel) for panel in panels))
    scale, unit = (1, "s") if span >= 2 else (1e3, "ms") if span >= 2e-3 else (1e6, "µs")
    is_mixed = len({row.hardware for row in rows}) > 1
    for panel in panels:
        first, waits = panel[0], [row for row in panel if row.stage == "wait" and row.in_pass]
        idle = sum(row.stop_seconds - row.start_seconds for row in waits) / first.pass_seconds
        name = [
            f"With{'' if first.overlap else 'out'} overlap",
            first.run,
            f"on {first.hardware}" if is_mixed else "",
        ]
        title, how = ", ".join(filter(None, name)), f"{idle:.0%} of it waiting" if waits else "all in memory"
        time = f"{_ticks.seconds(first.pass_seconds)} a pass, {how}"
        heading = [title, time] if any(name[1:]) else [f"{title}: {time}"]
        axes = page.panel(*heading, _spread(first), height=36)
        _draw_lanes(axes, panel, span, scale)
        _ticks.linear(axes.xaxis, most=7)
        axes.set(xlim=(0, 1.01 * span * scale), ylim=(2.6, -0.55))
        axes.set_yticks(range(3), ["Read", "Copy", "Compute"])
        axes.tick_params(left=False, labelbottom=panel is panels[-1])
        axes.grid(False, axis="y")
    axes.set_xlabel(f"Time ({unit})")
    if any(row.stage == "wait" for row in rows):
        page.area_key("waiting for a chunk", **_LOOKS["wait"])

    if not is_mixed:
        page.note(f"Measured on {rows[0].hardware}.")
    if any("CPU" in row.hardware and row.stage == "copy" for row in rows):
        page.note("A CPU's copy crosses no bus.")
    is_ahead = any(not row.in_pass and row.start_seconds < span for row in rows)
    page.note("Chunks are numbered" + (", and reading runs ahead into the next pass." if is_ahead else "."))
    if any(min(_chunks(panel)[1:], default=1) > 1 for panel in panels):
        page.note("Only the first device is shown.")
    if span < longest:
        page.note(
            f"Shown is the start of a pass of {counted(max(len(_chunks(p)) for p in panels), 'chunk')}."
        )


def _spread(row: Row) -> str:
    if row.passes == 1:
        return "The only pass that is timed"
    fastest, slowest = map(_ticks.seconds, (row.fastest_pass_seconds, row.slowest_pass_seconds))
    return f"The median of {row.passes:,} passes, from {fastest} to {slowest}"


def _chunks(panel: list[Row]) -> list[int]:
    return sorted({row.chunk for row in panel})


def _crowded_from(panel: list[Row]) -> float:
    stops = sorted(row.stop_seconds for row in panel if row.stage == "compute" and row.in_pass)
    return stops[_MOST_CHUNKS - 1] if len(stops) > 1.5 * _MOST_CHUNKS else math.inf


def _draw_lanes(axes: Any, panel: list[Row], span: float, scale: float) -> None:
    end = min(span, panel[0].pass_seconds)
    for stage in ("wait", "read", "copy", "compute"):
        bars = [
            (max(row.start_seconds, 0), min(row.stop_seconds, end), row.chunk)
            for row in panel
            if row.stage == stage and row.stop_seconds >= 0 and row.start_seconds <= end
        ]
        spans = [(scale * start, scale * (stop - start)) for start, stop, _ in bars]
        axes.broken_barh(spans, (_LANES[stage] - 0.4, 0.8), **{"linewidth": 0.3} | _LOOKS[stage])
        colour = "white" if stage == "compute" else _style.BLACK
        for start, stop, chunk in bars:
            if stage != "wait" and (stop - start) / span > 0.004 + 0.018 * len(str(chunk)):
                place = scale * (start + stop) / 2, _LANES[stage]
                axes.text(*place, str(chunk), color=colour, size=6, ha="center", va="center_baseline")


KIND = Kind(
    "kmeans_timeline",
    ("cluster",),
    "Run: jaxfront cluster --data=FILE --k=K --workdir=DIR, and again with --nooverlap",
    numbers,
    draw,
)
