"""Draws every figure that some workdirs allow."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._figures._folder import replace_figures
from jaxfront._figures._page import Page, encoded
from jaxfront._figures._style import COLUMN_INCHES, styled
from jaxfront._io.store._csv_output import write_csv
from jaxfront._jobs.cluster.figures import _speed as _kmeans_speed
from jaxfront._jobs.cluster.figures import _timeline as _kmeans_timeline
from jaxfront._jobs.cost.figures import _collectives, _planned_mfu
from jaxfront._jobs.replay import _figure as _hit_rate
from jaxfront._jobs.train.figures import _roofline, _training
from jaxfront._run.figures import _divergence
from jaxfront._run.figures._kind import Kind, Omissions
from jaxfront._run.figures._run import Run, find_workdirs

KINDS = (
    _hit_rate.KIND,
    _kmeans_timeline.KIND,
    _kmeans_speed.KIND,
    _collectives.KIND,
    _training.KIND,
    _roofline.KIND,
    _planned_mfu.KIND,
    _divergence.REQUESTS,
    _divergence.STEPS,
)


class Report(NamedTuple):
    """Reasons are lines that end with a remedy.

    Attributes:
        workdirs: those that were read.
        unreadable: the reason for each of the others.
        figures: each drawn figure's files, by suffix.
        faults: the reason for each run that a figure lacks because it is damaged or unfinished.
        skipped: the reasons for each kind of figure that was not drawn.
        incomplete: what is missing from each kind that was.
        kept: the files of other figures that were drawn in the folder before.
        removed: the further pages that a figure had before, and has no longer.
    """

    workdirs: list[str]
    unreadable: dict[str, str]
    figures: dict[str, dict[str, str]]
    faults: list[str]
    skipped: dict[str, list[str]]
    incomplete: dict[str, list[str]]
    kept: list[str]
    removed: list[str]


def draw_figures(
    paths: Sequence[str], out: Path, *, inches: float = COLUMN_INCHES, partial: bool = False
) -> Report:
    """Nothing is written until all are drawn, nor without a run that belongs in one, unless `partial`."""
    report, runs = Report([], {}, {}, [], {}, {}, [], []), []
    files: dict[str, bytes] = {}
    for path in find_workdirs(paths):
        try:
            runs.append(Run.read(path))
            report.workdirs.append(str(path))
        except InputError as error:
            report.unreadable[str(path)] = str(error)
    if not runs:
        raise InputError(next(iter(report.unreadable.values())))
    faults, numbers = list(report.unreadable.values()), []
    for kind in KINDS:
        omissions = Omissions()
        tables = list(kind.numbers([run for run in runs if run.command in kind.commands], omissions))
        numbers.append((kind, tables, omissions))
        faults += omissions.faults
    report.faults.extend(dict.fromkeys(faults))
    if faults and not partial:
        first = f"The first of {len(report.faults):,} faults: " if len(report.faults) > 1 else ""
        raise InputError(
            f"Nothing was drawn, since the figures would lack a run. {spell('partial', True)} draws the "
            f"rest. {first}{faults[0]}"
        )
    for kind, tables, omissions in numbers:
        stems = [kind.name + kind.suffix(rows) for rows in tables]
        for index, (stem, rows) in enumerate(zip(stems, tables, strict=True)):
            name = f"{stem}_{earlier + 1}" if (earlier := stems[:index].count(stem)) else stem
            contents = _contents(kind, name, rows, inches)
            files |= {f"{name}.{suffix}": content for suffix, content in contents.items()}
            report.figures[name] = {suffix: str(out / f"{name}.{suffix}") for suffix in contents}
        if not tables:
            report.skipped[kind.name] = omissions.lines or [kind.remedy]
        elif omissions.lines:
            report.incomplete[kind.name] = omissions.lines
    earlier_files = replace_figures(out, report.figures, files)
    report.kept.extend(str(out / name) for name in earlier_files.kept)
    report.removed.extend(str(out / name) for name in earlier_files.removed)
    return report


def _encodable(column: Sequence[Any]) -> Sequence[Any]:
    """The name of a file or a folder may hold bytes that are not UTF-8."""
    texts = {cell for cell in set(column) if isinstance(cell, str) and not cell.isascii()}
    escaped = {text: text.encode(errors="backslashreplace").decode() for text in texts}
    return [escaped.get(cell, cell) for cell in column] if escaped else column


def _contents(kind: Kind, name: str, rows: list[Any], inches: float) -> dict[str, bytes]:
    with styled():
        page = Page(inches)
        kind.draw(page, rows)
        contents = encoded(page.laid_out(), name)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, name)
        columns = zip(rows[0]._fields, zip(*rows, strict=True), strict=True)
        write_csv(table, {heading: _encodable(column) for heading, column in columns})
        return contents | {"csv": table.read_bytes()}
