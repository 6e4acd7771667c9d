"""Where the training step stands under its device's peaks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._run.figures._kind import Kind, NothingToShow, Omissions, pages
from jaxfront._run.figures._labels import grouped, labels, series_labels
from jaxfront._run.figures._run import SIMULATED, Run

_ROOFS = ("peak_flops", "peak_source", "memory_bytes_per_second", "memory_source")


class Row(NamedTuple):
    """Rates are those of one device."""

    run: str
    series: str
    hardware: str
    flops_per_byte: float
    flops_per_second: float
    peak_flops: float
    peak_source: str
    memory_bytes_per_second: float
    memory_source: str


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    usable = []
    for run in runs:
        with omissions.reading(run):
            if (results := run.results) is None:  # It is in the figure of training, as far as it came.
                raise NothingToShow(f"it is not finished. {run.workdir.how_to_finish()}")
            if "nbytes_per_step" not in results:
                raise NothingToShow(
                    "it is from a release that counted no bytes. Resume it with more --steps."
                )
            if results["mfu"] is None:
                raise NothingToShow(
                    "no step was timed, since the first compiles. Resume it with more --steps."
                )
            if not results["nbytes_per_step"]:
                raise NothingToShow("XLA counts no bytes on its backend. Run it on a CPU, a GPU or a TPU.")
            usable.append(run)
    series = series_labels(usable)
    rows = [
        Row(
            label,
            series[run],
            run.devices_of(results["device"]),
            results["flops_per_step"] / results["nbytes_per_step"],
            results["mfu"] * results["peak_flops"],
            *(results[key] for key in _ROOFS),
        )
        for run, label in labels(usable).items()
        for results in [run.finished()]
    ]
    for some in pages(grouped(rows, lambda row: row.series), _style.MOST_SERIES):
        yield from pages(grouped(some, lambda row: row.hardware), 4)


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: row.hardware)
    names = list(dict.fromkeys(row.series for row in rows))
    for panel in panels:
        axes = page.panel(f"On {panel[0].hardware}", height=115 if len(panels) == 1 else 95)
        peak, bandwidth = _draw_roof(axes, panel)
        for row in panel:
            look = _style.series(names.index(row.series))
            look |= {"linestyle": "none", "markersize": 5.5}
            axes.plot(row.flops_per_byte, row.flops_per_second / 1e9, markeredgecolor="white", **look)
            share = row.flops_per_second / min(peak, bandwidth * row.flops_per_byte)
            speed = f"{_ticks.rate(row.flops_per_second, 'FLOP')}, {_ticks.number(100 * share)}% of the roof"
            page.line_key(row.series or f"training step: {speed}", **look)
    page.note("FLOPs are of matrix products, bytes are XLA's count, and the time includes the host's work.")
    if any("measured" in (row.peak_source, row.memory_source) for row in rows):
        page.note("A measured roof lies below the hardware's limit.")
    if any(SIMULATED in row.hardware for row in rows):
        page.note("Simulated devices share the cores, but each is held to the roof of all of them.")


def _draw_roof(axes: Any, rows: list[Row]) -> tuple[float, float]:
    """Runs on one machine each measure it anew, and the best figures are the nearest to the truth."""
    fastest = max(rows, key=lambda row: row.peak_flops)
    widest = max(rows, key=lambda row: row.memory_bytes_per_second)
    peak, bandwidth = fastest.peak_flops, widest.memory_bytes_per_second
    ridge = peak / bandwidth
    # The ridge stands in the middle, so that each part of the roof has room for its label.
    reach = max(20, *(3 * max(row.flops_per_byte / ridge, ridge / row.flops_per_byte) for row in rows))
    top, speeds = peak / 1e9, [row.flops_per_second / 1e9 for row in rows]
    bottom = min(top / reach, min(speeds) / 2)
    _ticks.logarithmic(axes.xaxis, ridge / reach, ridge * reach, _ticks.number)
    _ticks.logarithmic(axes.yaxis, bottom, max(top, *speeds) * (top / bottom) ** 0.1, _ticks.number)
    left, right = axes.get_xlim()
    axes.plot([left, ridge, right], [top * left / ridge, top, top], color=_style.BLACK)
    axes.vlines(ridge, axes.get_ylim()[0], top, **_style.GUIDE)
    look = {"ha": "center", "va": "bottom", "size": _style.SMALL_POINTS}
    words = f"{_ticks.rate(peak, 'FLOP')} float32, {fastest.peak_source}"
    axes.text(math.sqrt(ridge * right), top * (top / bottom) ** 0.015, words, **look)
    middle = math.sqrt(left * ridge)
    axes.text(
        middle,
        middle * bandwidth / 1e9 * (top / bottom) ** 0.025,
        f"{_ticks.rate(bandwidth, 'B')}, {widest.memory_source}",
        rotation=math.degrees(math.atan(bandwidth / 1e9)),
        rotation_mode="anchor",
        transform_rotates_text=True,
        **look,
    )
    axes.set(xlabel="Arithmetic intensity (FLOP/byte)", ylabel="GFLOP/s per device")
    return peak, bandwidth


KIND = Kind("roofline", ("train",), "Run: jaxfront train --workdir=DIR", numbers, draw)
