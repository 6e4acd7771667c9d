"""Hit rate against cache size, by policy, with the optimum."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._run.figures._kind import Kind, Omissions, pages
from jaxfront._run.figures._labels import grouped, labels
from jaxfront._run.figures._run import Run, counted
from jaxfront._run.options._flags import Role, with_role
from jaxfront.pallas.cache._layout import POLICIES

_AXES = ("cache_rows", "policy")
# With the input's values, these decide which ids a run of `train` asks for.
_REQUESTS = with_role(TrainOptions, Role.RESULT, Role.LENGTH)
_POINT = ("policy", "cache_rows", "hit_rate", "optimal_hit_rate")
_OPTIMUM: dict[str, Any] = {
    "color": _style.BLACK,
    "linestyle": _style.DASHED,
    "marker": "x",
    "linewidth": 0.8,
}


class Row(NamedTuple):
    """A run of `train` has no optimum."""

    trace: str
    batch_size: int
    policy: str
    cache_rows: int
    hit_rate: float
    optimal_hit_rate: float | None
    unlimited_hit_rate: float | None


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    replays = []
    for run in runs:
        if run.command == "replay":
            with omissions.reading(run):
                run.finished()
                replays.append(run)
    trained = [run for run in runs if run.command == "train"]
    return pages([*_replayed(replays), *_trained(trained, omissions)], 8)


def _replayed(runs: list[Run]) -> Iterator[list[Row]]:
    """A panel for each trace and batch size, whichever runs its points come from."""
    groups = grouped(runs, lambda run: (run.input["sha256"], run.finished()["batch_size"]))
    for group in groups:
        twins = [other[0] for other in groups if _about(other[0]) == _about(group[0])]
        (name, batch_size), label = _about(group[0]), labels(twins, _AXES)[group[0]]
        about = f"{name}; {label}" if label else name, batch_size
        rows = {
            Row._make((*about, *(point[key] for key in _POINT), run.finished()["unlimited_hit_rate"]))
            for run in group
            for point in run.finished()["results"]
        }
        yield sorted(rows)


def _about(run: Run) -> tuple[str, int]:
    """The trace's name, without the format that follows it, and the batch size."""
    results = run.finished()
    name = results["trace"].rpartition(" (")[0] or results["trace"]
    if (most := run.flags.get("max_requests")) and most == results["requests"]:
        name += f", first {counted(most, 'request')}"
    return name, results["batch_size"]


def _trained(runs: list[Run], omissions: Omissions) -> Iterator[list[Row]]:
    """A panel for each sweep of `train` over the cache's size."""
    groups = grouped(runs, lambda run: (run.input["sha256"], *map(run.flags.get, _REQUESTS)))
    sweeps = [group for group in groups if len({_cache_rows(run) for run in group}) > 1]
    groups = [usable for group in sweeps if (usable := _with_hit_rate(group, omissions))]
    names = labels([group[0] for group in groups], _AXES)
    for group in groups:
        title = (
            f"Training, {names[group[0]]}" if names[group[0]] else f"Training on {group[0].input['source']}"
        )
        points = {tuple(run.finished()[key] for key in _POINT[:3]) for run in group}
        yield [
            Row._make((title, group[0].flags["batch_size"], *point, None, None)) for point in sorted(points)
        ]


def _cache_rows(run: Run) -> int:
    return (run.results or run.flags).get("cache_rows", 0)


def _with_hit_rate(runs: list[Run], omissions: Omissions) -> list[Run]:
    usable = []
    for run in runs:
        with omissions.reading(run):
            if step := run.finished().get("hit_rate_from_step"):
                raise InputError(
                    f"its cache changed at step {step:,}, so its hit rate is not from a cold start. Run it "
                    "in another --workdir."
                )
            usable.append(run)
    return usable


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: (row.trace, row.batch_size))
    columns = min(len(panels), 2)
    policies = sorted({*POLICIES, *(row.policy for row in rows)})
    for index, panel in enumerate(panels):
        batches = f"batches of {panel[0].batch_size:,}" if max(row.batch_size for row in rows) > 1 else ""
        axes = page.panel(panel[0].trace, batches, height=105 if columns == 1 else 88, columns=columns)
        for line in grouped(panel, lambda row: row.policy):
            number = policies.index(line[0].policy)
            look: dict[str, Any] = _style.series(number) | {"markerfacecolor": "white" if number else None}
            sizes, rates = [row.cache_rows for row in line], [100 * row.hit_rate for row in line]
            axes.plot(sizes, rates, zorder=3 - number / 10, **look)
            page.line_key(line[0].policy, **look)
        if panel[0].unlimited_hit_rate is not None:
            best = sorted({(row.cache_rows, 100 * row.optimal_hit_rate) for row in panel})
            axes.plot(*zip(*best, strict=True), **_OPTIMUM)
            axes.axhline(100 * panel[0].unlimited_hit_rate, **_style.GUIDE)
        sizes = [row.cache_rows for row in panel]
        _ticks.logarithmic(axes.xaxis, min(sizes), max(sizes), _ticks.binary_count, base=2, most=9 // columns)
        _ticks.linear(axes.yaxis, most=6)
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -2), min(high + 0.03 * (high - low), 102))
        axes.set(xlabel="Cache size (rows)", ylabel="" if index % columns else "Hit rate (%)")
    is_batched = any(row.batch_size > 1 for row in rows)
    page.note("From a cold start" + (", counting each batch's distinct ids." if is_batched else "."))
    if any(row.unlimited_hit_rate is not None for row in rows):
        page.line_key("optimum (Belady)", **_OPTIMUM)
        page.line_key("unlimited cache", **_style.GUIDE)


KIND = Kind("hit_rate", ("replay", "train"), "Run: jaxfront replay --trace=FILE --workdir=DIR", numbers, draw)
