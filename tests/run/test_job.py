"""A job that defines only what it computes gets all that is written against the protocol."""

import ast
import csv
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxfront as package
from jaxfront import embedding
from jaxfront._io.store._document import write_document
from jaxfront._jobs._registry import JOBS
from jaxfront._run._job import Job
from jaxfront._run._runner import run_job
from jaxfront._run.options import _shared
from jaxfront._run.sweep import _sweep
from jaxfront._run.workdir._workdir import RESULTS
from jaxfront.cli import _main
from jaxfront.pallas.cache._layout import WAYS
from tests.run import toy_jobs

SOURCE = Path(package.__file__).parent


@pytest.fixture(autouse=True)
def _with_toys(jaxfront, tmp_path, monkeypatch):
    jobs = {**JOBS, "walk": toy_jobs.Walk(), "count": toy_jobs.Count()}
    monkeypatch.setattr(_main, "COMMANDS", _main.commands_for(jobs))
    monkeypatch.setattr(_sweep, "exit_status", lambda arguments: jaxfront(*arguments).status)
    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_text("a bb bb ccc")


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_it_has_help(jaxfront):
    assert re.search(r"\n  walk +Take a random walk.\n", jaxfront("--help").out)
    assert re.search(r"--steps +How many steps to take. Default: 6.", jaxfront("walk", "--help").out)
    assert jaxfront("walk", "--help").out.endswith(".\n\nEach step is at most 1 long.\n")


def test_it_prints_its_results_and_keeps_them(jaxfront, monkeypatch):
    position = sum((toy_jobs.stride(0, step) for step in range(6)), 0.0)
    results = jaxfront("walk", "--json").results
    assert results == {"position": pytest.approx(position), "workdir": "runs/walk"}
    monkeypatch.delattr(toy_jobs, "stride")
    again = jaxfront("walk")
    assert (again.out, "stored results" in again.err) == (f"position  {results['position']}\n", True)
    assert "--seed was 0 and is 1" in jaxfront("walk", "--seed=1").err
    assert "--steps was 6 and is 5" in jaxfront("walk", "--steps=5").err


def test_without_a_workdir_it_leaves_nothing(jaxfront):
    assert jaxfront("count", "--shortest=2", "--json").results == {"words": 3}
    assert os.listdir() == ["words.txt"]


def test_it_resumes_from_its_last_checkpoint_to_the_same_bits(jaxfront, monkeypatch):
    whole = jaxfront("walk", "--workdir=whole", "--steps=9", "--json").results
    stride, taken = toy_jobs.stride, []

    def interrupted(seed, step):
        taken.append(step)
        if taken == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return stride(seed, step)

    monkeypatch.setattr(toy_jobs, "stride", interrupted)
    assert jaxfront("walk", "--workdir=w").status == 130
    assert "Finish it with: jaxfront walk --workdir=" in jaxfront("verify", "w").err
    assert "Resuming from step 2" in jaxfront("walk", "--workdir=w").err
    longer = jaxfront("walk", "--workdir=w", "--steps=9", "--checkpoint_every=5", "--json").results
    assert taken == [0, 1, 2, 3, 2, 3, 4, 5, 6, 7, 8]
    assert longer["position"] == whole["position"]
    assert Path("w/metrics.jsonl").read_bytes() == Path("whole/metrics.jsonl").read_bytes()
    assert jaxfront("diff", "w", "whole").out.startswith("The runs are identical: all 9 fingerprints")


def test_verify_and_diff_find_the_first_step_that_differs(jaxfront, monkeypatch):
    jaxfront("walk", "--workdir=w")
    assert jaxfront("verify", "w", "--scratch=.").status == 0
    stride = toy_jobs.stride
    monkeypatch.setattr(toy_jobs, "stride", lambda seed, step: stride(seed, step) + 1e-12 * (step == 4))
    jaxfront("walk", "--workdir=changed")
    for command in (["verify", "w", "--scratch=."], ["diff", "w", "changed"]):
        outcome = jaxfront(*command, "--json")
        first = outcome.results["first"]
        assert (outcome.status, first["step"], first["tensor"]) == (1, 4, "position")


def test_without_steps_verify_and_diff_compare_results_input_and_outputs(jaxfront):
    jaxfront("count", "--workdir=a")
    jaxfront("count", "--workdir=b", "--shortest=3")
    assert jaxfront("diff", "a", "b").out.startswith("The runs differ: words is 4 and 1.")
    Path("words.txt").rename("moved.txt")
    Path("words.txt").write_text("other words")
    assert "is not what the run" in jaxfront("verify", "a").err
    assert jaxfront("verify", "a", "--data=moved.txt").status == 0
    Path("a/kept.txt").write_text("edited")
    outcome = jaxfront("verify", "a", "--data=moved.txt", "--scratch=.")
    assert (outcome.status, "kept.txt is not the rerun's" in outcome.out) == (1, True)


def test_asking_where_an_output_is_leaves_a_finished_run_finished(jaxfront, monkeypatch):
    monkeypatch.setattr(toy_jobs.Count, "summary", lambda self, run, results: [str(run.output("kept.txt"))])
    for _ in range(2):
        assert jaxfront("count", "--workdir=w").out == "w/kept.txt\n"
        assert Path("w/results.json").exists()


def test_results_under_other_keys_differ_but_a_later_release_may_add_some(jaxfront, monkeypatch):
    for workdir, words in {"a": "a", "b": "b", "both": "ab"}.items():
        results = {"letters": 1, "counts": dict.fromkeys(words, 1)}
        monkeypatch.setattr(toy_jobs.Count, "run", lambda self, run, results=results: results)
        jaxfront("count", f"--workdir={workdir}")
    assert jaxfront("diff", "a", "b").out.startswith('The runs differ: a key of counts is "a" and "b".')
    assert jaxfront("diff", "a", "both").status == 0


def test_both_runs_results_are_made_comparable(jaxfront, monkeypatch):
    monkeypatch.setattr(toy_jobs.Walk, "comparable", lambda self, results: {"end": results["position"]})
    jaxfront("walk", "--workdir=w")
    assert jaxfront("verify", "w", "--scratch=.").status == 0
    write_document(Path("w/results.json"), RESULTS, {"position": 7})
    outcome = jaxfront("verify", "w", "--scratch=.")
    assert (outcome.status, "end in w/results.json is 7" in outcome.out) == (1, True)


def test_it_overwrites_no_file_of_the_user(jaxfront):
    Path("w").mkdir()
    Path("w/kept.txt").write_text("mine")
    assert "kept.txt would be overwritten" in jaxfront("count", "--workdir=w").err
    assert Path("w/kept.txt").read_text() == "mine"


def test_it_is_swept_and_drawn(jaxfront):
    swept = jaxfront("sweep", "count", "--workdir=s/count", "--shortest=1", "--shortest=3")
    assert [line.split() for line in swept.out.splitlines()[:3]] == [
        ["workdir", "state", "words"],
        ["shortest=1", "finished", "4"],
        ["shortest=3", "finished", "1"],
    ]
    jaxfront("sweep", "walk", "--workdir=s/walk", "--checkpoint_every=1", "--checkpoint_every=4")
    first, second = table("s/walk/sweep.csv")
    assert first["position"] == second["position"] != ""

    assert jaxfront("figures", "s", "--json").results["figures"].keys() == {"words", "divergence_by_step"}
    assert [list(row.values()) for row in table("figures/words.csv")] == [["1", "4"], ["3", "1"]]
    (span,) = table("figures/divergence_by_step.csv")
    assert [span[name] for name in ("name", "first", "last", "state")] == ["position", "0", "5", "same"]


def test_a_script_s_runs_are_compared_and_say_how_to_finish_them(jaxfront):
    class Outside(toy_jobs.Count):
        """Not in the registry."""

        name, script = "outside", "python -m outside"

    for workdir, shortest in (("a", 1), ("b", 3)):
        run_job(Outside(), toy_jobs.CountOptions(workdir=workdir, shortest=shortest), JOBS)
    assert "words is 4 and 1" in jaxfront("diff", "a", "b").out
    assert "verify reruns only jaxfront's commands" in jaxfront("verify", "a").err
    Path("b/results.json").unlink()
    assert "Finish it with: python -m outside --workdir=" in jaxfront("diff", "a", "b").err


@pytest.mark.slow
def test_one_folder_and_one_line_make_a_command():
    jobs = shutil.copytree(SOURCE, "copy/jaxfront") + "/_jobs"
    Path(jobs, "toy").mkdir()
    shutil.copy(toy_jobs.__file__, Path(jobs, "toy/_job.py"))
    registry = Path(jobs, "_registry.py")
    registry.write_text(registry.read_text().replace("_LISTED = (\n", '_LISTED = (\n    "toy:Count",\n'))
    command = [sys.executable, "-m", "jaxfront", "sweep", "count", "--shortest=2", "--json"]
    variables = os.environ | {"PYTHONPATH": os.path.abspath("copy")}
    outcome = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    assert [point["results"] for point in json.loads(outcome.stdout)["points"]] == [{"words": 3}]


class Undecorated(_shared.WorkdirFlags):
    side: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithoutRole(_shared.WorkdirFlags):
    side: float = 1.0


@pytest.mark.parametrize(
    ("missing", "replaced", "message"),
    [
        ("name", {}, "a `name`"),
        ("__doc__", {}, "a docstring"),
        ("options", {}, "`options`"),
        ("run", {}, "abstract method '?run"),
        (None, {"options": Undecorated}, "a frozen dataclass"),
        (None, {"options": WithoutRole}, "its option `side`"),
    ],
)
def test_a_job_that_lacks_a_piece_is_told_which(missing, replaced, message):
    whole = {"name": "a", "__doc__": "A.", "options": _shared.WorkdirFlags, "run": lambda self, run: {}}
    type("Whole", (Job,), whole)()
    with pytest.raises(TypeError, match=message):
        type("Lacking", (Job,), {name: whole[name] for name in whole if name != missing} | replaced)()


def test_only_the_jobs_and_the_migration_name_a_job():
    paths = [path for folder in ("_run", "cli") for path in (SOURCE / folder).rglob("*.py")]
    naming = {
        path.name
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in JOBS
    }
    assert naming == {"_migration.py"}


def test_the_options_spell_the_cache_as_the_library_does():
    assert (_shared.POLICIES, _shared.BUCKET_ROWS) == (embedding.POLICIES, WAYS)
