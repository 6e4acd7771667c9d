"""Jobs of several devices, and of two real processes joined by gloo."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

from jaxfront._jobs.train._work import checkpoint_digest
from jaxfront._run.launch._launch import ALONE
from jaxfront._run.workdir._workdir import Workdir
from tests import launch

# Runs the command, from other source lines than its peer, and dies before its part of the second checkpoint.
DIES_IN_A_SAVE = """
import os, signal, sys
from jaxfront.cli._main import main
from jaxfront._io.store import _checkpoint
write = _checkpoint._write_file
def fatal_write(path, pieces):
    if path.name.startswith("generation-000002"):
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, pieces)
_checkpoint._write_file = fatal_write
main(sys.argv[1:])
"""
# Process 1 freezes with its sockets open, as a machine that loses its power does.
FREEZES = """
import os, signal
from jaxfront._run.launch._launch import start
from jaxfront._run.launch._options import ProcessFlags
launch = start(ProcessFlags(peer_timeout=4), 4)
print(launch.mesh.size, launch.processes.count, flush=True)
launch.processes.gather()
if launch.processes.index:
    os.kill(os.getpid(), signal.SIGSTOP)
launch.processes.gather()
"""
COMMAND = ("-m", "jaxfront")


def run(commands, *, environments=None, awaited=None):
    """Starts Python with each of `commands` at once, and gives the outcomes of the first `awaited`."""
    with contextlib.ExitStack() as stack:
        started = []
        for number, command in enumerate(commands):
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            environment = launch.environment(1) | (environments[number] if environments else {})
            child = subprocess.Popen(
                [sys.executable, *map(str, command)], env=environment, stdout=out, stderr=err
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            started.append((child, out, err))
        return [
            types.SimpleNamespace(status=child.wait(600), out=launch._text(out), err=launch._text(err))
            for child, out, err in started[:awaited]
        ]


def two(*commands):
    joining = [f"--coordinator={launch.free_address()}", "--num_processes=2"]
    return run([[*command, *joining, f"--process_id={number}"] for number, command in enumerate(commands)])


@pytest.mark.slow
def test_a_job_that_loses_a_process_stops_and_resumes_to_the_same_bits(
    jaxfront, finished, small, tmp_path, monkeypatch
):
    # Six processes compile the same programs, so their bits agree however those round.
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    workdir = tmp_path / "run"
    train = ["train", f"--workdir={workdir}", *small, "--steps=12", "--checkpoint_every=5"]
    survivor, victim = two([*COMMAND, *train], ["-c", DIES_IN_A_SAVE, *train])
    assert (survivor.status, victim.status) == (3, -signal.SIGKILL), survivor.err
    assert "The same commands resume it" in survivor.err
    assert json.loads((workdir / "checkpoint" / "checkpoint.json").read_text())["step"] == 5
    assert "--num_processes=2, and this one has 1" in jaxfront("train", f"--workdir={workdir}", *small).err

    first, second = two(*[[*COMMAND, *train, "--json"]] * 2)
    assert (first.status, second.status, second.out) == (0, 0, ""), first.err + second.err
    assert "Resuming from step 5\n" in first.err
    results = json.loads(first.out)
    assert (results["devices"], results["processes"]) == (2, 2)
    assert results["flops_per_step"] == finished.results["flops_per_step"]
    flops = results["samples_per_second"] / 256 * results["flops_per_step"]
    assert results["mfu"] == pytest.approx(flops / (2 * results["peak_flops"]))

    # One device does the same sums in another order, and the digest covers every shard.
    alone = jaxfront("train", f"--workdir={tmp_path / 'alone'}", *small, "--steps=12", "--json").results
    for name in ("auc", "recall", "popularity_auc", "inertia"):
        assert results[name] == pytest.approx(alone[name], rel=1e-3)
    assert (workdir / "clusters.csv").read_bytes() == (tmp_path / "alone" / "clusters.csv").read_bytes()
    assert results["table_digest"] == checkpoint_digest(Workdir(workdir), ALONE, {})

    checked = jaxfront("verify", workdir, f"--scratch={tmp_path}")  # An unbroken run, in two new processes.
    assert checked.out == "The rerun is identical: all 56 fingerprints agree bit for bit.\n", checked.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "run"]
    copy = shutil.copytree(workdir, tmp_path / "copy", ignore=shutil.ignore_patterns("*process-1*"))
    assert (jaxfront("diff", workdir, copy).status, jaxfront("diff", copy, copy).status) == (1, 1)
    assert "fingerprints.process-1.jsonl is missing" in jaxfront("verify", copy).err


@pytest.mark.slow
def test_a_refusal_on_one_process_is_a_refusal_on_all(tmp_path):
    points = Path(__file__).parents[2] / "released/e336510/inputs/points.npy"
    cluster = [*COMMAND, "cluster", f"--data={points}", "--k=2"]
    for outcome in two(*([*cluster, f"--workdir={tmp_path / name}"] for name in "ab")):
        assert outcome.status == 2, outcome.err
        assert "is not the folder that process 0 has" in outcome.err
    assert [path.name for path in tmp_path.rglob("*")] == ["a", ".lock"]


@pytest.mark.slow
def test_tasks_find_each_other_by_slurm_s_variables_and_do_not_wait_for_a_silent_one():
    address = launch.free_address()
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    step |= {"JAX_COORDINATOR_PORT": address.partition(":")[2]}
    tasks = [step | {"SLURM_PROCID": number, "SLURM_LOCALID": number} for number in "01"]
    (survivor,) = run([["-c", FREEZES]] * 2, environments=tasks, awaited=1)
    assert survivor.out == "4 2\n", survivor.err
    assert survivor.status != 0
    assert "heartbeat" in survivor.err


@pytest.mark.slow
def test_devices_that_do_not_divide_the_batch_train_the_same_model(jaxfront, finished, small, tmp_path):
    (outcome,) = run([[*COMMAND, "train", f"--workdir={tmp_path}", *small, "--devices=3"]])
    assert outcome.status == 0, outcome.err
    assert "Devices   3 of kind cpu" in outcome.out
    results = Workdir(tmp_path).stored_results()
    for name in ("auc", "recall", "popularity_auc", "inertia"):
        assert results[name] == pytest.approx(finished.results[name], rel=1e-3)
    assert "--devices was 3 and is unset" in jaxfront("train", f"--workdir={tmp_path}", *small).err


def test_one_device_is_the_run_without_the_flag(jaxfront, finished, small):
    again = jaxfront("train", f"--workdir={finished.workdir}", *small, "--devices=1", "--json")
    assert again.results == finished.results


def test_a_port_that_is_taken_is_refused(jaxfront):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        refused = jaxfront("train", f"--coordinator={address}", "--num_processes=2", "--process_id=0")
    assert (refused.status, "Give another port" in refused.err) == (2, True)
