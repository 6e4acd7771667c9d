"""Runs without steps, such as a replay or a plan: how a workdir keeps them, and how two are compared."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._printable import printable
from jaxfront._io.store._atomic import atomic_write
from jaxfront._run._progress import say

if TYPE_CHECKING:
    from jaxfront._run.workdir._workdir import Workdir
    from jaxfront.determinism._diff._diff import Comparison

Results = dict[str, Any]

_COMMANDS = ("replay", "plan", "collective fit", "collective measure", "kmeans_speed")
ALWAYS_ASKED = ("plan", "collective measure")
"""The commands whose stored results may be stale though their flags and files are the same."""
ORIGINAL_INPUT = "Give the original with --data, and any flags that say how the run read it."
_SUMMARY = "summary.txt"
# Results that say where a file was, which may have moved since, and those that only comment on the others.
_UNCOMPARED = ("trace", "origin", "caveats", "fits")


class Findings(NamedTuple):
    """`writers` has a function of the path for each of the calculation's `files`."""

    results: Results
    summary: list[str]
    writers: Mapping[str, Callable[[Path], None]] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Calculation:
    """A command whose input has been read.

    Attributes:
        options: Its flags as they are stored: with paths that hold in any folder.
        source: Where the input came from, in a line.
        sha256: Gives the checksum of the input's content, which only a workdir needs.
        files: The names of what it leaves in a workdir, besides results and summary.
        is_complete: Whether stored results hold all that can be had now. If not, it runs again.
        runs_user_code: Whether it depends on what no checksum covers. If so, stored results count only
            if a new run gives them too.
        conditions: How the names start of those facts of the environment that change its timings.
    """

    command: str
    options: Any
    source: str
    sha256: Callable[[], str]
    run: Callable[[], Findings]
    files: tuple[str, ...] = ()
    is_complete: Callable[[Results], bool] = lambda results: True
    runs_user_code: bool = False
    conditions: tuple[str, ...] = ()


def sha256_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def calculate(calculation: Calculation, path: str | None) -> Findings:
    """With a `path`, the findings are kept in that workdir, or come from it if they are there already."""
    if path is None:
        return calculation.run()

    from jaxfront._run.workdir._workdir import Workdir

    workdir, input = Workdir(path), {"source": calculation.source, "sha256": calculation.sha256()}
    summary = workdir.path / _SUMMARY
    files = [summary, *(workdir.path / name for name in calculation.files)]
    with workdir.claim(calculation.command, calculation.options, input, files):
        results = workdir.stored_results()
        if workdir.environment.exists():
            _check_conditions(calculation, workdir)
        if results is not None and calculation.is_complete(results) and all(file.exists() for file in files):
            if calculation.runs_user_code:
                _check_current(results, calculation.run().results, workdir)
            say(f"The run in {workdir.path} is finished. These are its stored results.")
            lines = summary.read_bytes().decode(errors="replace").removesuffix("\n").split("\n")
        else:
            # First, so that flags which the work refuses do not take the folder.
            results, lines, writers = calculation.run()
            workdir.begin(calculation.command, calculation.options, input, _environment(calculation))
            for name in calculation.files:
                writers[name](workdir.path / name)
            with atomic_write(summary) as file:
                file.writelines(f"{printable(line)}\n".encode() for line in lines)
            workdir.write_results(results)
    return Findings({**results, "workdir": path}, lines)


def _environment(calculation: Calculation) -> dict[str, Any]:
    """With the variables that are among its conditions. Those for logging change no timing."""
    from jaxfront.determinism._log._environment import describe_environment

    names = (name for name in os.environ if name.startswith(calculation.conditions) and "DEBUG" not in name)
    return describe_environment() | {name: os.environ[name] for name in sorted(names)}


def _check_conditions(calculation: Calculation, workdir: "Workdir") -> None:
    if not calculation.conditions:
        return
    description = workdir.description()
    was, now = description["environment"], _environment(calculation)
    for name in was if description["first_version"] == 1 else was | now:  # Version 1 recorded fewer.
        if name.startswith(calculation.conditions) and was.get(name) != now.get(name):
            raise InputError(
                f"{workdir.path} holds timings from when {name} was {was.get(name)!r}, and it is "
                f"{now.get(name)!r}. Give another --workdir."
            )


def _check_current(stored: Results, new: Results, workdir: "Workdir") -> None:
    if difference := _compared((stored, {}), (new, {})).first:
        raise InputError(
            f"{workdir.path} holds results that no longer hold, as the code has changed, or something that "
            f"it imports or reads: {difference.reason}. Give another --workdir."
        )


def is_calculation(workdir: "Workdir") -> bool:
    """False also for what is no workdir, or a damaged one."""
    try:
        return workdir.description()["command"] in _COMMANDS
    except InputError:
        return False


def rerun(calculation: Calculation, workdir: "Workdir") -> "Comparison":
    """Compares a finished run with its calculation, made anew. Writes nothing."""
    from jaxfront.determinism._log._environment import describe_environment

    remedy = (
        "Give the originals with --function and --data." if calculation.command == "plan" else ORIGINAL_INPUT
    )
    workdir.check_input(calculation.source, calculation.sha256(), remedy)
    return _compared(_finished(workdir), (calculation.run().results, describe_environment()))


def compare(a: "Workdir", b: "Workdir") -> "Comparison":
    """Compares the results of two workdirs, of which one at least holds a calculation."""
    for one, other in ((a, b), (b, a)):
        if not is_calculation(other):
            raise InputError(
                f"{one.path} holds a run of {one.description()['command']}, which logs no fingerprints, and "
                f"{other.path} holds no such run. Give two runs of one command."
            )
    return _compared(_finished(a), _finished(b))


def _finished(workdir: "Workdir") -> tuple[Results, dict[str, Any]]:
    return workdir.finished_results(), workdir.description()["environment"]


def _compared(a: tuple[Results, dict[str, Any]], b: tuple[Results, dict[str, Any]]) -> "Comparison":
    """Each side is results and their environment. Results that only a later release has are left out."""
    from jaxfront.determinism._diff._diff import Comparison, Difference

    (results_a, environment_a), (results_b, environment_b) = json.loads(json.dumps([a, b]))
    pairs = list(_pairs("", results_a, results_b))
    reasons = (f"{name} is {json.dumps(x)} and {json.dumps(y)}" for name, x, y in pairs if x != y)
    reason = next(reasons, None if pairs else "they have no result in common")
    facts = {
        name: (environment_a.get(name), environment_b.get(name)) for name in environment_a | environment_b
    }
    return Comparison(
        identical=reason is None,
        first=None if reason is None else Difference(reason=reason),
        records=len(pairs),
        environment={name: (x, y) for name, (x, y) in facts.items() if x != y},
        basis="results",
    )


def _pairs(name: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a:
            if key in b and key not in _UNCOMPARED:
                yield from _pairs(f"{name}.{key}".lstrip("."), a[key], b[key])
    elif isinstance(a, list) and isinstance(b, list):
        yield f"the length of {name}", len(a), len(b)
        for index, (x, y) in enumerate(zip(a, b, strict=False)):
            yield from _pairs(f"{name}[{index}]", x, y)
    else:
        yield name, a, b
