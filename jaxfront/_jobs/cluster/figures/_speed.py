"""The time of a pass of KMeans, beside the peers'."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._figures._text import fitted
from jaxfront._run.figures._kind import Kind, Omissions, pages
from jaxfront._run.figures._labels import grouped, labels
from jaxfront._run.figures._run import Run

_KEYS = ("data", "rows", "columns", "k", "name", "ours", "seconds_per_pass", "inertia")
_LOOKS: dict[bool, dict[str, Any]] = {
    True: {"facecolor": _style.BLUE, "edgecolor": _style.BLACK, "linewidth": 0.3},
    False: {"facecolor": _style.PALE, "edgecolor": _style.BLACK, "linewidth": 0.3},
}


class Row(NamedTuple):
    """A peer or a data set that was absent has no time and no inertia."""

    run: str
    hardware: str
    data: str
    rows: int
    columns: int
    k: int
    name: str
    ours: bool
    seconds_per_pass: float | None
    inertia: float | None


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    found = []
    for run in runs:
        with omissions.reading(run):
            results = run.finished()
            for peer in results["absent"]:
                omissions.add(f"Left out {peer['name']}, which was absent. {peer['remedy']}")
            for same_data in grouped(results["contenders"], lambda one: one["data"]):
                if not all(one["ours"] for one in same_data):
                    found.append((run, same_data))
    panels = []
    for run, contenders in found:
        label = labels([other for other, its in found if its[0]["data"] == contenders[0]["data"]])[run]
        rows = [Row(label, _hardware(run), *(one[key] for key in _KEYS)) for one in contenders]
        blank = rows[0]._replace(ours=False, seconds_per_pass=None, inertia=None)
        panels.append(rows + [blank._replace(name=peer["name"]) for peer in run.finished()["absent"]])
    return pages(panels, 5)


def _hardware(run: Run) -> str:
    """XLA takes an accelerator if there is one, and no other contender does."""
    kind = run.environment["device_kinds"][0]
    return run.cpu + (f"; but XLA on {kind}" if kind != "cpu" and "xla" in run.flags["ours"] else "")


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: (row.run, row.data))
    is_mixed = len({row.hardware for row in rows}) > 1
    for panel in panels:
        first, timed = panel[0], [row for row in panel if row.seconds_per_pass is not None]
        title = [f"{first.data}: {first.rows:,} × {first.columns:,}, k = {first.k:,}", first.run]
        axes = page.panel(
            "; ".join(filter(None, [*title, first.hardware if is_mixed else ""])), height=11 * len(timed)
        )
        times = [1e3 * row.seconds_per_pass for row in timed]
        for place, (row, time) in enumerate(zip(timed, times, strict=True)):
            axes.barh(place, time, 0.72, **_LOOKS[row.ours])
            words = f"  {_ticks.number(time)} ({time / min(times):.2f}×)"
            axes.text(time, place, words, size=_style.SMALL_POINTS, va="center_baseline")
        axes.set_yticks(range(len(timed)), [fitted(row.name, page.width / 3, 7.5) for row in timed])
        axes.set(xlim=(0, 1.45 * max(times)), ylim=(len(timed) - 0.4, -0.5))
        axes.tick_params(left=False)
        axes.grid(False)
        _ticks.linear(axes.xaxis)
    axes.set_xlabel("Time of a pass (ms); lower is better")
    if not is_mixed:
        page.note(f"Measured on a CPU ({rows[0].hardware}).")
    page.note("Times are of each one's best fit, and ratios are to the fastest.")
    page.note(f"Final inertias differ by up to {_ticks.number(100 * max(map(_inertia_gap, panels)))}%.")
    if absent := dict.fromkeys(row.name for row in rows if row.seconds_per_pass is None):
        page.note(f"Not run: {', '.join(absent)}.")


def _inertia_gap(panel: list[Row]) -> float:
    """As a share of the largest."""
    inertias = [row.inertia for row in panel if row.inertia is not None]
    return 1 - min(inertias) / max(inertias) if max(inertias) else 0


KIND = Kind(
    "kmeans_speed",
    ("kmeans_speed",),
    "In the source tree, with the bench extra, run: python -m experiments.kmeans_speed --workdir=DIR",
    numbers,
    draw,
)
