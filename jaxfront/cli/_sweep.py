"""`jaxfront sweep`."""

import dataclasses
import functools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._run._job import AnyJob, Jobs
from jaxfront._run._outcome import BAD_INPUT, FAILURE, Outcome, scalars
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags
from jaxfront._run.sweep._points import Point, check_points, points_of, values_by_flag
from jaxfront.cli._command import Command, aligned

if TYPE_CHECKING:
    from jaxfront._run.sweep._sweep import Row

_DEFAULT_COLUMNS = 4
_NOTES = """\
COMMAND takes its own flags, and is one of:
  {commands}

Commas mean nothing to the sweep: --k=256 --k=256,256 makes the points k=256 and k=256_256. Values
add up within one flagfile, or on the command line. A later source replaces them, so several
flagfiles are layers, and not points.

All points' flags are checked first. Files, devices and models are opened when their point runs.

A finished point is skipped, unless a flag such as --steps has grown, or an input file has been
written, added, renamed or removed. Its command then goes on, or refuses other data. Plans, measured
collectives and a model from Hugging Face are checked on every sweep.

An unswept flag that decides the results may not change between sweeps, unless it may grow, or says
where the data is or how to read it. sweep.csv and the figures' labels then show it.

A second sweep on the folder is refused while one runs. After kill -9 of the sweep alone, its
running point goes on to its end.

A failed point stops no other. The exit status is then 2 if all failures were bad input, or else 3.
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(OutputFlags):
    workdir: str = option(
        "runs/sweep",
        Role.INVOCATION,
        "The folder of the points' workdirs. The same command again resumes the sweep, and new values add "
        "to it.",
    )
    together: str | None = option(
        None,
        Role.INVOCATION,
        "Flags whose values are paired instead of combined, such as batch_size,learning_rate. Repeat it for "
        "several groups.",
    )
    dry_run: bool = option(False, Role.INVOCATION, "Check the flags and list the points, but run none.")


class _Request(NamedTuple):
    """`order` is that in which the flags were given."""

    job: AnyJob
    points: list[Point]
    order: list[str]


def _sweepable(jobs: Jobs) -> list[str]:
    return [name for name, job in jobs.items() if hasattr(job.options, "workdir")]


def _parse(jobs: Jobs, arguments: Sequence[str]) -> tuple[Flags, list[_Request]]:
    names = _sweepable(jobs)
    name = next((name for name in names if name.split() == list(arguments[: len(name.split())])), None)
    if name is None:
        raise InputError(f"sweep needs a command before any flag. Give one of {', '.join(names)}.")
    job = jobs[name]
    both = _flags.combined(Flags, job.options)
    values = values_by_flag(both, _flags.expand(both, arguments[len(name.split()) :]))
    own = {field.name: values.pop(field.name, []) for field in dataclasses.fields(Flags)}
    flags = _flags.parse(Flags, [text for texts in own.values() for text in texts])[0]
    together = [group for text in own["together"] if (group := text.partition("=")[2])]
    return flags, [_Request(job, points_of(job.options, values, together), list(values))]


def _cell(value: Json) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _table(job: AnyJob, rows: Sequence["Row"]) -> list[str]:
    results = [scalars(row.results or {}) for row in rows]
    first = next(filter(None, results), {})
    shown = (job.headline or list(first)[:_DEFAULT_COLUMNS]) if first else ()
    cells = [
        (Path(row.workdir).name, row.state, *(_cell(values.get(name)) for name in shown))
        for row, values in zip(rows, results, strict=True)
    ]
    return aligned([("workdir", "state", *shown), *cells])


def _summary(job: AnyJob, rows: Sequence["Row"], flags: Flags) -> list[str]:
    from jaxfront._run.sweep._index import TABLE

    lines = _table(job, rows)
    finished, failed = (sum(row.state == state for row in rows) for state in ("finished", "failed"))
    lines += ["", f"{finished:,} of {len(rows):,} points finished, in {flags.workdir}."]
    if failed:
        lines.append(f"{failed:,} failed, for the reasons above. The same command tries them again.")
    if flags.dry_run:
        lines.append("Nothing was run or written.")
    elif finished:
        lines.append(f"The results are in {Path(flags.workdir, TABLE)}.")
        lines.append(f"To draw them: jaxfront figures {shlex.quote(flags.workdir)}")
    return lines


def _run(flags: Flags, request: _Request) -> Outcome:
    if not flags.workdir:
        raise InputError("--workdir is empty. Give a folder.")
    job, points, order = request
    check_points(job, points)

    from jaxfront._run.sweep._sweep import sweep

    rows = sweep(job, points, order, Path(flags.workdir), dry_run=flags.dry_run)
    results = {"command": job.name, "workdir": flags.workdir, "points": [row._asdict() for row in rows]}
    failures = {row.exit_status for row in rows if row.exit_status}
    status = (BAD_INPUT if failures == {BAD_INPUT} else FAILURE) if failures else 0
    return Outcome(results, _summary(job, rows, flags), status)


def command(jobs: Jobs) -> Command:
    return Command(
        "sweep",
        ("COMMAND",),
        "Run a command for each combination of the flags that are given more than once, in a workdir each.",
        "jaxfront sweep train --workdir=runs/sweep --dim=32 --dim=64 --seed=0 --seed=1",
        Flags,
        _run,
        functools.partial(_parse, jobs),
        notes=_NOTES.format(commands=", ".join(_sweepable(jobs))),
    )
