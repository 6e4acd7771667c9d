"""Measured and predicted time of collectives against payload, extrapolated to 16 times the largest."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront import cost
from jaxfront._figures import Page, format_count, format_seconds, log_axis, style
from jaxfront._jobs.collective._files import PROFILE
from jaxfront._run.figures import SIMULATED, Figure, Omissions, StoredRun, grouped, labels, paginate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OCTAVES_BEYOND, _STEPS_AN_OCTAVE = 4, 4
_MOST_MARKERS = 48
_BEYOND = "#F1F1F1"


class Row(NamedTuple):
    """A payload. `source` is the prediction's, and only a "measured" one has `measured_seconds`."""

    run: str
    origin: str
    op: str
    devices: int
    devices_per_node: int
    nbytes: int
    source: str
    measured_seconds: float | None
    predicted_seconds: float
    low_seconds: float | None
    high_seconds: float | None


class _Fit(NamedTuple):
    """A curve of a run's profile, with its origin as the figure shows it."""

    run: StoredRun
    profile: cost.Profile
    curve: cost.Curve
    origin: str


def tabulate(runs: Sequence[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    fits = [
        _Fit(run, profile, curve, _origin(curve))
        for run, profile in omissions.read_each(runs, _profile).items()
        for curve in profile.curves
    ]
    # Simulated devices get a figure of their own, after that of real ones.
    for is_simulated in (False, True):
        chosen = [fit for fit in fits if (fit.origin == SIMULATED) == is_simulated]
        panels = grouped(chosen, lambda fit: (fit.origin, fit.curve.op))
        yield from paginate([[row for fit in panel for row in _rows(fit, panel)] for panel in panels], 8)


def _profile(run: StoredRun) -> cost.Profile:
    run.finished()
    return cost.Profile.load(run.path / PROFILE)


def _origin(curve: cost.Curve) -> str:
    """Without the folders of the files that it names."""
    if SIMULATED in curve.origin:  # The rest is a primitive and JAX's version, which tell no machines apart.
        return SIMULATED
    parts = (part.partition(" (") for part in curve.origin.split("; "))
    return "; ".join(os.path.basename(name) + bracket + rest for name, bracket, rest in parts)


def _rows(fit: _Fit, panel: list[_Fit]) -> Iterator[Row]:
    curve = fit.curve
    group = curve.devices, curve.devices_per_node
    rivals = [other.run for other in panel if (other.curve.devices, other.curve.devices_per_node) == group]
    label = labels(rivals)[fit.run]
    measured = dict(zip(curve.nbytes, curve.seconds, strict=True))
    largest = curve.nbytes[-1]
    steps_below = math.ceil(_STEPS_AN_OCTAVE * math.log2(largest / curve.nbytes[0]))
    steps = range(1 - steps_below, _STEPS_AN_OCTAVE * _OCTAVES_BEYOND + 1)
    sizes = sorted({*measured, *(round(largest * 2 ** (step / _STEPS_AN_OCTAVE)) for step in steps)})
    answer = fit.profile.predict(
        curve.op, sizes, devices=curve.devices, devices_per_node=curve.devices_per_node
    )
    for index, nbytes in enumerate(sizes):
        yield Row(
            run=label,
            origin=fit.origin,
            op=curve.op,
            devices=curve.devices,
            devices_per_node=curve.devices_per_node,
            nbytes=nbytes,
            source=answer.source[index],
            measured_seconds=measured.get(nbytes),
            predicted_seconds=float(answer.seconds[index]),
            low_seconds=None if answer.low is None else float(answer.low[index]),
            high_seconds=None if answer.high is None else float(answer.high[index]),
        )


def draw(page: Page, rows: list[Row]) -> None:
    origins = list(dict.fromkeys(row.origin for row in rows))
    names = list(dict.fromkeys(map(_curve_name, rows)))
    panels = grouped(rows, lambda row: (row.origin, row.op))
    columns = min(len(panels), 2)
    grid = page.panels([115 if columns == 1 else 75] * len(panels), columns=columns)
    for axes, panel in zip(grid, panels, strict=True):
        page.title(axes, panel[0].origin if len(origins) > 1 else "", panel[0].op)
        for curve in grouped(panel, _curve_name):
            name = _curve_name(curve[0])
            look = style.series(names.index(name)) | {"linestyle": "none"}
            _draw_prediction(axes, curve, look["color"])
            _draw_measurements(axes, curve, look, _MOST_MARKERS // columns)
            page.line_key(name, **look)
        _set_axes(axes, panel, [row for row in rows if row.origin == panel[0].origin], columns)
    for axes in grid[::columns]:
        axes.set_ylabel("Time")
    for axes in grid[-columns:]:
        axes.set_xlabel("Payload")

    page.note("Markers are measured, lines are fitted to them, and the grey range is beyond them.")
    page.line_key("predicted", color=style.GREY, linewidth=0.8)
    page.line_key("extrapolated", color=style.GREY, linewidth=0.8, linestyle=style.DASHED)
    if any(row.low_seconds is not None for row in rows):
        page.area_key("error band", facecolor=style.BLUE, alpha=0.2, linewidth=0)
        page.note("The band is from held-out sizes, and aims at 90%.")
    if origins == [SIMULATED]:
        page.note("The devices are simulated, so these are not the times of an interconnect.")
    elif len(origins) == 1 and origins[0]:
        page.note(f"From {origins[0]}.")


def _curve_name(row: Row) -> str:
    nodes = "" if row.devices_per_node == row.devices else f", {row.devices_per_node} a node"
    group = f"{row.devices} {SIMULATED if row.origin == SIMULATED else 'devices'}{nodes}"
    return f"{group}, {row.run}" if row.run else group


def _largest_measured(rows: list[Row]) -> int:
    return max(row.nbytes for row in rows if row.measured_seconds is not None)


def _set_axes(axes: Axes, panel: list[Row], same_machine: list[Row], columns: int) -> None:
    """One machine's panels share a scale of time."""
    smallest = min(row.nbytes for row in panel)
    largest = max(row.nbytes for row in panel)
    # Where not every octave has room for a label, those that do include 1 KiB and 1 MiB.
    base = 32 if math.log2(largest / smallest) > 12 / columns else 2
    log_axis(
        axes.xaxis, smallest, largest, lambda nbytes: format_count(nbytes, "B"), base=base, most=7 // columns
    )
    times = [time for row in same_machine for time in (row.measured_seconds, row.predicted_seconds) if time]
    log_axis(axes.yaxis, min(times) / 1.3, max(times) * 1.3, format_seconds)
    axes.axvspan(_largest_measured(panel), axes.get_xlim()[1], color=_BEYOND, linewidth=0, zorder=0)


def _draw_prediction(axes: Axes, curve: list[Row], colour: str) -> None:
    edge = _largest_measured(curve)
    inside = [row for row in curve if row.nbytes <= edge]
    beyond = [row for row in curve if row.nbytes >= edge]
    for part, dashes in ((inside, "solid"), (beyond, style.DASHED)):
        seconds = [row.predicted_seconds for row in part]
        axes.plot([row.nbytes for row in part], seconds, color=colour, linestyle=dashes, linewidth=0.8)
    lows = [row.low_seconds for row in curve if row.low_seconds is not None]
    highs = [row.high_seconds for row in curve if row.high_seconds is not None]
    if lows:
        axes.fill_between([row.nbytes for row in curve], lows, highs, color=colour, alpha=0.2, linewidth=0)


def _draw_measurements(axes: Axes, curve: list[Row], look: style.LineLook, most_markers: int) -> None:
    """Where sizes are dense, every point is a dot, and only some get the curve's marker."""
    measured = {row.nbytes: row.measured_seconds for row in curve if row.measured_seconds is not None}
    octaves = math.log2(max(measured) / min(measured)) or 1
    spaced = list({round(most_markers * math.log2(nbytes) / octaves): nbytes for nbytes in measured}.values())
    look = look | {"markeredgewidth": 0}
    axes.plot(list(measured), list(measured.values()), **look | {"marker": ".", "markersize": 1.2})
    axes.plot(spaced, [measured[nbytes] for nbytes in spaced], **look | {"markersize": 2.6})


FIGURE = Figure(
    "collectives",
    tabulate,
    draw,
    remedy="Run: jaxfront collective measure --workdir=DIR, or jaxfront collective fit --data=FILE "
    "--workdir=DIR",
    suffix=lambda rows: "_simulated" if rows[0].origin == SIMULATED else "",
)
