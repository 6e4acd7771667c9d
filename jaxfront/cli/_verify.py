"""`jaxfront verify`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxfront._core._errors import InputError
from jaxfront._jobs.cluster import _job as _cluster
from jaxfront._jobs.cost import _collective, _plan
from jaxfront._jobs.generate import _job as _generate
from jaxfront._jobs.replay import _job as _replay
from jaxfront._jobs.train import _job as _train
from jaxfront._run._calculation import Calculation, is_calculation, rerun, sha256_of
from jaxfront._run._command import Command, Outcome, OutputFlags
from jaxfront._run.launch._options import ProcessFlags
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Role, option
from jaxfront.cli._diff import outcome_of

if TYPE_CHECKING:
    from jaxfront._run.workdir._workdir import Workdir
    from jaxfront.determinism._diff._diff import Comparison

# The calculations that repeat: their flags, and the function that reads their input.
_CALCULATIONS: dict[str, tuple[type, Callable[[Any], Calculation]]] = {
    "replay": (_replay.Flags, _replay.calculation),
    "collective fit": (_collective.FitFlags, _collective.fit_calculation),
    "plan": (_plan.Flags, _plan.calculation),
}
_KINDS = (
    *(job.COMMAND.flags for job in (_train, _cluster, _generate)),
    *(kind for kind, _ in _CALCULATIONS.values()),
)
# What --data stands for, where the command has another name for it.
_DATA_FLAGS = {"replay": "trace", "generate": "prompts"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ProcessFlags, OutputFlags):
    data: str | None = option(
        None,
        Role.INVOCATION,
        "Where the run's data is now, if it has moved. The command's other flags that say where its input "
        "is or how to read it, such as --model and --encoding, are taken too.",
    )
    scratch: str | None = option(
        None,
        Role.INVOCATION,
        "Where the rerun's folder goes. Default: the temporary folder or, for processes that you start, "
        "beside the workdir.",
    )
    devices: int | None = option(
        None, Role.INVOCATION, "Rerun on this many devices. Default: as many as the run had.", lower_bound=1
    )


def _parse(arguments: Sequence[str]) -> tuple[Flags, list[str]]:
    """Also takes every command's input flags, as text. Their own command judges them, once it is known."""
    own, inputs = {field.name for field in dataclasses.fields(Flags)}, {}
    for kind in _KINDS:
        for field in dataclasses.fields(kind):
            if field.metadata["role"] is Role.INPUT and field.name not in own:
                inputs[field.name] = bool if _flags.plain_type(field) is bool else str
    fields = [(name, kind, option(None, Role.INPUT, name)) for name, kind in inputs.items()]
    both = dataclasses.make_dataclass("Both", fields, bases=(Flags,), frozen=True, kw_only=True)
    return _flags.parse(both, arguments, has_positionals=True)


def _input_flags(flags: Flags, command: str) -> dict[str, Any]:
    given = {name: getattr(flags, name) for name in _flags.with_role(flags, Role.INPUT)}
    if flags.data:
        given[_DATA_FLAGS.get(command, "data")] = flags.data
    return {name: value for name, value in given.items() if value is not None}


def _recalculated(flags: Flags, workdir: "Workdir", command: str) -> "Comparison":
    kind, calculation = _CALCULATIONS[command]
    input_flags = _input_flags(flags, command)
    if flags.devices is not None:
        if "devices" not in _flags.with_role(kind, Role.INPUT):
            raise InputError(f"{command} runs on one device. Leave --devices out.")
        input_flags["devices"] = flags.devices
    workdir.finished_results()
    if command == "collective fit":
        _check_profile(workdir)
    return rerun(calculation(workdir.stored_options(kind, input_flags)), workdir)


def _check_profile(workdir: "Workdir") -> None:
    """The results hold only a fit's errors, and the profile is what people use."""
    from jaxfront.cost import Profile

    path = workdir.path / "profile.json"
    if sha256_of(_collective.points_of(Profile.load(path))) != workdir.description()["input"]["sha256"]:
        raise InputError(f"{path} is not the profile that this run fitted. Use an intact copy.")


def _run(flags: Flags, path: str) -> Outcome:
    from jaxfront._run.workdir._workdir import Workdir

    workdir = Workdir(path)
    if (command := workdir.description()["command"]) in _CALCULATIONS:
        comparison = _recalculated(flags, workdir, command)
    elif is_calculation(workdir):
        raise InputError(
            f"{workdir.path} holds a run of {command}, whose results are timings, which no rerun repeats. "
            "Measure again in another --workdir."
        )
    else:
        from jaxfront._run._verify import verify

        comparison = verify(
            workdir,
            flags,
            input_flags=_input_flags(flags, command),
            devices=flags.devices,
            scratch=flags.scratch or None,
        )
    return outcome_of(comparison, same="The rerun is identical", different="The rerun differs")


COMMAND = Command(
    "verify",
    ("WORKDIR",),
    "Rerun a finished run from its stored flags, and compare the two bit for bit.",
    "jaxfront verify runs/train",
    Flags,
    _run,
    parse=_parse,
)
