"""Reruns a finished run from its stored flags, and compares."""

import contextlib
import dataclasses
import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optax

from jaxfront import determinism, embedding
from jaxfront._core._errors import InputError
from jaxfront._io.store._csv_output import have_same_cells
from jaxfront._jobs.cluster._cluster import cluster
from jaxfront._jobs.cluster._input import open_input
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.generate._generate import COMPLETIONS, generate
from jaxfront._jobs.generate._input import read_input
from jaxfront._jobs.generate._options import GenerateOptions
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._train import table_digest, train
from jaxfront._jobs.train.input._data import read_data
from jaxfront._run._calculation import ORIGINAL_INPUT
from jaxfront._run._progress import say
from jaxfront._run.launch._launch import Launch, start
from jaxfront._run.launch._local_processes import output_of
from jaxfront._run.launch._options import ProcessFlags, place_of
from jaxfront._run.options._flags import as_arguments
from jaxfront._run.workdir._workdir import Workdir
from jaxfront.determinism._diff._diff import Comparison, Difference
from jaxfront.determinism._hash._digest import hex_digest
from jaxfront.determinism._log._environment import describe_environment

Results = dict[str, Any]


class _Job(NamedTuple):
    """What there is to check about one command's runs.

    Attributes:
        options: The dataclass of its flags.
        repeatable: The results that the flags and the data decide. The others describe speed.
        files: Given the workdir and its results, the names of the files that must have the rerun's bytes.
        rerun: Given the options, the workdir, an empty one and the devices, the new results and any faults of
            its own.
    """

    options: type
    repeatable: tuple[str, ...]
    files: Callable[[Workdir, Results], list[str]]
    rerun: Callable[[Any, Workdir, Workdir, Launch], tuple[Results, list[str]]]


def verify(
    workdir: Workdir,
    flags: ProcessFlags,
    *,
    input_flags: Mapping[str, Any] = {},
    devices: int | None = None,
    scratch: str | None = None,
) -> Comparison:
    """Writes nothing in `workdir`. The rerun has a new folder in `scratch`, which is kept if it differs.

    It has the run's devices and processes, unless `devices` is given. `input_flags` replace the run's: the
    input's checksum shows whether they give the same values.
    """
    description = workdir.description()
    command, processes = description["command"], description["processes"]
    if command not in _JOBS:
        raise InputError(f"{workdir.path} holds a run of {command!r}, which this release cannot rerun.")
    job, results = _JOBS[command], workdir.finished_results()
    files = [workdir.path / name for name in job.files(workdir, results)]
    for path in (*workdir.logs(processes), *files):
        if not path.exists():
            raise InputError(f"{path} is missing, so the run cannot be checked. Use an intact copy.")
    options: Any = workdir.stored_options(job.options, input_flags)

    if devices is not None and not hasattr(options, "devices"):
        raise InputError(f"{command} runs on one device. Leave --devices out.")
    if devices is None:
        devices = getattr(options, "devices", None)
        total = place_of(flags, devices if processes > 1 else None, os.environ).total
        if total == 1 < processes and description["environment"]["backend"] == "cpu":
            return _in_local_processes(workdir, processes, flags, input_flags, scratch)
        if total != processes:
            raise InputError(
                f"The run in {workdir.path} had --num_processes={processes}, and this check has {total}. "
                "Start verify as the run was started, or give --devices for a rerun on other devices."
            )
        flags = dataclasses.replace(flags, num_processes=total)
    launch = start(flags, devices)
    if hasattr(options, "devices"):
        options = dataclasses.replace(options, devices=launch.devices)
    workdir = Workdir(workdir.path, launch.processes)
    if scratch is None and launch.processes.count > 1:  # A machine's temporary folder is its own.
        scratch = str(workdir.path.resolve().parent)
    rerun, keep = Workdir(workdir.on_first(lambda: _new_folder(scratch)), launch.processes), False
    rerun.seeding_version = description["seeding_version"]
    try:
        again, own_faults = job.rerun(options, workdir, rerun, launch)
        faults = [
            f"{name} in {workdir.results} is {results[name]}, and the rerun's is {again[name]}"
            for name in job.repeatable
            if results[name] != again[name]
        ]
        comparison = Comparison(identical=False, first=Difference(reason=""), records=0, environment={})
        with launch.processes.together():
            if launch.processes.index == 0:
                comparison = _compared(workdir, rerun, faults + own_faults, files)
        keep = not launch.processes.first(comparison.identical)[0]
        return dataclasses.replace(comparison, identical=not keep)  # The others learn only the verdict.
    finally:
        if keep:
            say(f"The rerun is kept in {rerun.path}")
        elif launch.processes.index == 0:
            shutil.rmtree(rerun.path)


def _new_folder(scratch: str | None) -> str:
    try:
        return tempfile.mkdtemp(prefix="jaxfront-verify-", dir=scratch)
    except OSError as error:
        raise InputError(
            f"The rerun cannot have a folder in {scratch or tempfile.gettempdir()}: {error.strerror}. Give "
            "another with --scratch."
        ) from error


def _compared(workdir: Workdir, rerun: Workdir, faults: list[str], files: list[Path]) -> Comparison:
    comparison = determinism.diff(workdir.path, rerun.path)
    faults = faults + [
        f"{path} is not the rerun's"
        for path in files
        if not filecmp.cmp(path, rerun.path / path.name, shallow=False)
        and not (path.suffix == ".csv" and have_same_cells(path, rerun.path / path.name))
    ]
    if comparison.identical and faults:
        first = Difference(reason=f"the fingerprints agree, but {faults[0]}")
        return dataclasses.replace(comparison, identical=False, first=first)
    return comparison


def _in_local_processes(
    workdir: Workdir, count: int, flags: ProcessFlags, input_flags: Mapping[str, Any], scratch: str | None
) -> Comparison:
    """Processes add gradients in another order than one process's devices do, so the rerun needs as many."""
    say(f"Starting {count} processes on this machine, as many as the run had")
    arguments = [
        "verify",
        str(workdir.path.absolute()),
        "--json",
        f"--scratch={scratch or tempfile.gettempdir()}",
    ]
    arguments += [f"--join_timeout={flags.join_timeout}", f"--peer_timeout={flags.peer_timeout}"]
    fields = json.loads(output_of([*arguments, *as_arguments(input_flags)], count))
    return Comparison(**fields | {"first": fields["first"] and Difference(**fields["first"])})


def _rerun_train(
    options: TrainOptions, workdir: Workdir, rerun: Workdir, launch: Launch
) -> tuple[Results, list[str]]:
    stored_table = _checkpoint_digest(workdir, launch, **options.overflow(rerun.path))
    remedy = ORIGINAL_INPUT if options.data else "Use the Python that made the run."
    with launch.processes.together():
        data = read_data(options)
        workdir.check_input(data.source, data.sha256, remedy)
    is_here = workdir.description()["environment"] == describe_environment()
    results, options = workdir.finished_results(), dataclasses.replace(options, checkpoint_every=0)
    again = train(options, data, rerun, launch, earlier=results if is_here else None)
    is_same = stored_table == again["table_digest"]
    return again, [] if is_same else [f"the table in {workdir.checkpoint} is not the rerun's"]


def _checkpoint_digest(workdir: Workdir, launch: Launch, **overflow: Any) -> str:
    table = embedding.Table.restore(
        workdir.checkpoint, cache_rows=1, optimizer=optax.adagrad(0.0), mesh=launch.mesh, **overflow
    )
    return hex_digest(table_digest(table, launch))


def _rerun_cluster(
    options: ClusterOptions, workdir: Workdir, rerun: Workdir, launch: Launch
) -> tuple[Results, list[str]]:
    stored = workdir.description()["flags"]
    if stored["data"] == stored["weights"] == options.weights:  # One file, which may have moved.
        options = dataclasses.replace(options, weights=options.data)
    with contextlib.ExitStack() as stack:
        with launch.processes.together():
            data = stack.enter_context(open_input(options))
            workdir.check_input(data.source, data.sha256, ORIGINAL_INPUT)
        return cluster(data, rerun, mesh=launch.mesh), []


def _rerun_generate(
    options: GenerateOptions, workdir: Workdir, rerun: Workdir, launch: Launch
) -> tuple[Results, list[str]]:
    data = read_input(options, workdir)
    workdir.check_input(
        data.source, data.sha256, "Give the original model with --model, or the original prompts with --data."
    )
    return generate(data, rerun), []


_JOBS = {
    "train": _Job(
        TrainOptions,
        ("auc", "recall", "popularity_auc", "popularity_recall", "inertia", "table_digest"),
        lambda workdir, results: [workdir.clusters.name],
        _rerun_train,
    ),
    "cluster": _Job(
        ClusterOptions,
        ("inertia", "iterations", "levels", "digest"),
        lambda workdir, results: results["files"],
        _rerun_cluster,
    ),
    "generate": _Job(
        GenerateOptions,
        ("texts", "digest"),
        lambda workdir, results: [COMPLETIONS],
        _rerun_generate,
    ),
}
