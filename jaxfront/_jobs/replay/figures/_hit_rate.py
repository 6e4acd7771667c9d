"""Hit rate against cache size, by policy, with the optimum.

It also reads the workdirs of `train`, which add a panel where they sweep the cache's size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront import embedding
from jaxfront._core._errors import InputError
from jaxfront._figures import Page, format_count, linear_axis, log_axis, style
from jaxfront._run.figures import Figure, Omissions, StoredRun, counted, grouped, labels, paginate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOTTED_FLAGS = ("cache_rows", "policy")
_OPTIMUM: style.LineLook = {"color": style.BLACK, "linestyle": style.DASHED, "marker": "x", "linewidth": 0.8}


class Row(NamedTuple):
    """A cache. A run of `train` has no optimum."""

    trace: str
    batch_size: int
    policy: str
    cache_rows: int
    hit_rate: float
    optimal_hit_rate: float | None = None
    unlimited_hit_rate: float | None = None


def tabulate(runs: Sequence[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    replays = omissions.read_each([run for run in runs if run.command == "replay"], StoredRun.finished)
    trainings = [run for run in runs if run.command == "train"]
    return paginate([*_replay_panels(list(replays)), *_training_panels(trainings, omissions)], 8)


def _replay_panels(runs: list[StoredRun]) -> Iterator[list[Row]]:
    """One for each trace and batch size, whichever runs its points come from."""
    groups = grouped(runs, lambda run: (run.input_sha256, run.finished()["batch_size"]))
    for group in groups:
        namesakes = [other[0] for other in groups if _heading(other[0]) == _heading(group[0])]
        name, batch_size = _heading(group[0])
        label = labels(namesakes, _PLOTTED_FLAGS)[group[0]]
        rows = {
            Row(
                trace=f"{name}; {label}" if label else name,
                batch_size=batch_size,
                policy=cache["policy"],
                cache_rows=cache["cache_rows"],
                hit_rate=cache["hit_rate"],
                optimal_hit_rate=cache["optimal_hit_rate"],
                unlimited_hit_rate=run.finished()["unlimited_hit_rate"],
            )
            for run in group
            for cache in run.finished()["results"]
        }
        yield sorted(rows)


def _heading(run: StoredRun) -> tuple[str, int]:
    """The trace's name, without the format that follows it, and the batch size."""
    results = run.finished()
    name = results["trace"].rpartition(" (")[0] or results["trace"]
    if (most := run.flags.get("max_requests")) and most == results["requests"]:
        name += f", first {counted(most, 'request')}"
    return name, results["batch_size"]


def _training_panels(runs: list[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    """One for each set of runs that ask for the same ids, with caches of several sizes."""
    sweeps = []
    for group in grouped(runs, lambda run: (run.input_sha256, *map(run.flags.get, run.deciding_flags))):
        sizes = {(run.results or run.flags).get("cache_rows", 0) for run in group}
        if len(sizes) > 1 and (caches := omissions.read_each(group, _training_cache)):
            sweeps.append((next(iter(caches)), set(caches.values())))
    names = labels([first for first, _ in sweeps], _PLOTTED_FLAGS)
    for first, points in sweeps:
        title = f"Training, {names[first]}" if names[first] else f"Training on {first.input_source}"
        yield [Row(title, first.flags["batch_size"], *point) for point in sorted(points)]


def _training_cache(run: StoredRun) -> tuple[str, int, float]:
    results = run.finished()
    if step := results.get("hit_rate_from_step"):
        raise InputError(
            f"its cache changed at step {step:,}, so its hit rate is not from a cold start. Run it "
            "in another --workdir."
        )
    return results["policy"], results["cache_rows"], results["hit_rate"]


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: (row.trace, row.batch_size))
    columns = min(len(panels), 2)
    grid = page.panels([105 if columns == 1 else 88] * len(panels), columns=columns)
    policies = sorted({*embedding.POLICIES, *(row.policy for row in rows)})  # So each keeps its look.
    is_batched = any(row.batch_size > 1 for row in rows)
    for axes, panel in zip(grid, panels, strict=True):
        page.title(axes, panel[0].trace, f"batches of {panel[0].batch_size:,}" if is_batched else "")
        for line in grouped(panel, lambda row: row.policy):
            number = policies.index(line[0].policy)
            look = style.series(number)
            if number:  # Policies often coincide, so the later ones are hollow and further back.
                look["markerfacecolor"] = "white"
            percents = [100 * row.hit_rate for row in line]
            axes.plot([row.cache_rows for row in line], percents, zorder=3 - number / 10, **look)
            page.line_key(line[0].policy, **look)
        _draw_bounds(axes, panel)
        sizes = [row.cache_rows for row in panel]
        log_axis(axes.xaxis, min(sizes), max(sizes), format_count, base=2, most=9 // columns)
        linear_axis(axes.yaxis, most=6)
        low, high = axes.get_ylim()
        axes.set(xlabel="Cache size (rows)", ylim=(max(low, -2), min(high + 0.03 * (high - low), 102)))
    for axes in grid[::columns]:
        axes.set_ylabel("Hit rate (%)")
    page.note("From a cold start" + (", counting each batch's distinct ids." if is_batched else "."))
    if any(row.unlimited_hit_rate is not None for row in rows):
        page.line_key("optimum (Belady)", **_OPTIMUM)
        page.line_key("unlimited cache", **style.GUIDE)


def _draw_bounds(axes: Axes, panel: list[Row]) -> None:
    if panel[0].unlimited_hit_rate is not None:
        best = {row.cache_rows: row.optimal_hit_rate or 0 for row in panel}
        axes.plot(sorted(best), [100 * best[size] for size in sorted(best)], **_OPTIMUM)
        axes.axhline(100 * panel[0].unlimited_hit_rate, **style.GUIDE)


FIGURE = Figure(
    "hit_rate",
    tabulate,
    draw,
    remedy="Run: jaxfront replay --trace=FILE --workdir=DIR",
    commands=("replay", "train"),
)
