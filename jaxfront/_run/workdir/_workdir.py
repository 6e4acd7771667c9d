"""A run's folder: its files' names, and the rules for starting and resuming in it."""

import contextlib
import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes
from jaxfront._figures._folder import replace_figures
from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._io.store._lock import sole_writer
from jaxfront._run._metrics import MetricsFile, metrics_file
from jaxfront._run.options import _flags
from jaxfront._run.options._flagfile import STORED_TITLE
from jaxfront._run.options._flags import Options, Role
from jaxfront._run.workdir import _resuming, _stored_flags
from jaxfront._run.workdir._migration import DESCRIPTION, WORKDIR, read_description
from jaxfront.determinism._log._format import log_name
from jaxfront.kmeans._lloyd._seeding import NEWEST_VERSION

_RESULTS = Format("jaxfront.results", 1)
SWEEP = Format("jaxfront.sweep", 1)


class Workdir:
    """Names a run's files. Creating one touches nothing.

    Several `processes` share one folder. The first holds its lock and writes all files but the others' logs.
    All call the methods that say "collective" in the same order, and an error on one is then raised on all.
    """

    def __init__(self, path: str | Path, processes: Processes | None = None) -> None:
        if path == "":
            raise InputError("--workdir is empty. Give a folder.")
        self.path, self.processes = Path(path), processes or Processes()
        self.seeding_version = NEWEST_VERSION  # KMeans's. A run keeps that of its first start.
        self.flags = self.path / "flags.txt"
        self.environment = self.path / DESCRIPTION
        self.metrics = self.path / "metrics.jsonl"
        self.fingerprints = self.logs(self.processes.count)[self.processes.index]
        self.checkpoint = self.path / "checkpoint"
        self.clusters = self.path / "clusters.csv"
        self.item_rows = self.path / ".items.npy"
        self.trace_scratch = self.path / ".trace-scratch"
        self.timeline = self.path / "timeline.jsonl"
        self.centroids = self.path / "centroids.npy"
        self.labels = self.path / "labels.npy"
        self.keyed_labels = self.path / "labels.csv"
        self.results = self.path / "results.json"
        self.figures = self.path / "figures"
        self.sweep_index = self.path / "sweep.json"  # Only a folder of workdirs has it.

    def logs(self, processes: int) -> list[Path]:
        """The fingerprint logs of a run with this many processes."""
        return [self.path / log_name(index if processes > 1 else None) for index in range(processes)]

    def on_first(self, action: Callable[[], Any]) -> Any:
        """Collective: runs `action`, which holds no collective, on process 0. All get its JSON value."""
        if self.processes.count == 1:
            return action()
        with self.processes.together():
            text = "" if self.processes.index else json.dumps(action())
        return json.loads(self.processes.first(bytearray(text.encode()))[0].tobytes())

    def description(self) -> dict[str, Any]:
        """The run's `command`, `flags`, `input` and `processes`, and the `environment` in which it began."""
        if not self.environment.exists():
            self.refuse_sweep("Give one of the workdirs in it.")
            cause = f"has no {self.environment.name}" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{self.path} is not a workdir: it {cause}. Give a run's --workdir.")
        return read_description(self.environment)

    def has_remains(self) -> bool:
        """Whether a run has been here, by the first bytes of files that only a run writes."""
        marks = {self.flags: STORED_TITLE, self.results: f'{{\n "format": "{_RESULTS.name}"'}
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
        command, processes = (self.description()[name] for name in ("command", "processes"))
        program = "python -m experiments.kmeans_speed" if command == "kmeans_speed" else f"jaxfront {command}"
        where = f", in {processes} processes as it was started," if processes > 1 else ""
        workdir = _flags.as_flag("workdir", self.path.absolute())
        return f"Finish it{where} with: {program} {workdir} {self.typed_flags()}"

    def stored_options(self, kind: type[Options], input_flags: Mapping[str, Any] = {}) -> Options:
        """The run's flags, but for `input_flags`, which say where its input is now and how to read it."""
        return _stored_flags.read_options(self.flags, self.description(), kind, input_flags)

    def stored_results(self) -> dict[str, Any] | None:
        """Collective: the results, which exist only while the run is finished."""
        return self.on_first(lambda: read_document(self.results, _RESULTS) if self.results.exists() else None)

    def finished_results(self) -> dict[str, Any]:
        """The results of a run that has to be finished."""
        if (results := self.stored_results()) is None:
            raise InputError(f"The run in {self.path} is not finished. {self.how_to_finish()}")
        return results

    def check_input(self, source: str, sha256: str, remedy: str) -> None:
        if sha256 != self.description()["input"]["sha256"]:
            raise InputError(f"The data, {source}, is not what the run in {self.path} read. {remedy}")

    def write_results(self, results: dict[str, Any]) -> None:
        """Collective: marks the run as finished, once every process has closed its log and come here."""
        self.processes.gather()
        self.on_first(lambda: write_document(self.results, _RESULTS, results))

    @contextlib.contextmanager
    def recorder(self, *, resume_at: int) -> Iterator[determinism.Recorder]:
        """Collective: this process's fingerprint log. Before a checkpoint, flush it in `together()`."""
        with contextlib.ExitStack() as stack:
            with self.processes.together():
                # These runs log no text, so their logs compare in full between users.
                recorder = determinism.Recorder(self.fingerprints, resume_at=resume_at, clear_tokens=True)
                log = stack.enter_context(recorder)
            yield log

    @contextlib.contextmanager
    def lines(self, path: Path, *, resume_at: int) -> Iterator[MetricsFile]:
        """Collective: a log such as `metrics`, which keeps the lines of process 0."""
        with contextlib.ExitStack() as stack:
            file = MetricsFile(None)
            with self.processes.together():
                if self.processes.index == 0:
                    file = stack.enter_context(metrics_file(path, resume_at=resume_at))
            yield file

    @contextlib.contextmanager
    def claim(
        self, command: str, options: Any, input: dict[str, str], files: Sequence[Path]
    ) -> Iterator[None]:
        """Collective: locks the folder, and checks that it is free or holds a run that `options` continue.

        `files` are those that the command writes besides what every run does.
        """
        shared = _flags.with_role(options, Role.RESULT, Role.LENGTH, Role.TUNING)
        self.processes.agree({"The command": command, "The input's checksum": input["sha256"]})
        self.processes.agree({f"--{name}": getattr(options, name) for name in shared})
        with contextlib.ExitStack() as stack:

            def lock_and_check() -> int:
                flagfile = _stored_flags.encoded(command, options)  # It may refuse, so no folder is made yet.
                stack.enter_context(sole_writer(self.path))
                if self.environment.exists():
                    self._check_resume(command, options, input)
                    return self.description()["seeding_version"]
                self._check_free(files, flagfile)
                return self.seeding_version

            self.seeding_version = self.on_first(lock_and_check)
            if self.processes.count > 1:
                self._check_shared()
            yield

    def begin(
        self, command: str, options: Any, input: dict[str, str], environment: dict[str, Any], *, step: int = 0
    ) -> None:
        """Collective: marks the run as unfinished and stores its flags, once all start from `step`."""
        self.processes.agree({"The step to resume from": step})
        with self.processes.together():
            if step and not self.fingerprints.exists():
                raise InputError(
                    f"{self.fingerprints} is missing, so the run cannot go on from step {step:,}. Put it "
                    "back, or give another --workdir."
                )
        self.on_first(lambda: self._store(command, options, input, environment, step))

    def _store(
        self, command: str, options: Any, input: dict[str, str], environment: dict[str, Any], step: int
    ) -> None:
        flags = _flags.stored(options)
        description: dict[str, Any] = {
            "command": command,
            "first_version": WORKDIR.version,
            "seeding_version": self.seeding_version,
            "processes": self.processes.count,
        }
        if self.environment.exists():
            description = self.description()
        if step and "environment" in description:
            description |= _resuming.resumed(description, flags, environment, step)
        else:  # Nothing of an earlier start is kept.
            description |= _resuming.started(environment)
        self.results.unlink(missing_ok=True)
        replace_figures(self.figures, ("training", "roofline") if command == "train" else (), {})
        # The flagfile goes first, so that no kill leaves a run without one.
        with atomic_write(self.flags) as file:
            file.write(_stored_flags.encoded(command, options))
        write_document(self.environment, WORKDIR, description | {"flags": flags, "input": input})

    def _check_shared(self) -> None:
        """A new name each time, since a network file system may remember that an old one was missing."""
        probe = self.path / self.on_first(lambda: f".probe-{secrets.token_hex(8)}")
        try:
            self.on_first(probe.touch)
            with self.processes.together():
                if not probe.exists():
                    raise InputError(
                        f"{self.path} is not the folder that process 0 has. Give all one --workdir, on a "
                        "file system that they share."
                    )
        finally:
            if self.processes.index == 0:
                for path in self.path.glob(".probe-" + "[0-9a-f]" * 16):
                    path.unlink()

    def _check_free(self, files: Sequence[Path], flagfile: bytes) -> None:
        self.refuse_sweep("Give another --workdir, or put sweep before the command.")
        logs = [*self.logs(1), *self.path.glob(log_name("*"))]
        # A start that was killed may have left these very flags, and nothing is lost by writing them again.
        is_ours = self.flags.is_file() and self.flags.read_bytes() == flagfile
        flags = [] if is_ours else [self.flags]
        for path in (*flags, self.metrics, *logs, self.checkpoint, self.results, *files):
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
        if stored["processes"] != self.processes.count:
            raise InputError(
                f"{self.path} holds a run with --num_processes={stored['processes']}, and this one has "
                f"{self.processes.count}. Start as many again, or give another --workdir."
            )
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
            raise InputError(
                f"{self.path} holds a run with other flags: {_flags.changes(refused, was, now)}. "
                f"Give another --workdir, or only the run's own flags: {self.typed_flags()}"
            )


def _starts_with(path: Path, mark: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(mark)) == mark.encode()


def _extends(now: Any, was: Any) -> bool:
    """A number grows, and a list with commas gets more at its end."""
    return now.startswith(f"{was},") if isinstance(now, str) else now > was
