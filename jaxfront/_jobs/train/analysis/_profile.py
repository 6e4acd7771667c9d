"""A trace of the main job's steps, for Perfetto.

It is taken of steps that carry on from the run's last checkpoint and are then thrown away. So it cannot touch
the run's bits or its timing, and a run that was short or is long finished has one as well.
"""

import contextlib
import dataclasses
import gzip
import itertools
import json
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import jax

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._io.store._atomic import atomic_write
from jaxfront._jobs.train._files import TRACE, TRACE_SCRATCH
from jaxfront._jobs.train._options import TrainFlags, TrainOptions
from jaxfront._jobs.train._trainer import Trainer
from jaxfront._jobs.train.input._pairs import Pairs
from jaxfront._run._outcome import Results
from jaxfront._run._progress import say
from jaxfront._run.launch._launch import Launch
from jaxfront._run.workdir._lines import MetricsFile
from jaxfront._run.workdir._workdir import Workdir

_WARM_UP_STEPS, _TRACED_STEPS = 30, 20


def prepare_trace(options: TrainFlags, workdir: Workdir) -> None:
    """Collective: checks that all want a trace or none does, and frees the disk of a killed one's files."""
    workdir.processes.agree({"--profile": options.profile})
    workdir.on_first(lambda: shutil.rmtree(workdir.path / TRACE_SCRATCH, ignore_errors=True))


def trace_if_asked(options: TrainFlags, pairs: Pairs, workdir: Workdir, launch: Launch) -> Results:
    """Collective: the results that `--profile` adds."""
    prepare_trace(options, workdir)
    return {"profile": _write_trace(options, pairs, workdir, launch)} if options.profile else {}


def _write_trace(options: TrainOptions, pairs: Pairs, workdir: Workdir, launch: Launch) -> Results:
    """Collective: writes `TRACE` in the workdir, and says what it covers. The options are settled."""
    processes = launch.processes
    scratch = workdir.path / TRACE_SCRATCH
    first = cast(int, options.steps) + _WARM_UP_STEPS
    say(f"Profiling {_TRACED_STEPS} further steps, which are not kept")
    options = dataclasses.replace(options, steps=first + _TRACED_STEPS, checkpoint_every=0)
    trainer = Trainer(options, pairs, workdir.checkpoint, launch)
    own = scratch / str(processes.index)
    if trainer.table.step != first - _WARM_UP_STEPS:
        raise InputError(
            f"--profile carries on from the run's last checkpoint, which is not in {workdir.checkpoint}. "
            "Put it back, or give another --workdir."
        )
    try:
        with contextlib.ExitStack() as stack:
            with processes.together():
                own.mkdir(parents=True)
                log = stack.enter_context(determinism.Recorder(own / "fingerprints.jsonl", clear_tokens=True))
            steps = trainer.steps(log, MetricsFile(None), scratch / "checkpoint")
            for _ in itertools.islice(stack.enter_context(contextlib.closing(steps)), _WARM_UP_STEPS):
                pass
            with processes.together():
                stack.enter_context(_tracing(own))
            for _ in steps:
                pass
        with processes.together():
            packed = _exported(own)
        traces = [json.loads(gzip.decompress(theirs.tobytes())) for (theirs,) in processes.gather(packed)]
        workdir.on_first(lambda: _write(workdir.path / TRACE, traces))
    finally:
        if processes.index == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    return {"trace": str(workdir.path / TRACE), "first_step": first, "steps": _TRACED_STEPS}


@contextlib.contextmanager
def _tracing(folder: Path) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # A span for every Python call would slow the host's stages severalfold.
    try:
        jax.profiler.start_trace(folder, profiler_options=options)
    except RuntimeError as error:
        raise InputError(
            f"--profile cannot start JAX's profiler ({error}). The run is stored. Leave --profile out if "
            "another profiler is running: that one gets the same spans."
        ) from error
    try:
        yield
    finally:
        try:
            jax.profiler.stop_trace()
        except jax.errors.JaxRuntimeError as error:
            raise OSError(f"JAX's profiler cannot write to {folder} ({error}). The run is stored.") from error


def _exported(folder: Path) -> bytearray:
    """The profiler does not report every failed write, but gzip's checksum shows one."""
    try:
        (path,) = folder.rglob("*.trace.json.gz")
        gzip.decompress(packed := path.read_bytes())
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
        packed = b""
    if not packed:
        raise OSError(f"JAX's profiler left no whole trace in {folder}. The run is stored. Is the disk full?")
    return bytearray(packed)


def _write(path: Path, traces: Sequence[Json]) -> None:
    """Joins the processes' traces. Each numbers its devices alike, and counts time from its own start."""
    events = []
    pids: dict[tuple[int, int], int] = {}
    for process, trace in enumerate(traces):
        for event in filter(None, trace["traceEvents"]):  # XLA ends the list with an empty one.
            event["pid"] = pids.setdefault((process, event["pid"]), len(pids) + 1)
            if len(traces) > 1 and event["name"] == "process_name":
                event["args"]["name"] = f"process {process} {event['args']['name']}"
            events.append(event)
    with atomic_write(path) as file:
        file.write(gzip.compress(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}).encode()))
