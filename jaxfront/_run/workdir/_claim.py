"""The rules for starting a run in a folder, and for resuming one there."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from typing import cast

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._figures import remove_figures
from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.store._document import write_document
from jaxfront._io.store._lock import sole_writer
from jaxfront._run._job import AnyJob
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Flags, Role
from jaxfront._run.options._shared import OutputFlags
from jaxfront._run.workdir import _resuming, _stored_flags
from jaxfront._run.workdir._description import WORKDIR, Environment, InputDescription
from jaxfront._run.workdir._workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Claim:
    """A run of `job`, with these `options` and this `input`, that wants `workdir` for itself."""

    workdir: Workdir
    job: AnyJob
    options: OutputFlags
    input: InputDescription

    @contextlib.contextmanager
    def held(self, files: Sequence[str]) -> Iterator[None]:
        """Collective: locks the folder, and checks that it is free or holds a run that this one continues.

        `files` are the names of those that the job writes besides what every run does.
        """
        workdir = self.workdir
        processes = self.workdir.processes
        shared = _flags.with_role(self.options, Role.RESULT, Role.LENGTH, Role.TUNING)
        processes.agree({"The command": self.job.name, "The input's checksum": self.input["sha256"]})
        processes.agree({f"--{name}": getattr(self.options, name) for name in shared})
        with contextlib.ExitStack() as stack:

            def lock_and_check() -> None:
                flagfile = self._flagfile()  # It may refuse, so no folder is made yet.
                stack.enter_context(sole_writer(workdir.path))
                if workdir.environment.exists():
                    self._check_same_job()
                    self._check_same_flags()
                else:
                    self._check_free(files, flagfile)

            workdir.on_first(lock_and_check)
            if processes.count > 1:
                _check_shared(workdir)
            yield

    def is_longer(self) -> bool:
        """Whether it asks for more of the run in the folder, such as more steps."""
        was, now = self._stored_flags(), _flags.stored(self.options)
        return any(was[name] != now[name] for name in _flags.with_role(self.options, Role.LENGTH))

    def begin(self, environment: Environment, step: int = 0) -> None:
        """Collective: marks the run as unfinished and stores its flags, once all start from `step`."""
        workdir = self.workdir
        workdir.processes.agree({"The step to resume from": step})
        with workdir.processes.together():
            if step and not workdir.fingerprints.exists():
                raise InputError(
                    f"{workdir.fingerprints} is missing, so the run cannot go on from step {step:,}. Put it "
                    "back, or give another --workdir."
                )
        workdir.on_first(lambda: self._store(environment, step))

    def _store(self, environment: Environment, step: int) -> None:
        workdir = self.workdir
        flags = _flags.stored(self.options)
        earlier = workdir.description() if workdir.environment.exists() else None
        if step and earlier:
            history = _resuming.resumed(earlier, flags, environment, step)
        else:
            history = _resuming.started(environment)
        origin = earlier or {
            "command": self.job.name,
            **({"script": self.job.script} if self.job.script else {}),
            "first_version": WORKDIR.version,
            "processes": workdir.processes.count,
        }
        workdir.results.unlink(missing_ok=True)
        remove_figures(workdir.figures, self.job.own_figures)
        # The flagfile goes first, so that no kill leaves a run without one.
        with atomic_write(workdir.flags) as file:
            file.write(self._flagfile())
        write_document(
            workdir.environment, WORKDIR, {**origin, **history, "flags": flags, "input": self.input}
        )

    def _flagfile(self) -> bytes:
        return _stored_flags.encoded(self.job.name, self.options)

    def _stored_flags(self) -> Flags:
        """The checksummed copy, since people edit flagfiles. A flag younger than the run had its default."""
        return _flags.stored(type(self.options)()) | self.workdir.description()["flags"]

    def _check_free(self, files: Sequence[str], flagfile: bytes) -> None:
        workdir = self.workdir
        workdir.refuse_sweep("Give another --workdir, or put sweep before the command.")
        # A start that was killed may have left these very flags, and nothing is lost by writing them again.
        is_ours = workdir.flags.is_file() and workdir.flags.read_bytes() == flagfile
        paths = [] if is_ours else [workdir.flags]
        paths += [workdir.metrics, *workdir.logs(1), *determinism.find_logs(workdir.path)]
        paths += [workdir.checkpoint, workdir.results, *(workdir.path / name for name in files)]
        for path in paths:
            # A run that was refused before its first step may have left a folder with only locks in it.
            if path.is_file() or any(file.is_file() and file.name != ".lock" for file in path.rglob("*")):
                raise InputError(
                    f"{path} would be overwritten, and {workdir.path} holds no run to resume. "
                    "Give another --workdir."
                )

    def _check_same_job(self) -> None:
        path = self.workdir.path
        stored = self.workdir.description()
        count = self.workdir.processes.count
        if stored["command"] != self.job.name:
            raise InputError(f"{path} holds a run of {stored['command']!r}. Give another --workdir.")
        if stored["processes"] != count:
            raise InputError(
                f"{path} holds a run with --num_processes={stored['processes']}, and this one has "
                f"{count}. Start as many again, or give another --workdir."
            )

    def _check_same_flags(self) -> None:
        workdir = self.workdir
        was, now = self._stored_flags(), _flags.stored(self.options)

        def changed(role: Role) -> list[str]:
            return [name for name in _flags.with_role(self.options, role) if was[name] != now[name]]

        if workdir.description()["input"]["sha256"] == self.input["sha256"]:
            shrunk = [name for name in changed(Role.LENGTH) if not _extends(now[name], was[name])]
            refused = changed(Role.RESULT) + shrunk
        # Other data moves the defaults that follow from it, and naming those would mislead.
        elif not (refused := changed(Role.INPUT)):
            raise InputError(
                f"{workdir.path} holds a run on other data: the content of its input, "
                f"{self.input['source']}, has changed since. Give another --workdir."
            )
        if refused:
            raise InputError(
                f"{workdir.path} holds a run with other flags: {_flags.changes(refused, was, now)}. "
                f"Give another --workdir, or only the run's own flags: {workdir.typed_flags()}"
            )


def _extends(now: str | float, was: str | float) -> bool:
    """A number grows, and a list with commas gets more at its end."""
    return now.startswith(f"{was},") if isinstance(now, str) else now > cast(float, was)


def _check_shared(workdir: Workdir) -> None:
    """A new name each time, since a network file system may remember that an old one was missing."""
    probe = workdir.path / workdir.on_first(lambda: f".probe-{secrets.token_hex(8)}")
    try:
        workdir.on_first(probe.touch)
        with workdir.processes.together():
            if not probe.exists():
                raise InputError(
                    f"{workdir.path} is not the folder that process 0 has. Give all one --workdir, on a "
                    "file system that they share."
                )
    finally:
        if workdir.processes.index == 0:
            for path in workdir.path.glob(".probe-" + "[0-9a-f]" * 16):
                path.unlink()
