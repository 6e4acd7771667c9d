"""A run that goes on under another set-up."""

import itertools
import json
import shutil

import jax
import pytest

from jaxfront import determinism
from jaxfront._jobs.train.figures import _roofline
from tests.figures.checks import numbers
from tests.figures.workdirs import read


@pytest.fixture
def longer(jaxfront, finished, small, tmp_path):
    """Takes a copy of the finished run on from step 150."""
    workdir = shutil.copytree(finished.workdir, tmp_path / "run")
    return lambda steps, *flags: jaxfront(
        "train", f"--workdir={workdir}", *small, f"--steps={steps}", *flags, "--json"
    )


def rate_from(step, workdir):
    """In samples a second, from the windows that `metrics.jsonl` has timed."""
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    timed = [
        (b["step"] - a["step"], b["samples_per_second"])
        for a, b in itertools.pairwise(lines)
        if b["step"] >= step and b["samples_per_second"]
    ]
    return sum(steps for steps, _ in timed) / sum(steps / rate for steps, rate in timed)


def test_the_speed_is_that_of_the_machine_that_it_is_reported_with(longer, tmp_path, monkeypatch):
    assert longer(160).results["samples_per_second"] == pytest.approx(rate_from(0, tmp_path / "run"))
    moved = determinism.describe_environment
    monkeypatch.setattr(determinism, "describe_environment", lambda: moved() | {"cpu_model": "Another"})
    for steps in (170, 180):
        outcome = longer(steps)
        assert ("cpu_model" in outcome.err) == (steps == 170)
        assert (outcome.results["speed_from_step"], outcome.results["hit_rate_from_step"]) == (160, 0)
        assert outcome.results["samples_per_second"] == pytest.approx(rate_from(160, tmp_path / "run"))
    ((point,),), _ = numbers(_roofline.FIGURE, tmp_path / "run")
    assert point.hardware.startswith("a CPU (Another")
    assert ", and later a CPU (Another" in read(tmp_path / "run").hardware


def test_the_hit_rate_is_that_of_the_cache_that_it_is_reported_with(longer, finished):
    assert finished.results["hit_rate"] < 0.6
    stored = longer(150, "--cache_rows=8192")
    assert (stored.results["cache_rows"], "another --workdir" in stored.err) == (128, True)
    results = longer(160, "--cache_rows=8192").results  # It has room for all, and a restore warms it.
    assert (results["hit_rate"], results["hit_rate_from_step"]) == (1, 150)


def test_another_precision_is_refused_and_loses_nothing(longer, finished):
    with jax.default_matmul_precision("bfloat16"):
        outcome = longer(160)
    assert (outcome.status, "Leave JAX_DEFAULT_MATMUL_PRECISION unset" in outcome.err) == (2, True)
    assert longer(150).results["table_digest"] == finished.results["table_digest"]
    assert longer(160).status == 0
