"""`jaxfront sweep`."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._jobs.cluster import _job as _cluster
from jaxfront._jobs.cost import _collective, _plan
from jaxfront._jobs.generate import _job as _generate
from jaxfront._jobs.replay import _job as _replay
from jaxfront._jobs.train import _job as _train
from jaxfront._run._command import BAD_INPUT, FAILURE, Command, Outcome, OutputFlags
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Role, option
from jaxfront._run.sweep._points import Point, at_point, points_of, values_by_flag

if TYPE_CHECKING:
    from jaxfront._run.sweep._sweep import Row

# The commands that have a workdir, and the results that the summary shows.
_HEADLINES = {
    "train": ("auc", "recall", "cache_rows", "policy", "hit_rate", "mfu", "table_digest"),
    "cluster": ("inertia", "iterations", "wait_seconds", "digest"),
    "replay": ("cache_rows", "policy", "hit_rate", "optimal_hit_rate"),
    "collective measure": ("interpolation_error", "extrapolation_error"),
    "collective fit": ("interpolation_error", "extrapolation_error"),
    "plan": ("devices", "mfu.low", "mfu.high", "memory.fits"),
    "generate": ("new_tokens", "decode_tokens_per_second", "digest"),
}
_COMMANDS = {
    command.name: command
    for command in (
        *(module.COMMAND for module in (_train, _cluster, _replay, _plan, _generate)),
        *_collective.COMMANDS,
    )
}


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

    command: Command
    points: list[Point]
    order: list[str]


def _parse(arguments: Sequence[str]) -> tuple[Flags, list[_Request]]:
    name = next((name for name in _HEADLINES if name.split() == list(arguments[: len(name.split())])), None)
    if name is None:
        raise InputError(f"sweep needs a command before any flag. Give one of {', '.join(_HEADLINES)}.")
    command = _COMMANDS[name]
    both = dataclasses.make_dataclass("Both", [], bases=(Flags, command.flags), frozen=True, kw_only=True)
    values = values_by_flag(both, _flags.expand(both, arguments[len(name.split()) :]))
    own = {field.name: values.pop(field.name, []) for field in dataclasses.fields(Flags)}
    flags = _flags.parse(Flags, [text for texts in own.values() for text in texts])[0]
    together = [group for text in own["together"] if (group := text.partition("=")[2])]
    return flags, [_Request(command, points_of(command.flags, values, together), list(values))]


def _check(command: Command, point: Point) -> None:
    try:
        if any(getattr(point.options, name, None) for name in ("coordinator", "process_id")):
            raise InputError("A point of a sweep is one process. Leave --coordinator and --process_id out.")
        for name, value in _flags.stored(point.options).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"--{name} is {value}. Give a finite number.")
        command.check(point.options)
    except InputError as error:
        raise at_point(point.swept, error) from error


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _summary(command: str, rows: Sequence["Row"], flags: Flags) -> list[str]:
    from jaxfront._run.sweep._index import TABLE
    from jaxfront._run.sweep._sweep import scalars

    shown = _HEADLINES[command] if any(row.results for row in rows) else ()
    table = [("workdir", "state", *shown)]
    for row in rows:
        results = scalars(row.results or {})
        table.append((Path(row.workdir).name, row.state, *(_cell(results.get(name)) for name in shown)))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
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
    command, points, order = request
    if len(points) > 1 and getattr(points[0].options, "out", None):
        raise InputError("Each point would overwrite --out. Leave it out, since each workdir has a profile.")
    for point in points:
        _check(command, point)

    from jaxfront._run.sweep._sweep import sweep

    rows = sweep(command.name, points, order, Path(flags.workdir), dry_run=flags.dry_run)
    results = {"command": command.name, "workdir": flags.workdir, "points": [row._asdict() for row in rows]}
    failures = {row.exit_status for row in rows if row.exit_status}
    status = (BAD_INPUT if failures == {BAD_INPUT} else FAILURE) if failures else 0
    return Outcome(results, _summary(command.name, rows, flags), status)


COMMAND = Command(
    "sweep",
    ("COMMAND",),
    "Run a command for each combination of the flags that are given more than once, in a workdir each.",
    "jaxfront sweep train --workdir=runs/sweep --dim=32 --dim=64 --seed=0 --seed=1",
    Flags,
    _run,
    parse=_parse,
)
