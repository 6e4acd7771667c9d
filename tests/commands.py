"""Fixtures that run the command, for the tests of `cli`, `_jobs` and `_run`."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import types

import numpy as np
import pytest


def run(*arguments):
    """Runs the command in this process. Measuring the peak, which takes a second, is left to one test."""
    from jaxfront import cost
    from jaxfront.cli._main import main

    out, err = io.StringIO(), io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        patch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
        patch.setattr(cost, "device_roofline", lambda *_: cost.Roofline(1e11, "measured", 1e10, "measured"))
        status = main([str(argument) for argument in arguments])
    results = json.loads(out.getvalue()) if "--json" in arguments and status < 2 else None
    return types.SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue(), results=results)


@pytest.fixture(scope="session")
def jaxfront():
    return run


# Runs the command, and kills it just before the given rename: the moment at which a file would commit.
KILLED_RUN = """
import os, signal, sys
from jaxfront.cli._main import main
name, count, replace = sys.argv[1], int(sys.argv[2]), os.replace
def fatal_replace(source, target):
    global count
    count -= os.path.basename(target) == name
    if count == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = fatal_replace
main(sys.argv[3:])
"""


@pytest.fixture(scope="session")
def killed():
    def killed(name, count, *arguments):
        """Returns what the command wrote to standard error."""
        command = [sys.executable, "-c", KILLED_RUN, name, str(count), *arguments]
        outcome = subprocess.run(command, capture_output=True, text=True)
        assert outcome.returncode == -signal.SIGKILL, outcome.stderr
        return outcome.stderr

    return killed


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """600 users, each of whom keeps to one of four groups of 30 items."""
    random = np.random.default_rng(0)
    rows = [
        f"{user - 300},g{user % 4} é{item:03}" for user in range(600) for item in random.integers(30, size=12)
    ]
    path = tmp_path_factory.mktemp("data") / "clicks.csv"
    path.write_text("\n".join(["user,item", *rows]), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def small(data):
    """The flags of a run that takes a moment."""
    flags = "--steps=150 --dim=8 --batch_size=256 --negatives=32 --clusters=4 --checkpoint_every=50"
    return [f"--data={data}", *flags.split(), "--nofigures"]


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """A finished run, which tests must not change."""
    workdir = tmp_path_factory.mktemp("finished")
    outcome = run("train", f"--workdir={workdir}", *small, "--json")
    assert outcome.status == 0, outcome.err
    return types.SimpleNamespace(workdir=workdir, results=outcome.results)
