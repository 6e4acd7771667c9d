"""`jaxfront verify`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxfront._errors import InputError
from jaxfront.cli import _collective, _plan, _replay
from jaxfront.cli._command import Command, Outcome, OutputFlags
from jaxfront.cli._diff import outcome_of
from jaxfront.runs._calculation import Calculation, is_calculation, rerun
from jaxfront.runs._flags import Role, option
from jaxfront.runs._launch_options import ProcessFlags

if TYPE_CHECKING:
    from jaxfront.determinism._diff import Comparison
    from jaxfront.runs._workdir import Workdir

# The calculations that repeat: their flags, the function that reads their input, and the data's flag.
_CALCULATIONS: dict[str, tuple[type, Callable[[Any], Calculation], str]] = {
    "replay": (_replay.Flags, _replay.calculation, "trace"),
    "collective fit": (_collective.FitFlags, _collective.fit_calculation, "data"),
    "plan": (_plan.Flags, _plan.calculation, "data"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ProcessFlags, OutputFlags):
    data: str | None = option(None, Role.INVOCATION, "Where the run's data is now, if it has moved.")
    scratch: str | None = option(
        None,
        Role.INVOCATION,
        "Where the rerun's folder goes. Default: the temporary folder or, for processes that you start, "
        "beside the workdir.",
    )
    devices: int | None = option(
        None, Role.INVOCATION, "Rerun on this many devices. Default: as many as the run had.", lower_bound=1
    )


def _recalculated(flags: Flags, workdir: "Workdir", command: str) -> "Comparison":
    kind, calculation, data_flag = _CALCULATIONS[command]
    if flags.devices is not None:
        raise InputError(f"{command} runs on one device. Leave --devices out.")
    workdir.finished_results()
    options: Any = workdir.stored_options(kind)
    if flags.data:
        options = dataclasses.replace(options, **{data_flag: flags.data})
    return rerun(calculation(options), workdir)


def _run(flags: Flags, path: str) -> Outcome:
    from jaxfront.runs._workdir import Workdir

    workdir = Workdir(path)
    if (command := workdir.description()["command"]) in _CALCULATIONS:
        comparison = _recalculated(flags, workdir, command)
    elif is_calculation(workdir):
        raise InputError(
            f"{workdir.path} holds a run of {command}, whose results are timings, which no rerun repeats. "
            "Measure again in another --workdir."
        )
    else:
        from jaxfront.runs._verify import verify

        comparison = verify(
            workdir, flags, data_path=flags.data, devices=flags.devices, scratch=flags.scratch or None
        )
    return outcome_of(comparison, same="The rerun is identical", different="The rerun differs")


COMMAND = Command(
    "verify",
    ("WORKDIR",),
    "Rerun a finished run from its stored flags, and compare the two bit for bit.",
    "jaxfront verify runs/train",
    Flags,
    _run,
)
