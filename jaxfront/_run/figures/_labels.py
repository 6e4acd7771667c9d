"""Names the runs that share a figure, by the flags in which they differ."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import Any

from jaxfront._figures._style import COLOURS
from jaxfront._run.figures._run import Run


def differing(runs: Sequence[Run], ignored: Collection[str] = ()) -> list[str]:
    """The flags that have several values. A run from before a flag existed has none."""
    names = dict.fromkeys(name for run in runs for name in run.flags if name not in ignored)
    return [name for name in names if len({repr(run.flags[name]) for run in runs if name in run.flags}) > 1]


def flag_labels(runs: Sequence[Run], ignored: Collection[str] = ()) -> dict[Run, str]:
    words: dict[Run, list[str]] = {run: [] for run in runs}
    for name in differing(runs, ignored):
        holders = [run for run in runs if name in run.flags]
        for run, value in zip(holders, _short([run.flags[name] for run in holders]), strict=True):
            words[run].append(_flag_text(name, value))
    # A file may have changed between two runs, which no flag shows.
    trained = [run for run in runs if run.command == "train"]
    for readers in grouped(trained, lambda run: (run.flags.get("data"), run.input["source"])):
        if len({run.input["sha256"] for run in readers}) > 1:
            for run in readers:
                words[run].append(f"data {run.input['sha256'][:6]}")
    return {run: ", ".join(words[run]) for run in runs}


def labels(
    runs: Sequence[Run], ignored: Collection[str] = (), shown: Callable[[Run], Any] = lambda run: None
) -> dict[Run, str]:
    """Tells runs apart by their flags, and else by their folders unless what is `shown` of them does.

    One alone has "".
    """
    named = flag_labels(runs, ignored)
    for twins in grouped(runs, lambda run: (named[run], shown(run))):
        if len(twins) > 1:
            for run, folder in folders(twins).items():
                named[run] = f"{named[run]} ({folder})" if named[run] else folder
    return named


def series_labels(runs: Sequence[Run]) -> dict[Run, str]:
    """Where runs outnumber the colours, those that differ only in their seeds share a label, and a look."""
    if len(runs) <= len(COLOURS):
        return labels(runs)
    seedless = flag_labels(runs, ["seed"])
    groups = grouped(runs, lambda run: (seedless[run], run.input["sha256"], run.hardware))
    names = labels([group[0] for group in groups], ["seed"])
    named: dict[Run, str] = {}
    for group in groups:
        noun = "seeds" if len({run.flags.get("seed") for run in group}) == len(group) else "runs"
        words = [names[group[0]], f"{len(group):,} {noun}" if len(group) > 1 else ""]
        named |= dict.fromkeys(group, ", ".join(filter(None, words)))
    return named


def folders(runs: Sequence[Run]) -> dict[Run, str]:
    return dict(zip(runs, _short([os.path.abspath(run.workdir.path) for run in runs]), strict=True))


def _flag_text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return name if value else f"no{name}"
    return f"{name} unset" if value is None else f"{name}={value}"


def grouped(items: Any, key: Any) -> list[list[Any]]:
    """The items that share a key, in the order in which each key first comes."""
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _short(values: list[Any]) -> list[Any]:
    """Cuts paths to the fewest last parts that tell them apart, so that no figure shows a home folder."""
    paths = {value: PurePath(value).parts for value in values if isinstance(value, str) and value[:1] == "/"}
    for count in range(1, max(map(len, paths.values()), default=0) + 1):
        ends = {path: str(PurePath(*parts[-count:])) for path, parts in paths.items()}
        if len(set(ends.values())) == len(ends):
            return [ends.get(value, value) if isinstance(value, str) else value for value in values]
    return values
