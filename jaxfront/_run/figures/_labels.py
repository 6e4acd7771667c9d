"""Names the runs that share a figure, by the flags in which they differ."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from pathlib import PurePath

from jaxfront._figures import style
from jaxfront._run.figures._figure import grouped
from jaxfront._run.figures._stored_run import StoredRun


def labels(
    runs: Sequence[StoredRun],
    ignored: Collection[str] = (),
    shown: Callable[[StoredRun], Hashable] = lambda run: None,
) -> dict[StoredRun, str]:
    """Tells runs apart by their flags, and else by their folders unless what is `shown` of them does.

    A run alone has "".
    """
    named = flag_labels(runs, ignored)
    for alike in grouped(runs, lambda run: (named[run], shown(run))):
        if len(alike) > 1:
            for run, folder in folder_labels(alike).items():
                named[run] = f"{named[run]} ({folder})" if named[run] else folder
    return named


def series_labels(runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    """Where runs outnumber the colours, those that differ only in their seeds share a label, and a look."""
    if len(runs) <= len(style.COLOURS):
        return labels(runs)
    seedless = flag_labels(runs, ["seed"])
    groups = grouped(runs, lambda run: (seedless[run], run.input_sha256, run.hardware))
    names = labels([group[0] for group in groups], ["seed"])
    named: dict[StoredRun, str] = {}
    for group in groups:
        noun = "seeds" if len({run.flags.get("seed") for run in group}) == len(group) else "runs"
        words = [names[group[0]], f"{len(group):,} {noun}" if len(group) > 1 else ""]
        named |= dict.fromkeys(group, ", ".join(filter(None, words)))
    return named


def differing(runs: Sequence[StoredRun], ignored: Collection[str] = ()) -> list[str]:
    """The flags that have several values. A run from before a flag existed has none."""
    names = dict.fromkeys(name for run in runs for name in run.flags if name not in ignored)
    return [name for name in names if len({repr(run.flags[name]) for run in runs if name in run.flags}) > 1]


def flag_labels(runs: Sequence[StoredRun], ignored: Collection[str] = ()) -> dict[StoredRun, str]:
    """Such as "dim=8, noinvariant". Runs with the same flags get the same."""
    words: dict[StoredRun, list[str]] = {run: [] for run in runs}
    for name in differing(runs, ignored):
        values = {run: run.flags[name] for run in runs if name in run.flags}
        short = _short_paths(value for value in values.values() if isinstance(value, str))
        for run, value in values.items():
            words[run].append(_flag_text(name, short.get(value, value) if isinstance(value, str) else value))
    # A file may have changed between two runs, which no flag shows.
    readers = [run for run in runs if run.has_steps]
    for same_file in grouped(readers, lambda run: (run.flags.get("data"), run.input_source)):
        if len({run.input_sha256 for run in same_file}) > 1:
            for run in same_file:
                words[run].append(f"data {run.input_sha256[:6]}")
    return {run: ", ".join(words[run]) for run in runs}


def folder_labels(runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    paths = {run: os.path.abspath(run.path) for run in runs}
    short = _short_paths(paths.values())
    return {run: short.get(path, path) for run, path in paths.items()}


def _flag_text(name: str, value: object) -> str:
    if isinstance(value, bool):
        return name if value else f"no{name}"
    return f"{name} unset" if value is None else f"{name}={value}"


def _short_paths(texts: Iterable[str]) -> dict[str, str]:
    """The fewest last parts that tell the absolute paths apart, so that no figure shows a home folder."""
    paths = {text: PurePath(text).parts for text in texts if text.startswith("/")}
    for count in range(1, max(map(len, paths.values()), default=0) + 1):
        ends = {path: str(PurePath(*parts[-count:])) for path, parts in paths.items()}
        if len(set(ends.values())) == len(ends):
            return ends
    return {}
