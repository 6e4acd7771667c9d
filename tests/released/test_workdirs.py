"""The workdirs of the release open, resume, verify and draw.

Bits repeat on one kind of CPU with one set of versions. Elsewhere, the runs are compared up to rounding.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from jaxfront import cost, determinism, embedding
from jaxfront._run.sweep import _sweep
from tests import launch, tiny_model
from tests.released.write import JOBS, MEASURE, OTHERS, SWEEP, instruction_set

COMMANDS = JOBS | OTHERS
# What a user must add to a run's command, by the changelog.
UPGRADES = {"windows_1252": ["--encoding=windows-1252"]}


def document(path):
    content = json.loads(Path(path).read_bytes())
    return {key: value for key, value in content.items() if key not in ("format", "version", "sha256")}


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def bits_must_repeat(environment_changes):
    is_same_cpu = Path("instruction_set.txt").read_text() == instruction_set()
    return is_same_cpu and not environment_changes.keys() - {"jaxfront"}


def table_rows(workdir):
    table = embedding.Table.restore(workdir / "checkpoint", cache_rows=128, optimizer=optax.adagrad(0.1))
    return table.read(table.ids())


def assert_same_run(stored, new):
    comparison = determinism.diff(stored, new)
    if bits_must_repeat(comparison.environment):
        assert comparison.identical, comparison.first
    command = document(stored / "environment.json")["command"]
    if command == "train":
        for feature, expected in table_rows(stored).items():
            np.testing.assert_allclose(table_rows(new)[feature], expected, atol=1e-4)
        assert rows(new / "clusters.csv") == rows(stored / "clusters.csv")
    elif command == "cluster":
        np.testing.assert_array_equal(np.load(new / "labels.npy"), np.load(stored / "labels.npy"))
        np.testing.assert_allclose(
            np.load(new / "centroids.npy"), np.load(stored / "centroids.npy"), rtol=1e-5
        )
    else:
        assert lines(new / "completions.jsonl") == lines(stored / "completions.jsonl")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_gives_the_stored_results(jaxfront, name):
    stored = document(f"finished/{name}/results.json")
    command = [*COMMANDS[name].split(), *UPGRADES.get(name, [])]
    outcome = jaxfront(*command, f"--workdir=finished/{name}", "--json")
    assert outcome.status == 0, outcome.err
    assert {key: outcome.results[key] for key in stored} == stored


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_verifies(jaxfront, tmp_path, name):
    workdir = Path("finished", name)
    outcome = jaxfront("verify", workdir, f"--scratch={tmp_path}", *UPGRADES.get(name, []), "--json")
    assert outcome.status in (0, 1), outcome.err
    assert outcome.results["records"] > 0
    if not outcome.results["identical"]:
        assert not bits_must_repeat(outcome.results["environment"]), outcome.results["first"]
        if outcome.results["basis"] == "results":
            assert "_error" in outcome.results["first"]["reason"]  # Of a fit, which is rounded.
        else:
            assert_same_run(workdir, *tmp_path.glob("jaxfront-verify-*"))


@pytest.mark.parametrize(("name", "step"), [("train", 8), ("cluster", 2), ("generate", 3)])
def test_a_killed_run_resumes_to_the_finished_one(jaxfront, name, step):
    killed = Path("killed", name)
    outcome = jaxfront(
        name, f"--workdir={killed}", f"--flagfile={killed}/flags.txt", *["--nofigures"] * (name == "train")
    )
    assert outcome.status == 0, outcome.err
    assert f"Resuming from step {step}\n" in outcome.err
    assert_same_run(Path("finished", name), killed)


@pytest.mark.parametrize("name", ["train", "windows_1252", "clicks", "pair_totals"])
def test_a_finished_run_trains_on_as_it_began(jaxfront, name):
    stored = document(f"finished/{name}/results.json")
    for steps in (14, 16):  # The second finds the workdir as this release leaves it.
        command = [*COMMANDS[name].split(), *UPGRADES.get(name, []), f"--steps={steps}"]
        outcome = jaxfront(*command, f"--workdir=finished/{name}", "--json")
        assert f"Resuming from step {steps - 2}\n" in outcome.err
        assert (outcome.results["steps"], outcome.results["pairs"]) == (steps, stored["pairs"])


def test_the_stored_results_are_those_of_the_input():
    pairs = rows("inputs/pairs.csv")
    trained = table_rows(Path("finished/train"))
    assert {name: len(trained[name]) for name in trained} == {
        name: len({pair[name] for pair in pairs}) for name in trained
    }

    points, centroids = np.load("inputs/points.npy"), np.load("finished/cluster/centroids.npy")
    squares = ((points[:, None].astype("f8") - centroids) ** 2).sum(axis=2)
    np.testing.assert_array_equal(np.load("finished/cluster/labels.npy"), squares.argmin(axis=1))
    assert document("finished/cluster/results.json")["inertia"] == pytest.approx(squares.min(axis=1).sum())

    tensors = tiny_model.random_tensors(tiny_model.CONFIG)
    for line in lines("finished/generate/completions.jsonl"):
        fed = [tiny_model.BEGIN, *line["prompt"].encode(), *line["tokens"][:-1]]
        logits = tiny_model.reference_logits(tiny_model.CONFIG, tensors, fed)
        assert logits[-3:].argmax(axis=1).tolist() == line["tokens"]


def test_measured_collectives_open():
    (curve,) = cost.Profile.load("finished/measure/profile.json").curves
    (stored,) = document("finished/measure/profile.json")["curves"]
    assert (curve.op, curve.devices, curve.nbytes) == ("all_reduce", 2, (1024, 2048, 4096))
    assert list(curve.seconds) == stored["points"]["seconds"]


@pytest.mark.slow
def test_measuring_again_gives_the_stored_timings():
    command = [sys.executable, "-m", "jaxfront", *MEASURE.split(), "--workdir=finished/measure", "--json"]
    variables = launch.environment(1) | {"XLA_FLAGS": "", "NCCL_VERSION": "The release did not record it."}
    outcome = subprocess.run(command, env=variables, capture_output=True, text=True)
    if document("finished/measure/environment.json")["environment"]["jaxlib"] != jax.lib.__version__:
        assert "when jaxlib was" in outcome.stderr
        return
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout)["curves"] == document("finished/measure/results.json")["curves"]


@pytest.mark.slow
def test_a_sweep_keeps_its_points_and_takes_another(jaxfront, monkeypatch):
    monkeypatch.setattr(_sweep, "exit_status", lambda arguments: jaxfront(*arguments).status)
    stored = rows("sweep/sweep.csv")
    outcome = jaxfront(*SWEEP.split(), "--cache_rows=384", "--workdir=sweep")
    assert outcome.status == 0, outcome.err
    assert "Warning" not in outcome.err
    *old, new = rows("sweep/sweep.csv")
    assert [{column: row[column] for column in stored[0]} for row in old] == stored
    assert (new["workdir"], new["state"]) == ("cache_rows=384", "finished")


def test_figures_are_drawn_again_in_their_folder(jaxfront):
    stored = rows("figures/hit_rate.csv")
    outcome = jaxfront("figures", "sweep", "--out=figures")
    assert outcome.status == 0, outcome.err
    assert rows("figures/hit_rate.csv") == stored
    assert Path("figures/hit_rate.png").read_bytes()[16:20] == (975).to_bytes(4)  # 3.25 inches, and not 3


@pytest.mark.slow
def test_every_run_is_drawn_with_its_numbers(jaxfront):
    finished = [f"finished/{name}" for name in (*JOBS, "replay", "fit", "measure", "plan")]
    outcome = jaxfront("figures", *finished, "killed", "--out=all", "--json")
    assert outcome.status == 0, outcome.err
    drawn = {name: rows(files["csv"]) for name, files in outcome.results["figures"].items()}

    logged = lines("finished/train/metrics.jsonl") + lines("killed/train/metrics.jsonl")
    assert [float(row["loss"]) for row in drawn["training"]] == [line["loss"] for line in logged]
    timings = [float(row["seconds"]) for row in rows("inputs/timings.csv")]
    assert [
        float(row["measured_seconds"]) for row in drawn["collectives"] if row["measured_seconds"]
    ] == timings
    replayed, trained = (document(f"finished/{name}/results.json") for name in ("replay", "train"))
    assert [float(row["hit_rate"]) for row in drawn["hit_rate"]] == [replayed["hit_rate"]]
    assert [float(row["peak_flops"]) for row in drawn["roofline"]] == [trained["peak_flops"]]
    for name in ("divergence", "divergence_by_step"):
        assert {row["state"] for row in drawn[name]} - {"one_run"} == {"same"}
    assert {"collectives_simulated", "kmeans_timeline", "planned_mfu"} <= drawn.keys()


def test_a_fit_with_another_profile_does_not_verify(jaxfront):
    Path("finished/measure/profile.json").replace("finished/fit/profile.json")
    outcome = jaxfront("verify", "finished/fit")
    assert (outcome.status, "profile.json is not the profile" in outcome.err) == (2, True)


def test_stored_flags_are_read_without_the_package_for_encodings(jaxfront, monkeypatch):
    monkeypatch.setitem(sys.modules, "webencodings", None)
    outcome = jaxfront("verify", "finished/plan")
    assert outcome.status == 0, outcome.err
