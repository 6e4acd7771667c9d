"""A run's folder: its files' names, and the rules for starting and resuming in it."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxfront._errors import InputError
from jaxfront.io._atomic import atomic_write
from jaxfront.io._document import Format, read_document, write_document
from jaxfront.io._lock import sole_writer
from jaxfront.runs import _flags
from jaxfront.runs._flags import Options, Role
from jaxfront.runs._progress import say

# Its version is also that of the workdir's files that have none of their own.
_WORKDIR = Format("jaxfront.workdir", 1)
_RESULTS = Format("jaxfront.results", 1)


class Workdir:
    """Names a run's files. Creating one touches nothing."""

    def __init__(self, path: str | Path) -> None:
        if path == "":
            raise InputError("--workdir is empty. Give a folder.")
        self.path = Path(path)
        self.flags = self.path / "flags.txt"
        self.environment = self.path / "environment.json"
        self.metrics = self.path / "metrics.jsonl"
        self.fingerprints = self.path / "fingerprints.jsonl"
        self.checkpoint = self.path / "checkpoint"
        self.clusters = self.path / "clusters.csv"
        self.timeline = self.path / "timeline.jsonl"
        self.centroids = self.path / "centroids.npy"
        self.labels = self.path / "labels.npy"
        self.keyed_labels = self.path / "labels.csv"
        self.results = self.path / "results.json"

    def description(self) -> dict[str, Any]:
        """The run's `command`, `flags` and `input`, and the `environment` in which it began."""
        if not self.environment.exists():
            cause = f"has no {self.environment.name}" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{self.path} is not a workdir: it {cause}. Give a run's --workdir.")
        return read_document(self.environment, _WORKDIR)

    def stored_options(self, kind: type[Options]) -> Options:
        try:
            return _flags.parse(kind, [f"--flagfile={self.flags}"])[0]
        except InputError as error:
            raise InputError(f"{self.flags} cannot be used. {error}") from error

    def stored_results(self) -> dict[str, Any] | None:
        """The results, which exist only while the run is finished."""
        return read_document(self.results, _RESULTS) if self.results.exists() else None

    def write_results(self, results: dict[str, Any]) -> None:
        write_document(self.results, _RESULTS, results)

    @contextlib.contextmanager
    def claim(
        self, command: str, options: Any, input: dict[str, str], files: Sequence[Path]
    ) -> Iterator[None]:
        """Locks the folder, and checks that it is free or holds a run that `options` continue.

        `files` are those that the command writes besides what every run does.
        """
        _flags.as_flagfile(options)  # Refuses what could not be stored, before the folder is made.
        with sole_writer(self.path):
            if self.environment.exists():
                self._check_resume(command, options, input)
            else:
                self._check_free(files)
            yield

    def begin(self, command: str, options: Any, input: dict[str, str], environment: dict[str, Any]) -> None:
        """Marks the run as unfinished and stores its flags. The environment stays that of its first start."""
        self.results.unlink(missing_ok=True)
        if self.environment.exists():
            environment = self.description()["environment"]
        description = {"command": command, "flags": _flags.stored(options), "input": input}
        write_document(self.environment, _WORKDIR, {**description, "environment": environment})
        with atomic_write(self.flags) as file:
            file.write(f"# jaxfront {command}\n{_flags.as_flagfile(options)}".encode())

    def announce_resume(self, step: int, environment: dict[str, Any]) -> None:
        say(f"Resuming from step {step:,}")
        was = self.description()["environment"]
        for name, now in environment.items():
            if was.get(name) != now:
                say(f"Warning: {name} was {was.get(name)!r} and is {now!r}, so a rerun may give other bits.")

    def _check_free(self, files: Sequence[Path]) -> None:
        for path in (self.flags, self.metrics, self.fingerprints, self.checkpoint, self.results, *files):
            # A run that was refused before its first step may have left a folder with only locks in it.
            if path.is_file() or any(file.is_file() and file.name != ".lock" for file in path.rglob("*")):
                raise InputError(
                    f"{path} would be overwritten, and {self.path} holds no run to resume. "
                    "Give another --workdir."
                )

    def _check_resume(self, command: str, options: Any, input: dict[str, str]) -> None:
        """Compares with the checksummed copy of the flags, since people edit flagfiles."""
        stored = self.description()
        if stored["command"] != command:
            raise InputError(f"{self.path} holds a run of {stored['command']!r}. Give another --workdir.")
        # A flag that is younger than the run had its default then.
        was, now = _flags.stored(type(options)()) | stored["flags"], _flags.stored(options)

        def changed(role: Role) -> list[str]:
            return [name for name in _flags.with_role(options, role) if was[name] != now[name]]

        if stored["input"]["sha256"] == input["sha256"]:
            shrunk = [name for name in changed(Role.LENGTH) if not _extends(now[name], was[name])]
            refused = changed(Role.RESULT) + shrunk
        # Other data moves the defaults that follow from it, and naming those would mislead.
        elif not (refused := changed(Role.INPUT)):
            raise InputError(
                f"{self.path} holds a run on other data: the content of its input, {input['source']}, has "
                "changed since. Give another --workdir."
            )
        if refused:
            changes = (f"--{name} was {_shown(was[name])} and is {_shown(now[name])}" for name in refused)
            raise InputError(
                f"{self.path} holds a run with other flags: {', '.join(changes)}. "
                f"Give another --workdir, or resume with --flagfile={self.flags}."
            )


def _extends(now: Any, was: Any) -> bool:
    """A number grows, and a list with commas gets more at its end."""
    return now.startswith(f"{was},") if isinstance(now, str) else now > was


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
