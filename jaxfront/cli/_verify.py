"""`jaxfront verify`."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxfront._run._job import Jobs
from jaxfront._run._outcome import Outcome
from jaxfront._run.launch._options import ProcessFlags
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags
from jaxfront.cli._command import Command
from jaxfront.cli._diff import outcome_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ProcessFlags, OutputFlags):
    data: str | None = option(
        None,
        Role.INVOCATION,
        "Where the run's data is now, if it has moved. The command's other flags that say where its input "
        "is or how to read it, such as --model and --encoding, are taken too. They are refused unless the "
        "same values come out.",
    )
    scratch: str | None = option(
        None,
        Role.INVOCATION,
        "Where the rerun's folder goes. Default: the temporary folder or, for processes that you start, "
        "beside the workdir. All processes must share it. It is kept if the rerun differs.",
    )
    devices: int | None = option(
        None,
        Role.INVOCATION,
        "Rerun on this many devices: cluster keeps its bits, and train differs by rounding. Default: as many "
        "as the run had.",
        lower_bound=1,
    )


def _parse(jobs: Jobs, arguments: Sequence[str]) -> tuple[Flags, list[str]]:
    """Also takes every job's input flags, as text. Their own job judges them, once it is known."""
    own = {field.name for field in dataclasses.fields(Flags)}
    inputs = {
        field.name: bool if _flags.plain_types(job.options)[field.name] is bool else str
        for job in jobs.values()
        for field in dataclasses.fields(job.options)
        if field.metadata["role"] is Role.INPUT and field.name not in own
    }
    return _flags.parse(_flags.combined(Flags, **inputs), arguments, has_positionals=True)


def _run(jobs: Jobs, flags: Flags, workdir: str) -> Outcome:
    from jaxfront._run._verify import Request, verify

    values = {name: getattr(flags, name) for name in _flags.with_role(flags, Role.INPUT)}
    given = {name: value for name, value in values.items() if value is not None}
    request = Request(flags, flags.data, given, flags.devices, flags.scratch or None)
    return outcome_of(
        verify(workdir, request, jobs), same="The rerun is identical", different="The rerun differs"
    )


def command(jobs: Jobs) -> Command:
    return Command(
        "verify",
        ("WORKDIR",),
        "Rerun a finished run from its stored flags, and compare the two bit for bit.",
        "jaxfront verify runs/train",
        Flags,
        functools.partial(_run, jobs),
        functools.partial(_parse, jobs),
    )
