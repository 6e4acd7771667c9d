"""`jaxfront verify`."""

import dataclasses

from jaxfront.cli._command import Command, Outcome, OutputFlags
from jaxfront.cli._diff import outcome_of
from jaxfront.runs._flags import Role, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(OutputFlags):
    data: str | None = option(None, Role.INVOCATION, "Where the run's data is now, if it has moved.")


def _run(flags: Flags, workdir: str) -> Outcome:
    from jaxfront.runs._verify import verify
    from jaxfront.runs._workdir import Workdir

    comparison = verify(Workdir(workdir), data_path=flags.data)
    return outcome_of(comparison, same="The rerun is identical", different="The rerun differs")


COMMAND = Command(
    "verify",
    ("WORKDIR",),
    "Rerun a finished run from its stored flags, and compare the two bit for bit.",
    "jaxfront verify runs/train",
    Flags,
    _run,
)
