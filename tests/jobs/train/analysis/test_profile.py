import gzip
import json
import shutil

import jax
import pytest

from jaxfront._jobs.train._trainer import Trainer
from jaxfront._jobs.train.analysis import _profile


def events_of(path):
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def test_a_trace_has_every_stage_within_its_step_and_changes_no_file(jaxfront, finished, small, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    shutil.copytree(finished.workdir, tmp_path, dirs_exist_ok=True)
    before, trace = contents(), tmp_path / "trace.json.gz"
    outcome = jaxfront("train", f"--workdir={tmp_path}", *small, "--profile")
    assert f"Profile   {trace}, of 20 further steps" in outcome.out
    assert contents() == before | {trace: trace.read_bytes()}

    events = events_of(trace)
    assert {event["ph"] for event in events} <= {"M", "X", "i"}
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"])
    steps = [span for span in spans if span["name"] == "train"]
    assert [int(step["args"]["step_num"]) for step in steps] == list(range(180, 200))
    stages = ["lookup", "draw", "step", "update", "fingerprints", "checkpoint"]

    def within(step):
        inside = (span for span in spans if 0 <= span["ts"] - step["ts"] <= step["dur"])
        return [span["name"] for span in inside if span["name"] in stages]

    assert within(steps[0]) == stages[:-1]
    assert within(steps[-1]) == [stage for stage in stages if stage != "draw"]
    assert any(span.get("args", {}).get("hlo_module") == "jit_train_step" for span in spans)
    assert not any("compile" in span["name"].lower() for span in spans)


def test_the_next_run_deletes_what_a_killed_profile_left(jaxfront, finished, small, tmp_path):
    shutil.copytree(finished.workdir, tmp_path, dirs_exist_ok=True)
    shutil.copytree(finished.workdir / "checkpoint", tmp_path / ".trace-scratch" / "checkpoint")
    assert jaxfront("train", f"--workdir={tmp_path}", *small).status == 0
    assert [path.name for path in tmp_path.glob(".*")] == [".lock"]


def test_a_longer_run_frees_that_room_before_it_trains(jaxfront, finished, small, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    shutil.copytree(finished.workdir, tmp_path, dirs_exist_ok=True)
    shutil.copytree(finished.workdir / "checkpoint", tmp_path / ".trace-scratch" / "checkpoint")
    monkeypatch.setattr(Trainer, "train", interrupt)
    assert jaxfront("train", f"--workdir={tmp_path}", *small, "--steps=151").status == 130
    assert not (tmp_path / ".trace-scratch").exists()


def test_a_run_without_its_checkpoint_is_not_trained_again_for_a_trace(jaxfront, finished, small, tmp_path):
    shutil.copytree(finished.workdir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint"))
    outcome = jaxfront("train", f"--workdir={tmp_path / 'run'}", *small, "--profile")
    assert (outcome.status, "last checkpoint" in outcome.err) == (2, True)


def test_another_profiler_gets_the_spans_and_is_not_disturbed(jaxfront, small, tmp_path):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path / "mine", profiler_options=options):
        outcome = jaxfront("train", f"--workdir={tmp_path / 'run'}", *small, "--steps=2", "--profile")
    assert (outcome.status, "Leave --profile out" in outcome.err) == (2, True)
    assert (tmp_path / "run" / "results.json").exists()
    assert [path.name for path in (tmp_path / "run").glob(".*")] == [".lock"]
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    assert {"train", "update", "checkpoint"} <= {event.get("name") for event in events_of(trace)}


@pytest.mark.parametrize(("count", "names"), [(1, ["host"]), (2, ["process 0 host", "process 1 host"])])
def test_each_process_keeps_its_own_tracks(tmp_path, count, names):
    def trace(number):
        name = {"ph": "M", "pid": 701, "name": "process_name", "args": {"name": "host"}}
        return {"traceEvents": [name, {"ph": "X", "pid": 701, "name": str(number)}, {}]}

    _profile._write(tmp_path / "trace", [trace(number) for number in range(count)])
    events = events_of(tmp_path / "trace")
    tracks = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert [tracks[event["pid"]] for event in events if event["ph"] == "X"] == names
