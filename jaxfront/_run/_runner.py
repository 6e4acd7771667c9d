"""Runs a job: starts it, resumes it, or gives the results that its workdir holds."""

import contextlib
import dataclasses
import functools
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._core._printable import printable
from jaxfront._core._types import Json
from jaxfront._io.store._atomic import atomic_write
from jaxfront._run import _steps
from jaxfront._run._job import AnyJob, Context, Data, Input, Job, Jobs, Options
from jaxfront._run._outcome import BAD_INPUT, FAILURE, Outcome, Results
from jaxfront._run._progress import say
from jaxfront._run.launch._launch import ALONE, Launch, start
from jaxfront._run.launch._options import ProcessFlags
from jaxfront._run.workdir import _migration
from jaxfront._run.workdir._claim import Claim
from jaxfront._run.workdir._description import Environment, InputDescription
from jaxfront._run.workdir._workdir import Workdir


class Run(Generic[Options, Data]):
    """What a job is handed: its input, its devices and its folder.

    The folder stays as it was until the job calls `steps` or `output`, or returns. So a job that refuses its
    flags before that takes no folder, and leaves a finished run finished.

    Attributes:
        options: Those of its `input`, as the workdir stores them.
        data: That of its `input`.
        launch: Its devices and processes.
        jobs: Every job, by name.
        original: The finished run that this one repeats for `verify`, or None.
    """

    def __init__(
        self, job: Job[Options, Data], input: Input[Options, Data], context: Context, workdir: Workdir | None
    ) -> None:
        self.input = input
        self.options = input.options
        self.data = input.data
        self.launch = context.launch
        self.jobs = context.jobs
        self.original = context.workdir if context.is_rerun else None
        self._job = job
        self._resources = context.resources
        self._kept = workdir
        self._has_begun = False
        # Takes the folder from a step on. It does nothing unless new results are being made.
        self._take_folder: Callable[[int], None] = lambda step: None

    @functools.cached_property
    def workdir(self) -> Workdir:
        """A temporary folder, if the user has given none."""
        return self._kept or Workdir(self._resources.enter_context(tempfile.TemporaryDirectory()))

    def restore(self, initial: Json) -> tuple[int, Json]:
        """Collective: the step and the state of the last `StepLog.save`, or 0 and `initial`."""
        return _steps.restore(self.workdir, initial)

    def steps(self, first: int, *, clear_tokens: bool = True) -> _steps.StepLog:
        """Collective: begins or resumes the run at step `first`, and opens its logs, for a `with` block.

        A job that logs text gives `clear_tokens=False`. Other logs compare in full between users.
        """
        if self._has_begun:
            raise RuntimeError("A job calls `steps` once, before any `output`.")
        self._begin(first)
        return _steps.StepLog(self.workdir, first, clear_tokens=clear_tokens)

    def output(self, name: str) -> Path:
        """Collective: where to write one of the job's `outputs` or `other_files`."""
        self._begin(0)
        return self.workdir.path / name

    # The rest is for the runner and for `verify`.

    @contextlib.contextmanager
    def finished(self) -> Iterator[Results]:
        """Collective: gives the results, stored or new, and holds the folder until the block ends."""
        job = self._job
        if self._kept is None:
            yield job.run(self)
            return
        input = InputDescription(source=self.input.source, sha256=self.input.sha256())
        claim = Claim(self.workdir, job, self.options, input)
        summary = [] if job.has_steps else [self.workdir.summary.name]
        with claim.held([*job.other_files, *job.outputs(self.input), *summary]):
            results = self._stored_results(claim)
            yield self._new_results(claim) if results is None else results

    def _stored_results(self, claim: Claim) -> Results | None:
        """None unless the folder holds all that is asked for."""
        job = self._job
        workdir = self.workdir
        results = workdir.stored_results()
        if job.timing_conditions:
            workdir.on_first(lambda: _check_conditions(job, workdir))

        def is_whole() -> bool:
            outputs = (workdir.path / name for name in job.outputs(self.input))
            return not claim.is_longer() and all(path.exists() for path in outputs)

        if results is None or not workdir.on_first(is_whole) or not job.is_current(self, results):
            return None
        say(f"The run in {workdir.path} is finished. These are its stored results.")
        return _migration.completed_results(job.name, results)

    def _new_results(self, claim: Claim) -> Results:
        job = self._job
        workdir = self.workdir
        # `steps` may be called in the midst of timed work. A job without steps may yet set JAX up.
        environment = _environment(job) if job.has_steps else None
        self._take_folder = lambda step: claim.begin(environment or _environment(job), step)
        self._has_begun = False
        results = job.run(self)
        self._begin(0)
        if not job.has_steps:
            workdir.on_first(lambda: _write_lines(workdir.summary, job.summary(self, results)))
        workdir.write_results(results)
        return results

    def _begin(self, step: int) -> None:
        """Only the first call counts."""
        if not self._has_begun:
            self._take_folder(step)
        self._has_begun = True


def run_job(job: Job[Options, Data], options: Options, jobs: Jobs) -> Outcome:
    """What `jaxfront NAME` does, once its flags are parsed and checked."""
    path: str | None = getattr(options, "workdir", None)
    if path:
        options = _migration.with_inherited_flags(job.name, options, Path(path))
    launch = start(options, getattr(options, "devices", None)) if isinstance(options, ProcessFlags) else ALONE
    with contextlib.ExitStack() as resources:
        with launch.processes.together():
            workdir = None if path is None else Workdir(path, launch.processes)
            context = Context(launch, workdir, resources, jobs)
            run = Run(job, job.read(on_devices(options, launch), context), context, workdir)
        with run.finished() as results:
            outcome = job.outcome(run, results)
    if path is None:
        return outcome
    outcome = outcome._replace(results={**outcome.results, "workdir": path})
    if job.own_figures and getattr(options, "figures", True) and launch.processes.index == 0:
        return _with_own_figures(outcome, job, path)
    return outcome


def on_devices(options: Options, launch: Launch) -> Options:
    """With the `devices` that the launch has, which may be left unsaid among several processes."""
    if isinstance(options, ProcessFlags) and hasattr(options, "devices"):
        return dataclasses.replace(options, **{"devices": launch.devices})
    return options


def _write_lines(path: Path, lines: list[str]) -> None:
    with atomic_write(path) as file:
        file.writelines(f"{printable(line)}\n".encode() for line in lines)


def _environment(job: AnyJob) -> Environment:
    """With the variables that change the job's timings. Those for logging change none."""
    names = [name for name in os.environ if name.startswith(job.timing_conditions) and "DEBUG" not in name]
    return determinism.describe_environment() | {name: os.environ[name] for name in sorted(names)}


def _check_conditions(job: AnyJob, workdir: Workdir) -> None:
    if not workdir.environment.exists():
        return
    description = workdir.description()
    was, now = description["environment"], _environment(job)
    for name in was | now if _migration.recorded_every_condition(description) else was:
        if name.startswith(job.timing_conditions) and was.get(name) != now.get(name):
            raise InputError(
                f"{workdir.path} holds timings from when {name} was {was.get(name)!r}, and it is "
                f"{now.get(name)!r}. Give another --workdir."
            )


def _with_own_figures(outcome: Outcome, job: AnyJob, workdir: str) -> Outcome:
    """Draws a finished run's figures into its workdir."""
    out = Workdir(workdir).figures
    try:
        from jaxfront._run.figures._draw import draw_figures

        names = list(draw_figures([workdir], out, [job]).figures)
    except Exception as error:  # Whatever it is, the run's results must still be shown.
        cause = error if isinstance(error, InputError | OSError) else repr(error)
        say(f"jaxfront: The run is finished and stored, but its figures are not drawn: {cause}")
        say(f"Give --nofigures, and draw them with: jaxfront figures {shlex.quote(workdir)}")
        return outcome._replace(
            status=BAD_INPUT if isinstance(error, InputError | PermissionError) else FAILURE
        )
    line = f"Figures   {' and '.join(names)} in {out}, as PDF, PNG and CSV"
    return outcome._replace(summary=[*outcome.summary, line])
