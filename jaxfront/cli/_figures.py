"""`jaxfront figures`."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._figures import COLUMN_INCHES
from jaxfront._run._job import Jobs
from jaxfront._run._outcome import BAD_INPUT, Outcome
from jaxfront._run._progress import say
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags
from jaxfront.cli._command import Command

if TYPE_CHECKING:
    from jaxfront._run.figures._draw import Report

_NARROWEST, _WIDEST = 3, 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(OutputFlags):
    out: str = option(
        "figures", Role.INVOCATION, "The folder to draw into. A figure replaces the one of its name."
    )
    width: float = option(
        COLUMN_INCHES,
        Role.INVOCATION,
        f"Of your paper's column, from {_NARROWEST} to {_WIDEST} inches: MLSys and ICML 3.25, ACM and USENIX "
        "3.33, IEEE 3.5.",
    )
    partial: bool = option(
        False, Role.INVOCATION, "Draw without the runs that are damaged or unfinished, instead of refusing."
    )


def _summary(report: "Report", out: str) -> list[str]:
    count = len(report.workdirs)
    kept = ", ".join(dict.fromkeys(Path(file).stem for file in report.kept))
    sections = {
        "Read": [f"{count:,} workdir{'' if count == 1 else 's'}"],
        "Unread": list(report.unreadable.values()),
        "Drew": [f"{Path(out, name)}.{{{','.join(files)}}}" for name, files in report.figures.items()]
        or ["nothing"],
        "Lacking": [f"{name}: {line}" for name, lines in report.incomplete.items() for line in lines],
        "Skipped": [f"{name}: {line}" for name, lines in report.skipped.items() for line in lines],
        "Kept": [f"from earlier drawings: {kept}"] if kept else [],
        "Removed": report.removed,
    }
    return [
        f"{'' if index else heading:<10}{line}"
        for heading, lines in sections.items()
        for index, line in enumerate(lines)
    ]


def _run(jobs: Jobs, flags: Flags, *workdirs: str) -> Outcome:
    if not flags.out:
        raise InputError("--out is empty. Give a folder.")
    if not _NARROWEST <= flags.width <= _WIDEST:
        raise InputError(f"--width is {flags.width}. Give inches, from {_NARROWEST} to {_WIDEST}.")

    from jaxfront._run.figures._draw import draw_figures

    report = draw_figures(
        workdirs, Path(flags.out), list(jobs.values()), inches=flags.width, partial=flags.partial
    )
    if not report.figures:
        say("jaxfront: These workdirs allow no figure.")
    status = 0 if report.figures else BAD_INPUT
    return Outcome({"out": flags.out, **report._asdict()}, _summary(report, flags.out), status)


def command(jobs: Jobs) -> Command:
    return Command(
        "figures",
        ("WORKDIR...",),
        "Draw every figure that some workdirs allow, as PDF and PNG, with its numbers as CSV.",
        "jaxfront figures runs/train runs/sweep --out=paper/figures",
        Flags,
        functools.partial(_run, jobs),
        notes="The exit status is 2 also if the workdirs allow no figure.",
    )
