"""Where two runs diverge: by request and position, or by tensor and step."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._figures._text import fitted
from jaxfront._run.figures._agreement import State, pairs, spans
from jaxfront._run.figures._kind import Kind, Omissions, pages
from jaxfront._run.figures._labels import differing, flag_labels, folders, grouped, labels
from jaxfront._run.figures._run import Run, counted

# The more they differ, the darker.
_LOOKS: dict[State, tuple[str, dict[str, Any]]] = {
    State.SAME: ("same bits", {"facecolor": "#C9E3F5"}),
    State.NOT_COMPARED: ("tokens not compared", {"facecolor": "#DDDDDD"}),
    State.BITS_DIFFER: ("bits differ", {"facecolor": _style.ORANGE}),
    State.TOKENS_UNKNOWN: ("bits differ, tokens not compared", {"facecolor": "#B56400"}),
    State.TOKENS_DIFFER: ("tokens differ", {"facecolor": "#7A2E00"}),
    State.ONE_RUN: ("in one run only", {"facecolor": "white", "edgecolor": _style.GREY, "hatch": "////////"}),
}
_MOST_COLUMNS, _MOST_ROWS, _MOST_NAMES = 150, 64, 16
_NOTHING = -1


class Row(NamedTuple):
    """`name` is a request's or a tensor's, and `first` and `last` are positions or steps."""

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


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    panels = []
    for pair in pairs(runs, omissions):
        with omissions.reading(*pair):
            if not (found := spans(*pair)):
                raise InputError("their logs hold no record yet. Give their commands again.")
            panels.append((pair, found))
    shown = list(dict.fromkeys(run for pair, _ in panels for run in pair))
    titles = [_names(pair, shown) for pair, _ in panels]
    tables = []
    for (pair, found), title in zip(panels, titles, strict=True):
        command, first, second, context = title
        if titles.count(title) > 1:
            second += f" ({folders(shown)[pair[1]]})"
        about = (
            *(command, first, second, context),
            " and ".join(dict.fromkeys(run.hardware for run in pair)),
            all(run.results is not None for run in pair),
        )
        tables.append([Row(*about, *span[:3], span.state.name.lower()) for span in found])
    return pages(tables, 4)


def _names(pair: tuple[Run, Run], shown: list[Run]) -> tuple[str, ...]:
    """The command, what sets each run apart from its partner, and what sets both apart from the others."""
    peers = [run for run in shown if run.command == pair[0].command]
    return pair[0].command, *labels(pair).values(), flag_labels(peers, ignored=differing(pair))[pair[0]]


def draw(page: Page, rows: list[Row]) -> None:
    panels = grouped(rows, lambda row: row[:6])
    by_request = rows[0].command == "generate"
    states = {State[row.state.upper()] for row in rows}
    for state, (words, look) in _LOOKS.items():
        if state in states:
            page.area_key(words, linewidth=0, **look)
    for panel in panels:
        names = list(dict.fromkeys(row.name for row in panel))
        if by_request:
            names = list(
                dict.fromkeys(row.name for row in sorted(panel, key=lambda r: (r.first, _order(r.name))))
            )
        height = 8 * len(names) + 2 if len(names) <= _MOST_NAMES else 110
        axes = page.panel(_title(panel), _verdict(panel), height=height)
        if _draw_grid(axes, panel, names):
            page.note("A cell shows the largest difference among its records.")
        ticks = range(0, len(names), -(-len(names) // (_MOST_NAMES if len(names) <= _MOST_NAMES else 10)))
        axes.set_yticks(ticks, [fitted(str(names[tick]), page.width / 3.5, 7.5) for tick in ticks])
        axes.tick_params(left=len(names) > _MOST_NAMES)
        axes.grid(False)
        axes.set_ylabel("Request" if by_request and len(names) > 3 else "")
        _ticks.linear(axes.xaxis, _ticks.count if axes.get_xlim()[1] > 20_000 else None, most=7, whole=True)
    axes.set_xlabel("Token position, counting the prompt" if by_request else "Step")
    page.note(f"Run on {'; '.join(dict.fromkeys(row.hardware for row in rows))}.")


def _order(name: str | int) -> tuple[bool, str | int]:
    return isinstance(name, str), name


def _title(panel: list[Row]) -> str:
    first = panel[0]
    context = ", ".join(filter(None, [first.command, first.shared_flags]))
    return f"{context}: {first.first_run} vs. {first.second_run}{'' if first.finished else ' (unfinished)'}"


def _verdict(panel: list[Row]) -> str:
    if not (apart := [row for row in panel if State[row.state.upper()] >= State.BITS_DIFFER]):
        if any(row.state == "not_compared" for row in panel):
            return "The same logits; tokens not compared"
        is_whole = panel[0].finished and all(row.state == "same" for row in panel)
        return "Identical in every logged bit" if is_whole else "The same in all that both hold"
    if panel[0].command != "generate":
        earliest = min(apart, key=lambda row: row.first)
        return f"First difference: {earliest.name}, at step {earliest.first:,}"
    forks = {row.name for row in apart if row.state == "tokens_differ"}
    requests = counted(len({row.name for row in panel}), "request")
    is_unknown = any(row.state in ("tokens_unknown", "not_compared") for row in panel)
    tokens = "not compared" if is_unknown else f"in {len(forks) or 'none'}"
    return f"Bits differ in {len({row.name for row in apart}):,} of {requests}, tokens {tokens}"


def _draw_grid(axes: Any, panel: list[Row], names: list[Any]) -> bool:
    """Returns whether cells are shared. No cell is too small to see, so one differing record shows."""
    start, stop = min(row.first for row in panel), max(row.last for row in panel) + 1
    wide, tall = -(-(stop - start) // _MOST_COLUMNS), -(-len(names) // _MOST_ROWS)
    grid = np.full((-(-len(names) // tall), -(-(stop - start) // wide)), _NOTHING)
    lanes = {name: index // tall for index, name in enumerate(names)}
    for row in panel:
        cells = grid[lanes[row.name], (row.first - start) // wide : (row.last - start) // wide + 1]
        np.maximum(cells, State[row.state.upper()], out=cells)
    thickness = tall * (0.8 if len(names) <= 2 * _MOST_NAMES else 1)
    for lane, cells in enumerate(grid):
        left, bottom = start - 0.5, (lane + 0.5) * tall - 0.5 - thickness / 2
        for state, alike in itertools.groupby(cells):
            width = wide * len(list(alike))
            if state != _NOTHING:
                axes.broken_barh([(left, width)], (bottom, thickness), linewidth=0, **_LOOKS[state][1])
            left += width
    margin = 0.01 * (stop - start)
    axes.set(xlim=(start - 0.5 - margin, left + margin), ylim=(len(grid) * tall - 0.3, -0.55))
    return wide > 1 or tall > 1


REQUESTS = Kind(
    "divergence",
    ("generate",),
    "Run twice, with two values of --batch_size and two workdirs: jaxfront generate --workdir=DIR",
    numbers,
    draw,
)
STEPS = Kind(
    "divergence_by_step",
    ("train", "cluster"),
    "Run jaxfront train or jaxfront cluster twice on one input, with two workdirs",
    numbers,
    draw,
)
