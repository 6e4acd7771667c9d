"""Draws every figure that some workdirs allow."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._figures import COLUMN_INCHES, render, replace_figures
from jaxfront._run._job import AnyJob
from jaxfront._run.figures._figure import Figure, Omissions
from jaxfront._run.figures._find import find_workdirs, read_run
from jaxfront._run.figures._stored_run import StoredRun


class Report(NamedTuple):
    """What was drawn, and what was not. Reasons are lines that end with a remedy.

    Attributes:
        workdirs: Those that were read.
        unreadable: The reason for each of the others.
        figures: Each drawn figure's files, by suffix.
        faults: The reason for each run that a figure lacks because it is damaged or unfinished.
        skipped: The reasons for each figure that was not drawn.
        incomplete: What is missing from each that was.
        kept: The files of other figures that were drawn in the folder before.
        removed: The further pages that a figure had before, and has no longer.
    """

    workdirs: list[str]
    unreadable: dict[str, str]
    figures: dict[str, dict[str, str]]
    faults: list[str]
    skipped: dict[str, list[str]]
    incomplete: dict[str, list[str]]
    kept: list[str]
    removed: list[str]


class _Tabulated(NamedTuple):
    """A figure's rows, by the name of each page."""

    figure: Figure[Any]
    pages: dict[str, list[NamedTuple]]
    omissions: Omissions
    remedy: str


def draw_figures(
    paths: Sequence[str],
    out: Path,
    jobs: Sequence[AnyJob],
    *,
    inches: float = COLUMN_INCHES,
    partial: bool = False,
) -> Report:
    """Draws the figures of `jobs` from the workdirs under `paths`.

    Nothing is written until all are drawn, nor without a run that belongs in one, unless `partial`.
    """
    runs, unreadable = _read_runs(paths, jobs)
    tables = [_tabulate(figure, commands, runs) for figure, commands in figures_of(jobs).items()]
    faults = [*unreadable.values(), *(fault for table in tables for fault in table.omissions.faults)]
    faults = list(dict.fromkeys(faults))
    if faults and not partial:
        first = f"The first of {len(faults):,} faults: " if len(faults) > 1 else ""
        raise InputError(
            f"Nothing was drawn, since the figures would lack a run. {spell('partial', True)} draws the "
            f"rest. {first}{faults[0]}"
        )

    drawn = {
        name: render(name, rows, table.figure.draw, inches)
        for table in tables
        for name, rows in table.pages.items()
    }
    files = {f"{name}.{suffix}": content for name in drawn for suffix, content in drawn[name].items()}
    kept, removed = replace_figures(out, drawn, files)
    return Report(
        workdirs=[str(run.path) for run in runs],
        unreadable=unreadable,
        figures={name: {suffix: str(out / f"{name}.{suffix}") for suffix in drawn[name]} for name in drawn},
        faults=faults,
        skipped={one.figure.name: one.omissions.lines or [one.remedy] for one in tables if not one.pages},
        incomplete={
            one.figure.name: one.omissions.lines for one in tables if one.pages and one.omissions.lines
        },
        kept=[str(out / name) for name in kept],
        removed=[str(out / name) for name in removed],
    )


def figures_of(jobs: Sequence[AnyJob]) -> dict[Figure[Any], Sequence[str]]:
    """Each figure once, with the commands whose runs it reads."""
    listed_by = collections.defaultdict(list)
    for job in jobs:
        for figure in job.figures():
            listed_by[figure].append(job.name)
    return {figure: figure.commands or names for figure, names in listed_by.items()}


def _read_runs(paths: Sequence[str], jobs: Sequence[AnyJob]) -> tuple[list[StoredRun], dict[str, str]]:
    """The runs, and the reason for each workdir that cannot be read."""
    runs = []
    unreadable = {}
    for path in find_workdirs(paths):
        try:
            runs.append(read_run(path, jobs))
        except InputError as error:
            unreadable[str(path)] = str(error)
    if not runs:
        raise InputError(next(iter(unreadable.values())))
    return runs, unreadable


def _tabulate(figure: Figure[Any], commands: Sequence[str], runs: list[StoredRun]) -> _Tabulated:
    omissions = Omissions()
    pages = {}
    counts: collections.Counter[str] = collections.Counter()
    for rows in figure.tabulate([run for run in runs if run.command in commands], omissions):
        stem = figure.name + figure.suffix(rows)
        counts[stem] += 1
        pages[stem if counts[stem] == 1 else f"{stem}_{counts[stem]}"] = rows
    remedy = figure.remedy.replace("{command}", " or ".join(f"jaxfront {command}" for command in commands))
    return _Tabulated(figure, pages, omissions, remedy)
