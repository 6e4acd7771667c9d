"""Runs a finished run again from its stored flags, in a scratch folder, and compares the two."""

import contextlib
import dataclasses
import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._run._diff import comparable_results, compare_results, result_pairs
from jaxfront._run._job import AnyJob, Context, Data, Input, Job, Jobs, Options
from jaxfront._run._outcome import Results
from jaxfront._run._progress import say
from jaxfront._run._runner import Run, on_devices
from jaxfront._run.launch._launch import start
from jaxfront._run.launch._local_processes import output_of
from jaxfront._run.launch._options import ProcessFlags, place_of
from jaxfront._run.options._flags import Flags, Role, as_arguments, data_flag, with_role
from jaxfront._run.workdir._migration import refuse_old_seeding
from jaxfront._run.workdir._workdir import Workdir
from jaxfront.determinism import Comparison, Difference


class Request(NamedTuple):
    """How the rerun differs from the run.

    Attributes:
        processes: How this process joins the others.
        data: Where the job's main input is now, if it has moved.
        input_flags: Replace the run's. The input's checksum shows whether they give the same values.
        devices: If None, the run's devices and processes.
        scratch: Where the rerun's folder goes.
    """

    processes: ProcessFlags
    data: str | None
    input_flags: Flags
    devices: int | None
    scratch: str | None


def verify(path: str, request: Request, jobs: Jobs) -> Comparison:
    """Writes nothing in the workdir at `path`. The rerun's folder is kept if it differs."""
    original = Workdir(path)
    job = _job_of(original, jobs)
    original.finished_results()
    description = original.description()
    processes = description["processes"]
    if job.has_steps:
        _require(original.logs(processes))
    request = _for_job(request, job)
    options = original.stored_options(job.options, request.input_flags)

    flags = request.processes
    devices = request.devices
    if devices is None:
        devices = getattr(options, "devices", None) if isinstance(options, ProcessFlags) else None
        total = place_of(flags, devices if processes > 1 else None, os.environ).total
        if total == 1 < processes and description["environment"]["backend"] == "cpu":
            return _in_local_processes(original, processes, request)
        if total != processes:
            raise InputError(
                f"The run in {original.path} had --num_processes={processes}, and this check has {total}. "
                "Start verify as the run was started, or give --devices for a rerun on other devices."
            )
        flags = dataclasses.replace(flags, num_processes=total)
    launch = start(flags, devices)
    original = Workdir(path, launch.processes)
    with contextlib.ExitStack() as resources:
        context = Context(launch, original, resources, jobs, is_rerun=True)
        with launch.processes.together():
            input = job.read(on_devices(options, launch), context)
            _check_input(input, original)
            _require(original.path / name for name in job.outputs(input))
        return _rerun(job, Run(job, input, context, _scratch_folder(original, request.scratch)), original)


def _job_of(workdir: Workdir, jobs: Jobs) -> AnyJob:
    description = workdir.description()
    command = description["command"]
    if script := description.get("script"):
        raise InputError(
            f"{workdir.path} holds a run of `{script}`, and verify reruns only jaxfront's commands."
        )
    if command not in jobs:
        raise InputError(f"{workdir.path} holds a run of {command!r}, which this release cannot rerun.")
    if jobs[command].timing_conditions:
        raise InputError(
            f"{workdir.path} holds a run of {command}, whose results are timings, which no rerun repeats. "
            "Measure again in another --workdir."
        )
    refuse_old_seeding(description, workdir.path)
    return jobs[command]


def _for_job(request: Request, job: AnyJob) -> Request:
    """Moves `data`, and `devices` where they only describe the input, among the job's `input_flags`."""
    input_flags = request.input_flags | ({data_flag(job.options): request.data} if request.data else {})
    devices = request.devices
    if devices is not None and not issubclass(job.options, ProcessFlags):
        if "devices" not in with_role(job.options, Role.INPUT):
            raise InputError(f"{job.name} runs on one device. Leave --devices out.")
        input_flags["devices"] = devices
        devices = None
    return request._replace(data=None, input_flags=input_flags, devices=devices)


def _require(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} is missing, so the run cannot be checked. Use an intact copy.")


def _check_input(input: Input[Options, Data], original: Workdir) -> None:
    if input.sha256() != original.description()["input"]["sha256"]:
        raise InputError(
            f"The data, {input.source}, is not what the run in {original.path} read. {input.remedy}"
        )


def _scratch_folder(original: Workdir, parent: str | None) -> Workdir:
    """Collective."""
    if parent is None and original.processes.count > 1:  # A machine's temporary folder is its own.
        parent = str(original.path.resolve().parent)

    def made() -> str:
        try:
            return tempfile.mkdtemp(prefix="jaxfront-verify-", dir=parent)
        except OSError as error:
            raise InputError(
                f"The rerun cannot have a folder in {parent or tempfile.gettempdir()}: {error.strerror}. "
                "Give another with --scratch."
            ) from error

    return Workdir(original.on_first(made), original.processes)


def _rerun(job: Job[Options, Data], run: Run[Options, Data], original: Workdir) -> Comparison:
    """Collective. Process 0 compares, and the others learn only the verdict."""
    processes = run.launch.processes
    differs = False
    try:
        audited = job.audit(original, run)
        comparison = Comparison(identical=False, first=Difference(reason=""), records=0, environment={})
        with run.finished(), processes.together():
            if processes.index == 0:
                comparison = _compared(job, run, Workdir(original.path), audited)
        differs = not processes.first(comparison.identical)[0]
        return dataclasses.replace(comparison, identical=not differs)
    finally:
        if differs:
            say(f"The rerun is kept in {run.workdir.path}")
        elif processes.index == 0:
            shutil.rmtree(run.workdir.path)


def _compared(
    job: Job[Options, Data], run: Run[Options, Data], original: Workdir, audited: Results
) -> Comparison:
    """The fingerprints, or the results of a job without steps, and then all else that the run left."""
    rerun = Workdir(run.workdir.path)
    if job.has_steps:
        comparison = determinism.diff(original.path, rerun.path)
    else:
        comparison = compare_results(original, rerun, run.jobs)
    faults = _faults(original, rerun, run.jobs, audited, job.outputs(run.input))
    if comparison.identical and (fault := next(faults, None)):
        first = Difference(reason=f"the {'fingerprints' if job.has_steps else 'results'} agree, but {fault}")
        return dataclasses.replace(comparison, identical=False, first=first)
    return comparison


def _faults(
    original: Workdir, rerun: Workdir, jobs: Jobs, audited: Results, outputs: Iterable[str]
) -> Iterator[str]:
    for name, was, now in result_pairs(comparable_results(original, jobs), comparable_results(rerun, jobs)):
        if was != now:
            yield f"{name} in {original.results} is {was}, and the rerun's is {now}"
    again = rerun.finished_results()
    for name, was in audited.items():
        if was != again[name]:
            yield f"the files in {original.path} give {name} {was}, and the rerun's is {again[name]}"
    for name in outputs:
        if not filecmp.cmp(original.path / name, rerun.path / name, shallow=False):
            yield f"{original.path / name} is not the rerun's"


def _in_local_processes(original: Workdir, count: int, request: Request) -> Comparison:
    """Processes add gradients in another order than one process's devices do, so the rerun needs as many."""
    say(f"Starting {count} processes on this machine, as many as the run had")
    flags = {
        "json": True,
        "scratch": request.scratch or tempfile.gettempdir(),
        "join_timeout": request.processes.join_timeout,
        "peer_timeout": request.processes.peer_timeout,
        **request.input_flags,
    }
    fields = json.loads(output_of(["verify", str(original.path.absolute()), *as_arguments(flags)], count))
    return Comparison(**fields | {"first": fields["first"] and Difference(**fields["first"])})
