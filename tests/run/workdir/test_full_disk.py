"""A job that finds the disk full says which file it was writing, and goes on once there is room."""

import contextlib
import io
import os
import resource
import shutil
import tempfile

import jax
import numpy as np
import pytest
from jax._src import profiler

from jaxfront import determinism, embedding
from jaxfront._jobs.train.analysis._clusters import item_rows
from jaxfront._jobs.train.input._interactions import read_interactions
from jaxfront._run.workdir._lines import metrics_file
from jaxfront._run.workdir._workdir import Workdir
from jaxfront.cli._main import main
from tests.embedding.optimizers import SGD


@contextlib.contextmanager
def no_room():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def write_metrics(folder):
    with no_room(), metrics_file(folder / "metrics.jsonl", resume_at=0) as metrics:
        metrics.append(step=0)


def write_fingerprints(folder):
    with contextlib.ExitStack() as disk, determinism.Recorder(folder / "fingerprints.jsonl") as log:
        log.record(0, {"loss": np.float32(1)})
        disk.enter_context(no_room())


def write_items(folder):
    table = embedding.Table(2, cache_rows=128, optimizer=SGD)
    with no_room(), item_rows(table, 4, 2, Workdir(folder)):
        pass


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_metrics, "metrics.jsonl"),
        (write_fingerprints, "fingerprints.jsonl"),
        (write_items, ".items.npy"),
    ],
)
def test_a_file_that_is_written_in_pieces_is_named(tmp_path, write, name):
    with pytest.raises(OSError, match="too large") as caught:
        write(tmp_path)
    assert caught.value.filename == str(tmp_path / name)


@pytest.mark.parametrize("nbytes", [10, 2**14])
def test_the_copy_of_a_pipe_is_named(tmp_path, monkeypatch, nbytes):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    reader, writer = os.pipe()
    os.write(
        writer, b"PAR1\x15\x04".ljust(nbytes, b"\0")
    )  # Parquet is read from its end, and so from a copy.
    os.close(writer)
    with open(reader), pytest.raises(ValueError, match=f"no room in {tmp_path} .*too large"), no_room():
        read_interactions(f"/dev/fd/{reader}")


def test_standard_output_is_named(tmp_path):
    said, file = io.StringIO(), (tmp_path / "out").open("w")
    with no_room(), file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(said):
        status = main(["--version"])
    assert (status, "stdout" in said.getvalue()) == (3, True)


def test_a_trace_that_cannot_be_written_loses_no_run(jaxfront, finished, small, tmp_path, monkeypatch):
    workdir = shutil.copytree(finished.workdir, tmp_path / "run")
    monkeypatch.setattr(jax.profiler, "stop_trace", no_room()(jax.profiler.stop_trace))
    outcome = jaxfront("train", f"--workdir={workdir}", *small, "--profile")
    profiler._profile_state.reset()  # JAX takes a trace that it could not write to be running still.
    assert (outcome.status, "Traceback" in outcome.err) == (3, False), outcome.err
    assert str(workdir / ".trace-scratch") in outcome.err
    assert (
        jaxfront("train", f"--workdir={workdir}", *small, "--json").results["table_digest"]
        == finished.results["table_digest"]
    )
