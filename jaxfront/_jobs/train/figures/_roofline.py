"""Where the training step stands under its device's peaks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._figures import Page, format_number, format_quantity, log_axis, style
from jaxfront._run.figures import (
    SIMULATED,
    Figure,
    NothingToShow,
    Omissions,
    StoredRun,
    grouped,
    labels,
    paginate,
    series_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GIGA = 1e9


class Row(NamedTuple):
    """A run, with the rates of one device."""

    run: str
    series: str
    hardware: str
    flops_per_byte: float
    flops_per_second: float
    peak_flops: float
    peak_source: str
    memory_bytes_per_second: float
    memory_source: str


def tabulate(runs: Sequence[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    points = omissions.read_each(runs, _point)
    names = labels(list(points))
    series = series_labels(list(points))
    rows = [row._replace(run=names[run], series=series[run]) for run, row in points.items()]
    for some in paginate(grouped(rows, lambda row: row.series), style.MOST_SERIES):
        yield from paginate(grouped(some, lambda row: row.hardware), 4)


def _point(run: StoredRun) -> Row:
    results = run.results
    if results is None:  # No fault: it is in the figure of training, as far as it came.
        raise NothingToShow(f"it is not finished. {run.workdir.how_to_finish()}")
    if "nbytes_per_step" not in results:
        raise NothingToShow("it is from a release that counted no bytes. Resume it with more --steps.")
    if results["mfu"] is None:
        raise NothingToShow("no step was timed, since the first compiles. Resume it with more --steps.")
    if not results["nbytes_per_step"]:
        raise NothingToShow("XLA counts no bytes on its backend. Run it on a CPU, a GPU or a TPU.")
    return Row(
        run="",
        series="",
        hardware=run.devices_of(results["device"]),
        flops_per_byte=results["flops_per_step"] / results["nbytes_per_step"],
        flops_per_second=results["mfu"] * results["peak_flops"],
        peak_flops=results["peak_flops"],
        peak_source=results["peak_source"],
        memory_bytes_per_second=results["memory_bytes_per_second"],
        memory_source=results["memory_source"],
    )


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: row.hardware)
    names = list(dict.fromkeys(row.series for row in rows))
    grid = page.panels([115 if len(panels) == 1 else 95] * len(panels))
    for axes, panel in zip(grid, panels, strict=True):
        page.title(axes, f"On {panel[0].hardware}")
        peak, bandwidth = _draw_roof(axes, panel)
        for row in panel:
            look = style.series(names.index(row.series)) | {"linestyle": "none", "markersize": 5.5}
            axes.plot(row.flops_per_byte, row.flops_per_second / _GIGA, **look | {"markeredgecolor": "white"})
            share = row.flops_per_second / min(peak, bandwidth * row.flops_per_byte)
            speed = format_quantity(row.flops_per_second, "FLOP/s")
            label = row.series or f"training step: {speed}, {format_number(100 * share)}% of the roof"
            page.line_key(label, **look)
    page.note("FLOPs are of matrix products, bytes are XLA's count, and the time includes the host's work.")
    if any("measured" in (row.peak_source, row.memory_source) for row in rows):
        page.note("A measured roof lies below the hardware's limit.")
    if any(SIMULATED in row.hardware for row in rows):
        page.note("Simulated devices share the cores, but each is held to the roof of all of them.")


def _draw_roof(axes: Axes, rows: list[Row]) -> tuple[float, float]:
    """Returns the peak and the bandwidth. Of several runs' measurements, the best is nearest the truth."""
    fastest = max(rows, key=lambda row: row.peak_flops)
    widest = max(rows, key=lambda row: row.memory_bytes_per_second)
    top = fastest.peak_flops / _GIGA
    slope = widest.memory_bytes_per_second / _GIGA
    ridge = top / slope
    # The ridge stands in the middle, so that each part of the roof has room for its label.
    reach = max(20, *(3 * max(row.flops_per_byte / ridge, ridge / row.flops_per_byte) for row in rows))
    speeds = [row.flops_per_second / _GIGA for row in rows]
    bottom = min(top / reach, min(speeds) / 2)
    log_axis(axes.xaxis, ridge / reach, ridge * reach)
    log_axis(axes.yaxis, bottom, max(top, *speeds) * (top / bottom) ** 0.1)
    axes.set(xlabel="Arithmetic intensity (FLOP/byte)", ylabel="GFLOP/s per device")

    left, right = axes.get_xlim()
    axes.plot([left, ridge, right], [slope * left, top, top], color=style.BLACK)
    axes.plot([ridge, ridge], [axes.get_ylim()[0], top], **style.GUIDE)
    peak_words = f"{format_quantity(fastest.peak_flops, 'FLOP/s')} float32, {fastest.peak_source}"
    memory_words = f"{format_quantity(widest.memory_bytes_per_second, 'B/s')}, {widest.memory_source}"
    lift = (top / bottom) ** 0.02
    _label(axes, peak_words, math.sqrt(ridge * right), top * lift, slope=0)
    middle = math.sqrt(left * ridge)
    _label(axes, memory_words, middle, slope * middle * lift, slope=slope)
    return fastest.peak_flops, widest.memory_bytes_per_second


def _label(axes: Axes, words: str, x: float, y: float, *, slope: float) -> None:
    """Writes along a line of this slope."""
    text = axes.text(x, y, words, ha="center", va="bottom", size=style.SMALL_POINTS)
    text.set(rotation=math.degrees(math.atan(slope)), rotation_mode="anchor", transform_rotates_text=True)


FIGURE = Figure("roofline", tabulate, draw)
