"""A run's folder: the names of the files that every run has, and how they are read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._run._outcome import Results
from jaxfront._run.options import _flags
from jaxfront._run.options._flagfile import STORED_TITLE
from jaxfront._run.options._flags import Flags, Options
from jaxfront._run.workdir import _stored_flags
from jaxfront._run.workdir._description import DESCRIPTION, Description
from jaxfront._run.workdir._migration import read_description

Value = TypeVar("Value")

RESULTS = Format("jaxfront.results", 1)
SWEEP = Format("jaxfront.sweep", 1)


class Workdir:
    """Names a run's files. Creating one touches nothing.

    Several `processes` share one folder. The first holds its lock and writes all files but the others' logs.
    All call the methods that say "collective" in the same order, and an error on one is then raised on all.
    """

    def __init__(self, path: str | Path, processes: Processes | None = None) -> None:
        if path == "":
            raise InputError("--workdir is empty. Give a folder.")
        self.path = Path(path)
        self.processes = processes or Processes()
        self.flags = self.path / "flags.txt"
        self.environment = self.path / DESCRIPTION
        self.metrics = self.path / "metrics.jsonl"
        self.fingerprints = self.logs(self.processes.count)[self.processes.index]
        self.checkpoint = self.path / "checkpoint"
        self.results = self.path / "results.json"
        self.summary = self.path / "summary.txt"  # Only a run without steps has it.
        self.figures = self.path / "figures"
        self.sweep_index = self.path / "sweep.json"  # Only a folder of workdirs has it.

    def logs(self, processes: int) -> list[Path]:
        """The fingerprint logs of a run with this many processes."""
        indices = range(processes) if processes > 1 else [None]
        return [self.path / determinism.log_name(index) for index in indices]

    def on_first(self, action: Callable[[], Value]) -> Value:
        """Collective: runs `action`, which holds no collective, on process 0. All get its JSON value."""
        if self.processes.count == 1:
            return action()
        with self.processes.together():
            text = "" if self.processes.index else json.dumps(action())
        return json.loads(self.processes.first(bytearray(text.encode()))[0].tobytes())

    def description(self) -> Description:
        """The run's `command`, `flags`, `input` and `processes`, and the `environment` in which it began."""
        if not self.environment.exists():
            self.refuse_sweep("Give one of the workdirs in it.")
            cause = f"has no {self.environment.name}" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{self.path} is not a workdir: it {cause}. Give a run's --workdir.")
        return read_description(self.environment)

    def has_remains(self) -> bool:
        """Whether a run has been here, by the first bytes of files that only a run writes."""
        marks = {self.flags: STORED_TITLE, self.results: f'{{\n "format": "{RESULTS.name}"'}
        has_others = any(path.exists() for path in (self.results, self.metrics, self.checkpoint))
        return has_others and any(_starts_with(path, mark) for path, mark in marks.items())

    def sweep_points(self) -> list[str]:
        """The names of the workdirs, if the folder holds a sweep."""
        try:
            return [point["name"] for point in read_document(self.sweep_index, SWEEP)["points"]]
        except InputError:  # There is none, or the file of that name is the user's.
            return []

    def refuse_sweep(self, remedy: str) -> None:
        if self.sweep_points():
            raise InputError(f"{self.path} holds a sweep, and not one run. {remedy}")

    def typed_flags(self) -> str:
        """The run's flags, for a shell in any folder."""
        return _stored_flags.as_typed(self.flags, self.description())

    def how_to_finish(self) -> str:
        """A sentence that ends in the command."""
        description = self.description()
        program = description.get("script", f"jaxfront {description['command']}")
        processes = description["processes"]
        where = f", in {processes} processes as it was started," if processes > 1 else ""
        workdir = _flags.as_flag("workdir", self.path.absolute())
        return f"Finish it{where} with: {program} {workdir} {self.typed_flags()}"

    def stored_options(self, kind: type[Options], input_flags: Flags | None = None) -> Options:
        """The run's flags, but for `input_flags`, which say where its input is now and how to read it."""
        return _stored_flags.read_options(self.flags, self.description(), kind, input_flags or {})

    def stored_results(self) -> Results | None:
        """Collective: the results, which exist only while the run is finished."""
        return self.on_first(lambda: read_document(self.results, RESULTS) if self.results.exists() else None)

    def finished_results(self) -> Results:
        """The results of a run that has to be finished."""
        if (results := self.stored_results()) is None:
            raise InputError(f"The run in {self.path} is not finished. {self.how_to_finish()}")
        return results

    def write_results(self, results: Results) -> None:
        """Collective: marks the run as finished, once every process has closed its log and come here."""
        self.processes.gather()
        self.on_first(lambda: write_document(self.results, RESULTS, results))


def _starts_with(path: Path, mark: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(mark)) == mark.encode()
