"""Picks a command, and turns its outcome or its error into output and an exit status."""

import io
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

from jaxfront._core._errors import InputError
from jaxfront._core._printable import printable
from jaxfront._core._spelling import spelling
from jaxfront._io.store._atomic import writing_to
from jaxfront._jobs._registry import JOBS
from jaxfront._run._job import AnyJob, Jobs
from jaxfront._run._outcome import BAD_INPUT, FAILURE, INTERRUPTED
from jaxfront._run._progress import is_quiet, say
from jaxfront._run.options import _flags
from jaxfront._version import __version__
from jaxfront.cli import _diff, _doctor, _figures, _sweep, _verify
from jaxfront.cli._command import Command, job_command
from jaxfront.cli._xla_flags import ask_for_repeatable_gpu_ops

_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}


def commands_for(jobs: Jobs) -> dict[str, Command]:
    """By name: one for each job, and those that work on their runs."""
    commands = [job_command(job, jobs) for job in jobs.values()]
    commands += [module.command(jobs) for module in (_sweep, _verify, _diff, _figures)]
    return {command.name: command for command in (*commands, _doctor.COMMAND)}


COMMANDS = commands_for(JOBS)


def _overview(names: Sequence[str]) -> str:
    width = max(map(len, names))
    commands = "\n".join(f"  {name:<{width}}  {COMMANDS[name].purpose}" for name in names)
    return (
        f"Usage: jaxfront COMMAND [FLAGS]\n\n{commands}\n\n"
        "See jaxfront COMMAND --help. jaxfront --version prints the version.\n"
        "Exit status: 0 done, 1 the runs differ or a check failed, 2 bad input, 3 an internal failure or "
        "the machine's,\n130 interrupted."
    )


def _help(command: Command, usage: str) -> str:
    return (
        f"Usage: {usage}\n\n{command.purpose}\n\nExample:\n  {command.example}\n\nFlags:\n"
        f"{_flags.describe(command.flags)}\n  {'--flagfile':<19} Read flags from a file, one to a line.\n\n"
        f"{command.notes}"
    ).rstrip()


def _show(lines: list[str]) -> None:
    """A reader that has left, as `head` does, changes no exit status."""
    try:
        with writing_to(Path("/dev/stdout")):
            print("\n".join(map(printable, lines)), flush=True)
    except OSError as error:  # Python flushes once more as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def _run(arguments: Sequence[str]) -> int:
    if list(arguments) == ["--version"]:
        _show([f"jaxfront {__version__}"])
        return 0
    family = [name for name in COMMANDS if arguments and name.startswith(f"{arguments[0]} ")]
    names = family or list(COMMANDS)
    words = 2 if family else 1  # In the command's name
    if len(arguments) < words or arguments[words - 1] in {*_HELP_FLAGS, "help"}:
        lines = _overview(names).splitlines()
        if len(arguments) >= words:
            _show(lines)
            return 0
        for line in lines:
            say(line)
        return BAD_INPUT
    if (name := " ".join(arguments[:words])) not in COMMANDS:
        raise InputError(f"{name!r} is not a command. Start with one of {', '.join(names)}.")
    return _execute(COMMANDS[name], f"jaxfront {name}", arguments[words:])


def _execute(command: Command, program: str, arguments: Sequence[str]) -> int:
    usage = " ".join([program, *command.arguments, "[FLAGS]"])
    if _HELP_FLAGS.intersection(arguments):
        _show(_help(command, usage).splitlines())
        return 0
    if command.parse:
        flags, positional = command.parse(arguments)
    else:
        flags, positional = _flags.parse(command.flags, arguments, has_positionals=bool(command.arguments))
    surplus = len(positional) - len(command.arguments)
    takes_more = any(argument.endswith("...") for argument in command.arguments)
    if surplus < 0 or (surplus and not takes_more):
        wanted = " and ".join(command.arguments) or "only flags"
        raise InputError(f"{command.name} takes {wanted}, and got {positional}. Usage: {usage}")
    ask_for_repeatable_gpu_ops()
    outcome = command.run(flags, *positional)
    if not is_quiet():
        _show([json.dumps(outcome.results, allow_nan=False)] if flags.json else outcome.summary)
    return outcome.status


def main(arguments: Sequence[str] | None = None) -> int:
    status = _status(lambda: _run(sys.argv[1:] if arguments is None else arguments))
    if launch := _launch():
        launch.leave(status, is_crash=status > BAD_INPUT)
    return status


def run_alone(command: Command, program: str) -> int:
    """The `main` of a script that behaves as a command does. `program` is how it is started."""
    return _status(lambda: _execute(command, program, sys.argv[1:]))


def run_script(job: AnyJob) -> int:
    """The `main` of a job outside the package, which has a `script`."""
    return run_alone(job_command(job, JOBS), job.script or job.name)


def _launch() -> ModuleType | None:
    """The module that joins processes, if the command used it. Importing it would import JAX."""
    return sys.modules.get("jaxfront._run.launch._launch")


def _status(work: Callable[[], int]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An item's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), spelling(_flags.as_flag):
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", always=True)
        try:
            return work()
        except InputError as error:
            say(f"jaxfront: {error}", always=True)
            return BAD_INPUT
        except KeyboardInterrupt:
            say("jaxfront: Interrupted. The same command resumes a run from its last checkpoint.")
            return INTERRUPTED
        except (OSError, MemoryError) as error:
            say(f"jaxfront: {str(error) or 'Out of memory'}", always=True)
            return BAD_INPUT if isinstance(error, PermissionError) else FAILURE
        except Exception:
            # The margin keeps a name with a line break from passing for a line of ours.
            for line in traceback.format_exc().rstrip("\n").split("\n"):
                say(f"| {line}", always=True)
            if (launch := _launch()) and launch.has_joined():
                say(
                    "jaxfront: The job has stopped, through this process or the loss of another. The same "
                    "commands resume it from its last checkpoint.",
                    always=True,
                )
            return FAILURE
