"""Where two runs diverge: by request and position, or by tensor and step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._figures import Page, category_axis, count_axis, style
from jaxfront._run.figures._figure import Figure, Omissions, grouped, paginate
from jaxfront._run.figures._labels import differing, flag_labels, folder_labels, labels
from jaxfront._run.figures._stored_run import StoredRun, counted
from jaxfront.determinism import Agreement, Span, diff_spans

if TYPE_CHECKING:
    from matplotlib.axes import Axes

By = Literal["request", "tensor"]

# The more they differ, the darker.
_LOOKS: dict[Agreement, tuple[str, style.AreaLook]] = {
    Agreement.SAME: ("same bits", {"facecolor": "#C9E3F5"}),
    Agreement.NOT_COMPARED: ("tokens not compared", {"facecolor": "#DDDDDD"}),
    Agreement.BITS_DIFFER: ("bits differ", {"facecolor": style.ORANGE}),
    Agreement.TOKENS_UNKNOWN: ("bits differ, tokens not compared", {"facecolor": "#B56400"}),
    Agreement.TOKENS_DIFFER: ("tokens differ", {"facecolor": "#7A2E00"}),
    Agreement.ONE_RUN: (
        "in one run only",
        {"facecolor": "white", "edgecolor": style.GREY, "hatch": style.HATCH},
    ),
}
_MOST_COLUMNS, _MOST_ROWS, _MOST_NAMES = 150, 64, 16
_EMPTY = -1


class Row(NamedTuple):
    """The positions of a request, or the steps of a tensor, from `first` to `last`.

    `state` is a `determinism.Agreement` in lower case.
    """

    command: str
    first_run: str
    second_run: str
    shared_flags: str
    hardware: str
    finished: bool
    name: str | int
    first: int
    last: int
    state: str

    @property
    def agreement(self) -> Agreement:
        return Agreement[self.state.upper()]


class _Title(NamedTuple):
    """What sets each run apart from its partner, and what sets both apart from the other pairs."""

    command: str
    first_run: str
    second_run: str
    shared_flags: str


def tabulate(runs: Sequence[StoredRun], omissions: Omissions, by: By) -> Iterator[list[Row]]:
    spans = {}
    for pair in _pairs(runs, omissions, across_sweeps=by == "request"):
        with omissions.reading(*pair):
            spans[pair] = _spans(*pair, by)
    panels = []
    for pair, title in _titles(list(spans)).items():
        hardware = " and ".join(dict.fromkeys(run.hardware for run in pair))
        row = functools.partial(Row, *title, hardware, all(run.results is not None for run in pair))
        panels.append(
            [row(span.name, span.first, span.last, span.state.name.lower()) for span in spans[pair]]
        )
    return paginate(panels, 4)


def _pairs(
    runs: Sequence[StoredRun], omissions: Omissions, *, across_sweeps: bool
) -> Iterator[tuple[StoredRun, StoredRun]]:
    """Runs on one input that differ only in incidental flags are compared with the first of them.

    A run that has no such partner is compared with the earlier run whose other flags are the nearest. Among
    more than two runs that takes `across_sweeps`, since a sweep's runs may be meant to part at once.
    """
    for group in grouped(runs, lambda run: (run.command, run.input_sha256)):
        incidental = group[0].incidental_flags
        distances = {pair: len(differing(pair, incidental)) for pair in itertools.permutations(group, 2)}
        unpaired = [run for run in group if all(distances[run, other] for other in group if other is not run)]
        takes_nearest = across_sweeps or len(group) <= 2
        if unpaired and not takes_nearest:
            omissions.add(
                f"Did not compare {counted(len(unpaired), 'run')} of {group[0].command} with no partner of "
                f"the same --{', --'.join(differing(group, incidental))}. To compare two, give only those."
            )
        for index, run in enumerate(group[1:], 1):
            nearest = min(group[:index], key=lambda other: distances[other, run])
            if not distances[nearest, run] or (run in unpaired and takes_nearest):
                yield nearest, run


def _spans(first: StoredRun, second: StoredRun, by: By) -> list[Span]:
    unfinished = first.results is None, second.results is None
    spans = diff_spans(first.path, second.path, by=by, allow_unfinished=unfinished)
    if not spans:
        raise InputError("their logs hold no record yet. Give their commands again.")
    return spans


def _titles(compared: list[tuple[StoredRun, StoredRun]]) -> dict[tuple[StoredRun, StoredRun], _Title]:
    runs = list(dict.fromkeys(run for pair in compared for run in pair))
    titles = {}
    for pair in compared:
        first, second = pair
        peers = [run for run in runs if run.command == first.command]
        names = labels(pair)
        shared = flag_labels(peers, ignored=differing(pair))[first]
        titles[pair] = _Title(first.command, names[first], names[second], shared)
    folders = folder_labels(runs)
    for alike in grouped(compared, titles.get):
        if len(alike) > 1:
            for pair in alike:
                titles[pair] = titles[pair]._replace(
                    second_run=f"{titles[pair].second_run} ({folders[pair[1]]})"
                )
    return titles


def draw(page: Page, rows: list[Row], by: By) -> None:
    panels = grouped(rows, lambda row: (row.command, row.first_run, row.second_run, row.shared_flags))
    names_by_panel = [_names(panel, by) for panel in panels]
    grid = page.panels([8 * len(names) + 2 if len(names) <= _MOST_NAMES else 110 for names in names_by_panel])
    for axes, panel, names in zip(grid, panels, names_by_panel, strict=True):
        page.title(axes, _heading(panel[0]), verdict(panel, by))
        if _draw_cells(axes, panel, names):
            page.note("A cell shows the largest difference among its records.")
        every = 1 if len(names) <= _MOST_NAMES else -(-len(names) // 10)
        category_axis(axes, [str(name) for name in names], width=page.width / 3.5, every=every)
        count_axis(axes.xaxis)
        axes.grid(False)
        axes.set_ylabel("Request" if by == "request" and len(names) > 3 else "")
    grid[-1].set_xlabel("Token position, counting the prompt" if by == "request" else "Step")
    shown = {row.agreement for row in rows}
    for agreement, (words, look) in _LOOKS.items():
        if agreement in shown:
            page.area_key(words, **look | {"linewidth": 0})
    page.note(f"Run on {'; '.join(dict.fromkeys(row.hardware for row in rows))}.")


def _names(panel: list[Row], by: By) -> list[str | int]:
    """From the top: tensors as they were logged, and requests by the length of their prompts."""
    if by == "request":
        panel = sorted(panel, key=lambda row: (row.first, isinstance(row.name, str), row.name))
    return list(dict.fromkeys(row.name for row in panel))


def _heading(row: Row) -> str:
    context = ", ".join(filter(None, [row.command, row.shared_flags]))
    return f"{context}: {row.first_run} vs. {row.second_run}{'' if row.finished else ' (unfinished)'}"


def verdict(panel: list[Row], by: By) -> str:
    """What the rows of one pair of runs come to, in a line."""
    found = {row.agreement for row in panel}
    apart = [row for row in panel if row.agreement >= Agreement.BITS_DIFFER]
    if not apart:
        if Agreement.NOT_COMPARED in found:
            return "The same logits; tokens not compared"
        is_whole = panel[0].finished and found == {Agreement.SAME}
        return "Identical in every logged bit" if is_whole else "The same in all that both hold"
    if by == "tensor":
        earliest = min(apart, key=lambda row: row.first)
        return f"First difference: {earliest.name}, at step {earliest.first:,}"
    forked = {row.name for row in apart if row.agreement is Agreement.TOKENS_DIFFER}
    is_unknown = found & {Agreement.TOKENS_UNKNOWN, Agreement.NOT_COMPARED}
    tokens = "not compared" if is_unknown else f"in {len(forked) or 'none'}"
    requests = counted(len({row.name for row in panel}), "request")
    return f"Bits differ in {len({row.name for row in apart}):,} of {requests}, tokens {tokens}"


def _draw_cells(axes: Axes, panel: list[Row], names: list[str | int]) -> bool:
    """Returns whether records share cells. No cell is too small to see, so one differing record shows."""
    start = min(row.first for row in panel)
    length = max(row.last for row in panel) + 1 - start
    cell_width = -(-length // _MOST_COLUMNS)
    cell_height = -(-len(names) // _MOST_ROWS)
    cells = np.full((-(-len(names) // cell_height), -(-length // cell_width)), _EMPTY)
    line_of = {name: index // cell_height for index, name in enumerate(names)}
    for row in panel:
        first, last = ((place - start) // cell_width for place in (row.first, row.last))
        covered = cells[line_of[row.name], first : last + 1]
        np.maximum(covered, row.agreement, out=covered)

    thickness = cell_height * (0.8 if len(names) <= 2 * _MOST_NAMES else 1)
    for number, line in enumerate(cells):
        left = start - 0.5
        bottom = (number + 0.5) * cell_height - 0.5 - thickness / 2
        for agreement, alike in itertools.groupby(line):
            width = cell_width * len(list(alike))
            if agreement != _EMPTY:
                axes.broken_barh(
                    [(left, width)], (bottom, thickness), **_LOOKS[agreement][1] | {"linewidth": 0}
                )
            left += width
    margin = 0.01 * length
    axes.set(xlim=(start - 0.5 - margin, left + margin), ylim=(len(cells) * cell_height - 0.3, -0.55))
    return cell_width > 1 or cell_height > 1


BY_REQUEST: Figure[Row] = Figure(
    "divergence",
    functools.partial(tabulate, by="request"),
    functools.partial(draw, by="request"),
    remedy="Run twice, with two values of --batch_size and two workdirs: {command} --workdir=DIR",
)
BY_STEP: Figure[Row] = Figure(
    "divergence_by_step",
    functools.partial(tabulate, by="tensor"),
    functools.partial(draw, by="tensor"),
    remedy="Run {command} twice on one input, with two workdirs",
)
