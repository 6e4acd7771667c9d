"""The time of a pass of KMeans beside the peers', from the workdirs of `experiments.kmeans_speed`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfront._figures import Page, category_axis, format_number, style
from jaxfront._run.figures import Figure, Omissions, StoredRun, grouped, labels, paginate


class Row(NamedTuple):
    """A contender on a data set. A peer or a data set that was absent has no time and no inertia."""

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


def tabulate(runs: Sequence[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    finished = omissions.read_each(runs, StoredRun.finished)
    contests = [(run, rows) for run in finished for rows in _contests(run, omissions)]
    panels = []
    for run, rows in contests:
        label = labels([other for other, its_rows in contests if its_rows[0].data == rows[0].data])[run]
        panels.append([row._replace(run=label) for row in rows])
    return paginate(panels, 5)


def _contests(run: StoredRun, omissions: Omissions) -> Iterator[list[Row]]:
    """The rows of each data set on which a peer ran."""
    results = run.finished()
    for peer in results["absent"]:
        omissions.add(f"Left out {peer['name']}, which was absent. {peer['remedy']}")
    # XLA takes an accelerator if there is one, and no other contender does.
    kind = run.environment["device_kinds"][0]
    hardware = run.cpu + (f"; but XLA on {kind}" if kind != "cpu" and "xla" in run.flags["ours"] else "")
    rows = [Row("", hardware, *(one[key] for key in Row._fields[2:])) for one in results["contenders"]]
    for same_data in grouped(rows, lambda row: row.data):
        if not all(row.ours for row in same_data):
            blank = same_data[0]._replace(ours=False, seconds_per_pass=None, inertia=None)
            yield same_data + [blank._replace(name=peer["name"]) for peer in results["absent"]]


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(
        [row for row in rows if row.seconds_per_pass is not None], lambda row: (row.run, row.data)
    )
    is_mixed = len({row.hardware for row in rows}) > 1
    grid = page.panels([11 * len(panel) for panel in panels])
    for axes, panel in zip(grid, panels, strict=True):
        first = panel[0]
        problem = f"{first.data}: {first.rows:,} × {first.columns:,}, k = {first.k:,}"
        page.title(axes, "; ".join(filter(None, [problem, first.run, first.hardware if is_mixed else ""])))
        times = [1e3 * row.seconds_per_pass for row in panel if row.seconds_per_pass is not None]
        colours = [style.BLUE if row.ours else style.PALE for row in panel]
        bars = axes.barh(range(len(panel)), times, 0.72, color=colours, edgecolor=style.BLACK, linewidth=0.3)
        words = [f"{format_number(time)} ({time / min(times):.2f}×)" for time in times]
        axes.bar_label(bars, words, padding=3, size=style.SMALL_POINTS)
        category_axis(axes, [row.name for row in panel], width=page.width / 3)
        axes.set(xlim=(0, 1.45 * max(times)), ylim=(len(panel) - 0.4, -0.5))
        axes.grid(False)
    grid[-1].set_xlabel("Time of a pass (ms); lower is better")
    if not is_mixed:
        page.note(f"Measured on a CPU ({rows[0].hardware}).")
    page.note("Times are of each one's best fit, and ratios are to the fastest.")
    page.note(f"Final inertias differ by up to {format_number(100 * max(map(_inertia_gap, panels)))}%.")
    if absent := dict.fromkeys(row.name for row in rows if row.seconds_per_pass is None):
        page.note(f"Not run: {', '.join(absent)}.")


def _inertia_gap(panel: list[Row]) -> float:
    """As a share of the largest."""
    inertias = [row.inertia for row in panel if row.inertia is not None]
    return 1 - min(inertias) / max(inertias) if max(inertias) else 0


FIGURE = Figure(
    "kmeans_speed",
    tabulate,
    draw,
    remedy="In the source tree, with the bench extra, run: python -m experiments.kmeans_speed --workdir=DIR",
    commands=("kmeans_speed",),
)
