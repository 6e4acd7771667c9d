"""The workdirs of commands without steps."""

import json
import os
import pathlib
import shutil
import sys

import numpy as np
import pytest

from jaxfront import cost
from jaxfront._io.store._document import read_document, write_document
from jaxfront._run.sweep import _sweep
from jaxfront._run.workdir import _workdir

MODEL = """
import jax
step = jax.jit(lambda x: x @ x)
arguments = (jax.ShapeDtypeStruct((64, 64), "bfloat16"),)
"""
LINK = "--intra_node_bandwidth=400 --intra_node_latency=1 --devices_per_node=8"
# A command, a flag that changes its result, and its data.
CASES = {
    "replay": ("--trace=loop.txt --cache_rows=128,256 --policy=LRU", "--batch_size=2", "loop.txt"),
    "collective fit": ("--data=a.csv,b.csv", "--op=all_reduce", "b.csv"),
    "plan": (
        f"--function=model.py:step --mesh=data=2 --device=X --data=a.csv {LINK} --peak_flops=1e12 "
        "--memory_size=1 --memory_bandwidth=1",
        "--intra_node_latency=2",
        "a.csv",
    ),
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("loop.txt", np.arange(2000) % 200, "%d")
    (tmp_path / "model.py").write_text(MODEL)
    for name, op in [("a.csv", "all_reduce"), ("b.csv", "all_gather")]:
        rows = "".join(f"{op},{2**bit},4,4,{1e-5 + 2**bit / 1e9}\n" for bit in range(10, 14))
        (tmp_path / name).write_text("op,nbytes,devices,devices_per_node,seconds\n" + rows)


@pytest.mark.parametrize("name", CASES)
def test_a_workdir_keeps_replays_and_guards_the_run(jaxfront, tmp_path, monkeypatch, name):
    flags, change, data = CASES[name]
    command = [*name.split(), *flags.split()]
    first = jaxfront(*command, "--workdir=w", "--json").results
    stored = json.loads(pathlib.Path("w/results.json").read_text())
    assert all(stored[key] == first[key] for key in first.keys() - {"workdir", "profile"})

    again = jaxfront(*command, "--workdir=w")
    assert "stored results" in again.err
    assert again.out.startswith(pathlib.Path("w/summary.txt").read_text())
    assert change.partition("=")[0] + " was" in jaxfront(*command, change, "--workdir=w").err

    monkeypatch.chdir(tmp_path / "w")
    assert jaxfront("verify", ".").out.startswith("The rerun is identical")
    assert jaxfront(*name.split(), "--flagfile=flags.txt", "--workdir=../twin").status == 0
    assert jaxfront("diff", ".", "../twin").status == 0

    monkeypatch.chdir(tmp_path)
    path = tmp_path / data
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    assert "other data" in jaxfront(*command, "--workdir=w").err
    assert "is not what the run" in jaxfront("verify", "w").err


def test_a_stored_plan_is_refused_once_a_module_that_it_imports_has_changed(jaxfront, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    pathlib.Path("model.py").write_text("from plan_width import N\n" + MODEL.replace("64", "N"))
    command = ["plan", "--function=model.py:step", "--mesh=data=1", "--device=NVIDIA H200", "--json"]

    def planned(width, workdir):
        pathlib.Path("plan_width.py").write_text(f"N = {width}")
        os.utime("plan_width.py", (0, 0))
        outcome = jaxfront(*command, f"--workdir={workdir}")
        del sys.modules["plan_width"]
        return outcome

    assert planned(32, "w").results["model_flops"] == 2 * 32**3
    assert "no longer hold" in planned(64, "w").err
    assert json.loads(pathlib.Path("w/results.json").read_text())["model_flops"] == 2 * 32**3


def test_a_sweep_asks_a_finished_plan_again(jaxfront, monkeypatch):
    monkeypatch.setattr(_sweep, "exit_status", lambda arguments: jaxfront(*arguments).status)
    pathlib.Path("model.py").write_text(MODEL.replace("64", "int(open('width').read())"))
    command = ["sweep", "plan", "--function=model.py:step", "--mesh=data=1", "--device=TPU v4", "--workdir=s"]
    for width, has_failed in (("8", False), ("16", True)):
        pathlib.Path("width").write_text(width)
        assert bool(jaxfront(*command).status) == has_failed


def test_verify_and_diff_name_the_first_result_that_differs(jaxfront, finished):
    for policy in ("lru", "lfu"):
        jaxfront(
            "replay", "--trace=loop.txt", "--cache_rows=128", f"--policy={policy}", f"--workdir={policy}"
        )
    outcome = jaxfront("diff", "lru", "lfu")
    assert outcome.status == 1
    assert 'policy is "lru" and "lfu"' in outcome.out
    assert "logs no fingerprints" in jaxfront("diff", finished.workdir, "lru").err

    path = pathlib.Path("lru/results.json")
    results = read_document(path, _workdir.RESULTS)
    results["results"][0]["hits"] = 7
    write_document(path, _workdir.RESULTS, results)
    pathlib.Path("loop.txt").rename("moved.txt")
    outcome = jaxfront("verify", "lru", "--data=moved.txt")
    assert (outcome.status, outcome.out) == (1, "The rerun differs: results[0].hits is 7 and 0.\n")


def test_a_summary_that_the_user_saved_changes_nothing(jaxfront, finished):
    shutil.copytree(finished.workdir, "copy")
    pathlib.Path("copy/summary.txt").write_text("mine")
    assert jaxfront("diff", finished.workdir, "copy", "--json").results["basis"] == "digest"


def test_a_refused_run_leaves_the_folder_free(jaxfront):
    command = ["replay", "--trace=loop.txt", "--workdir=w"]
    assert jaxfront(*command, "--cache_rows=100000000000000").status == 2
    assert jaxfront(*command, "--cache_rows=128").status == 0


def test_a_measurement_is_kept_and_not_made_again(jaxfront, monkeypatch):
    timings = iter(cost.read_measurements("a.csv"))
    monkeypatch.setattr(cost, "measure_collectives", lambda *_, **__: list(timings))
    first = jaxfront("collective", "measure", "--op=all_reduce", "--workdir=w", "--json").results
    assert first["profile"] == "w/profile.json"
    assert not pathlib.Path("collectives.json").exists()
    assert jaxfront("collective", "measure", "--op=all_reduce", "--workdir=w", "--out=p.json").status == 0
    assert cost.Profile.load("p.json") == cost.fit_profile(cost.read_measurements("a.csv"))
    assert "timings" in jaxfront("verify", "w").err
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert (
        "NCCL_P2P_DISABLE was None" in jaxfront("collective", "measure", "--op=all_reduce", "--workdir=w").err
    )
