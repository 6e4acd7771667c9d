"""Training loss and throughput, by step."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._run.figures._kind import Kind, Omissions, pages
from jaxfront._run.figures._labels import grouped, labels, series_labels
from jaxfront._run.figures._run import NUMBER, Run, lines

_FIELDS = {"step": int, "loss": NUMBER, "samples_per_second": (*NUMBER, type(None))}
_MOST_POINTS = 100
_MARKERS = 6


class Row(NamedTuple):
    """`samples_per_second` is None at the first step of each process, which compiles."""

    run: str
    series: str
    hardware: str
    finished: bool
    step: int
    loss: float
    samples_per_second: float | None


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    logs = {}
    for run in runs:
        with omissions.reading(run):
            has_begun = run.results is not None or run.workdir.metrics.exists()
            if not (logged := list(lines(run.workdir.metrics, _FIELDS)) if has_begun else []):
                raise InputError(
                    f"it has logged no step. {run.workdir.how_to_finish()}"
                    if run.results is None
                    else f"{run.workdir.metrics.name} is empty. Use an intact copy."
                )
            if run.results and logged[-1][0] != run.results["steps"] - 1:
                raise InputError(f"{run.workdir.metrics.name} ends before the last step. Use an intact copy.")
            if any(line[0] >= following[0] for line, following in itertools.pairwise(logged)):
                raise InputError(f"{run.workdir.metrics.name} has steps out of order. Use an intact copy.")
            logs[run] = logged
    rows, series = [], series_labels(list(logs))
    for run, label in labels(list(logs)).items():
        about = label, series[run], run.hardware, run.results is not None
        rows += [Row(*about, *line) for line in logs[run]]
    return pages(grouped(rows, lambda row: row.series), _style.MOST_SERIES)


def draw(page: Page, rows: list[Row]) -> None:
    runs = grouped(rows, lambda row: row.run)
    series = grouped(runs, lambda run: run[0].series)
    losses, rates = page.panel(height=72), page.panel(height=55)
    is_mixed = len({row.hardware for row in rows}) > 1
    if not is_mixed:
        page.note(f"Measured on {rows[0].hardware}.")
    resumes = []
    for number, alike in enumerate(series):
        look = _style.series(number) | ({"marker": None} if len(runs) == 1 and len(rows) > 20 else {})
        if len(alike) > 1:  # The markers must stand out from a bundle of lines of their own colour.
            look |= {"linewidth": 0.5, "markersize": 5, "markeredgecolor": "white"}
        for run in alike:
            timed = [(row.step, row.samples_per_second) for row in run if row.samples_per_second is not None]
            marked = look if run is alike[-1] else look | {"marker": None}
            for axes, points in ((losses, [(row.step, row.loss) for row in run]), (rates, timed)):
                _plot(axes, points, marked, number / len(series))
            resumes += [row.step for row in run[1:] if row.samples_per_second is None]
        first, is_finished = alike[0][0], all(run[0].finished for run in alike)
        if first.series:
            label = first.series + (f", on {first.hardware}" if is_mixed else "")
            page.line_key(label + ("" if is_finished else " (unfinished)"), **look)
        elif not is_finished:
            page.note("The run is unfinished.")
    if resumes:
        rates.vlines(resumes, 0, 1, transform=rates.get_xaxis_transform(), **_style.GUIDE)
        page.line_key("resumed", **_style.GUIDE)
    if max(map(len, runs)) > _MOST_POINTS:
        page.note("Lines and bands are the median and range of neighbouring steps.")

    last = max(max(row.step for row in rows) + 1, 2)
    for axes in (losses, rates):
        axes.set_xlim(-0.02 * last, 1.02 * last)
        _ticks.linear(axes.xaxis, _ticks.count if last > 20_000 else None, most=7, whole=True)
    losses.tick_params(labelbottom=False)
    losses.set_ylabel("Loss")
    _ticks.linear(losses.yaxis)
    fastest = max(row.samples_per_second or 0 for row in rows)
    rates.set(xlabel="Step", ylabel="Samples/s", ylim=(0, 1.1 * fastest or 1))
    _ticks.linear(rates.yaxis, _ticks.count, most=4)
    if not fastest:
        rates.set_yticks([])
        rates.text(0.5, 0.5, "No step was timed: the first compiles", ha="center", transform=rates.transAxes)


def _plot(axes: Any, points: Sequence[tuple[int, float]], look: dict[str, Any], phase: float) -> None:
    """`phase` keeps the markers of lines that coincide from hiding each other."""
    if len(points) > _MOST_POINTS:
        # The two ends stay, so that the line spans the run.
        size = -(-len(points) // _MOST_POINTS)
        edges = [0, *range(1, len(points) - 1, size), len(points) - 1, len(points)]
        bins = [list(zip(*points[start:stop], strict=True)) for start, stop in itertools.pairwise(edges)]
        points = [(statistics.median(steps), statistics.median(values)) for steps, values in bins]
        lows, highs = ([pick(values) for _, values in bins] for pick in (min, max))
        axes.fill_between([step for step, _ in points], lows, highs, color=look["color"], alpha=0.2, lw=0)
    if points:
        stride = 1 if len(points) <= 20 else len(points) // _MARKERS
        axes.plot(*zip(*points, strict=True), markevery=(int(phase * stride), stride), **look)


KIND = Kind("training", ("train",), "Run: jaxfront train --workdir=DIR", numbers, draw)
