"""Measured and predicted time of collectives against payload, with the extrapolated range."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxfront import cost
from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._run.figures._kind import Kind, Omissions, pages
from jaxfront._run.figures._labels import grouped, labels
from jaxfront._run.figures._run import SIMULATED, Run
from jaxfront.cost._collectives.fit._curve import Curve

_OCTAVES_BEYOND, _STEPS_AN_OCTAVE = 4, 4
_MOST_MARKERS = 48
_BEYOND = "#F1F1F1"


class Row(NamedTuple):
    """`source` is the prediction's. Only at a "measured" size is there a `measured_seconds`."""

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


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    profiles = {}
    for run in runs:
        with omissions.reading(run):
            run.finished()
            profiles[run] = cost.Profile.load(run.workdir.path / "profile.json")
    curves = [(run, curve) for run, profile in profiles.items() for curve in profile.curves]
    # Simulated devices get a figure of their own, after that of real ones.
    for is_simulated in (False, True):
        chosen = [(run, curve) for run, curve in curves if (SIMULATED in curve.origin) == is_simulated]
        names: dict[tuple[Run, Curve], str] = {}
        for rivals in grouped(chosen, lambda each: _identity(each[1])):
            named = labels([run for run, _ in rivals])
            names |= {each: named[each[0]] for each in rivals}
        panels = [
            [row for run, curve in same_op for row in _rows(names[run, curve], profiles[run], curve)]
            for same_op in grouped(chosen, lambda each: _identity(each[1])[:2])
        ]
        yield from pages(panels, 8)


def _identity(curve: Curve) -> tuple[str, str, int, int]:
    """A simulated curve's origin names its primitive and JAX's version, which tell no machines apart."""
    return (
        SIMULATED if SIMULATED in curve.origin else _origin(curve),
        curve.op,
        curve.devices,
        curve.devices_per_node,
    )


def _rows(label: str, profile: cost.Profile, curve: Curve) -> Iterator[Row]:
    measured = dict(zip(curve.nbytes, curve.seconds, strict=True))
    first, last = curve.nbytes[0], curve.nbytes[-1]
    steps = math.ceil(_STEPS_AN_OCTAVE * math.log2(last / first))
    powers = range(1 - steps, _STEPS_AN_OCTAVE * _OCTAVES_BEYOND + 1)
    sizes = sorted({*measured, *(round(last * 2 ** (power / _STEPS_AN_OCTAVE)) for power in powers)})
    answer = profile.predict(curve.op, sizes, devices=curve.devices, devices_per_node=curve.devices_per_node)
    bands = [[None] * len(sizes) if edge is None else edge.tolist() for edge in (answer.low, answer.high)]
    about = label, *_identity(curve)
    for size, source, *times in zip(sizes, answer.source, answer.seconds.tolist(), *bands, strict=True):
        yield Row(*about, size, source, measured.get(size), *times)


def _origin(curve: Curve) -> str:
    """Without the folders of the files that it names."""
    parts = (part.partition(" (") for part in curve.origin.split("; "))
    return "; ".join(os.path.basename(name) + bracket + rest for name, bracket, rest in parts)


def draw(page: Page, rows: list[Row]) -> None:
    is_simulated = SIMULATED in rows[0].origin
    origins = list(dict.fromkeys(row.origin for row in rows))

    def name(row: Row) -> str:
        nodes = "" if row.devices_per_node == row.devices else f", {row.devices_per_node} a node"
        group = f"{row.devices} {SIMULATED if is_simulated else 'devices'}{nodes}"
        return f"{group}, {row.run}" if row.run else group

    panels, names = grouped(rows, lambda row: (row.origin, row.op)), list(dict.fromkeys(map(name, rows)))
    columns = min(len(panels), 2)
    for index, panel in enumerate(panels):
        origin = panel[0].origin if len(origins) > 1 else ""
        axes = page.panel(origin, panel[0].op, height=115 if columns == 1 else 75, columns=columns)
        for curve in grouped(panel, name):
            look = _style.series(names.index(name(curve[0])))
            _draw_curve(axes, curve, look["color"], look["marker"], _MOST_MARKERS // columns)
            page.line_key(name(curve[0]), **look | {"linestyle": "none"})
        sizes = [row.nbytes for row in panel]
        alike = [row for row in rows if row.origin == panel[0].origin]  # One machine's panels share a scale.
        times = [time for row in alike for time in (row.measured_seconds, row.predicted_seconds) if time]
        _ticks.logarithmic(axes.xaxis, min(sizes), max(sizes), _ticks.nbytes, base=2, most=7 // columns)
        _ticks.logarithmic(axes.yaxis, min(times) / 1.3, max(times) * 1.3, _ticks.seconds)
        last = max(row.nbytes for row in panel if row.measured_seconds is not None)
        axes.axvspan(last, axes.get_xlim()[1], color=_BEYOND, linewidth=0, zorder=0)
        axes.set_ylabel("" if index % columns else "Time")
        axes.set_xlabel("Payload" if index >= len(panels) - columns else "")
    page.note("Markers are measured, lines are fitted to them, and the grey range is beyond them.")
    page.line_key("predicted", color=_style.GREY, linewidth=0.8)
    page.line_key("extrapolated", color=_style.GREY, linewidth=0.8, linestyle=_style.DASHED)
    if any(row.low_seconds is not None for row in rows):
        page.area_key("error band", facecolor=_style.BLUE, alpha=0.2, linewidth=0)
        page.note("The band is from held-out sizes, and aims at 90%.")
    if is_simulated:
        page.note("The devices are simulated, so these are not the times of an interconnect.")
    elif len(origins) == 1 and origins[0]:
        page.note(f"From {origins[0]}.")


def _draw_curve(axes: Any, curve: list[Row], colour: str, marker: str, most_markers: int) -> None:
    points = [row for row in curve if row.measured_seconds is not None]
    inside = [row for row in curve if row.nbytes <= points[-1].nbytes]
    for part, dashes in ((inside, "solid"), (curve[len(inside) - 1 :], _style.DASHED)):
        line = [row.nbytes for row in part], [row.predicted_seconds for row in part]
        axes.plot(*line, color=colour, linestyle=dashes, linewidth=0.8)
    if curve[0].low_seconds is not None:
        band = zip(*((row.nbytes, row.low_seconds, row.high_seconds) for row in curve), strict=True)
        axes.fill_between(*band, color=colour, alpha=0.2, linewidth=0)
    # Where sizes are dense, every point is a dot, and only some get the curve's marker.
    octaves = math.log2(points[-1].nbytes / points[0].nbytes) or 1
    spaced = {round(most_markers * math.log2(row.nbytes) / octaves): row for row in points}
    for shown, look in (
        (points, {"marker": ".", "ms": 1.2}),
        (spaced.values(), {"marker": marker, "ms": 2.6}),
    ):
        line = [row.nbytes for row in shown], [row.measured_seconds for row in shown]  # type: ignore[misc]
        axes.plot(*line, color=colour, linestyle="none", markeredgewidth=0, **look)


KIND = Kind(
    "collectives",
    ("collective fit", "collective measure"),
    "Run: jaxfront collective measure --workdir=DIR, or jaxfront collective fit --data=FILE --workdir=DIR",
    numbers,
    draw,
    lambda rows: "_simulated" if SIMULATED in rows[0].origin else "",
)
