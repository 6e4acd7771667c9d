"""Training loss and throughput by step, and where a run was resumed."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._figures import Page, count_axis, format_quantity, linear_axis, style
from jaxfront._run.figures import (
    Figure,
    Omissions,
    StoredRun,
    grouped,
    labels,
    paginate,
    read_log,
    series_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 100  # Of a line. More are summarised.
_MOST_MARKED = 20  # A longer line gets only `_MARKERS` markers.
_MARKERS = 6


class Row(NamedTuple):
    """A logged step. `samples_per_second` is None at the first step of each process, which compiles."""

    run: str
    series: str
    hardware: str
    finished: bool
    step: int
    loss: float
    samples_per_second: float | None


class _Metrics(NamedTuple):
    step: int
    loss: int | float
    samples_per_second: int | float | None


def tabulate(runs: Sequence[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    logs = omissions.read_each(runs, _metrics)
    names = labels(list(logs))
    series = series_labels(list(logs))
    rows = []
    for run, log in logs.items():
        hardware = run.hardware
        rows += [Row(names[run], series[run], hardware, run.results is not None, *line) for line in log]
    return paginate(grouped(rows, lambda row: row.series), style.MOST_SERIES)


def _metrics(run: StoredRun) -> list[_Metrics]:
    path = run.workdir.metrics
    log = list(read_log(path, _Metrics)) if run.results is not None or path.exists() else []
    if not log and run.results is None:
        raise InputError(f"it has logged no step. {run.workdir.how_to_finish()}")
    if not log:
        raise InputError(f"{path.name} is empty. Use an intact copy.")
    if run.results and log[-1].step != run.results["steps"] - 1:
        raise InputError(f"{path.name} ends before the last step. Use an intact copy.")
    if any(line.step >= following.step for line, following in itertools.pairwise(log)):
        raise InputError(f"{path.name} has steps out of order. Use an intact copy.")
    return log


def draw(page: Page, rows: list[Row]) -> None:
    runs = grouped(rows, lambda row: row.run)
    series = grouped(runs, lambda run: run[0].series)
    losses, rates = page.panels([72, 55])
    is_mixed = len({row.hardware for row in rows}) > 1
    if not is_mixed:
        page.note(f"Measured on {rows[0].hardware}.")
    for number, alike in enumerate(series):
        look = style.series(number)
        if len(runs) == 1 and len(rows) > _MOST_MARKED:
            look["marker"] = "none"
        if len(alike) > 1:  # The markers must stand out from a bundle of lines of their own colour.
            look |= {"linewidth": 0.5, "markersize": 5, "markeredgecolor": "white"}
        for run in alike:
            its_look = look if run is alike[-1] else look | {"marker": "none"}
            timed = [(row.step, row.samples_per_second) for row in run if row.samples_per_second is not None]
            _plot(losses, [(row.step, row.loss) for row in run], its_look, phase=number / len(series))
            _plot(rates, timed, its_look, phase=number / len(series))
        first = alike[0][0]
        is_finished = all(run[0].finished for run in alike)
        if first.series:
            label = first.series + (f", on {first.hardware}" if is_mixed else "")
            page.line_key(label + ("" if is_finished else " (unfinished)"), **look)
        elif not is_finished:
            page.note("The run is unfinished.")
    for step in sorted({row.step for run in runs for row in run[1:] if row.samples_per_second is None}):
        rates.axvline(step, **style.GUIDE)
        page.line_key("resumed", **style.GUIDE)
    if max(map(len, runs)) > _MOST_POINTS:
        page.note("Lines and bands are the median and range of neighbouring steps.")
    _set_axes(losses, rates, rows)


def _set_axes(losses: Axes, rates: Axes, rows: list[Row]) -> None:
    steps = max(max(row.step for row in rows) + 1, 2)
    for axes in (losses, rates):
        axes.set_xlim(-0.02 * steps, 1.02 * steps)
        count_axis(axes.xaxis)
    losses.tick_params(labelbottom=False)
    losses.set_ylabel("Loss")
    fastest = max(row.samples_per_second or 0 for row in rows)
    rates.set(xlabel="Step", ylabel="Samples/s", ylim=(0, 1.1 * fastest or 1))
    linear_axis(rates.yaxis, most=4)
    rates.yaxis.set_major_formatter(lambda rate, _: format_quantity(rate, ""))
    if not fastest:
        rates.set_yticks([])
        rates.text(0.5, 0.5, "No step was timed: the first compiles", ha="center", transform=rates.transAxes)


def _plot(axes: Axes, points: Sequence[tuple[float, float]], look: style.LineLook, *, phase: float) -> None:
    """`phase` keeps the markers of lines that coincide from hiding each other."""
    steps = [step for step, _ in points]
    values = [value for _, value in points]
    if len(points) > _MOST_POINTS:
        # The two ends stay, so that the line spans the run.
        size = -(-len(points) // _MOST_POINTS)
        edges = [0, *range(1, len(points) - 1, size), len(points) - 1, len(points)]
        bins = [values[start:stop] for start, stop in itertools.pairwise(edges)]
        steps = [statistics.median(steps[start:stop]) for start, stop in itertools.pairwise(edges)]
        values = list(map(statistics.median, bins))
        lows, highs = list(map(min, bins)), list(map(max, bins))
        axes.fill_between(steps, lows, highs, color=look["color"], alpha=0.2, linewidth=0)
    if points:
        stride = 1 if len(steps) <= _MOST_MARKED else len(steps) // _MARKERS
        axes.plot(steps, values, markevery=(int(phase * stride), stride), **look)


FIGURE = Figure("training", tabulate, draw)
