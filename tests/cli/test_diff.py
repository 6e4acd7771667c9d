import dataclasses
import shutil

import numpy as np

from jaxfront._jobs.train._job import Train
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._run.workdir._claim import Claim
from jaxfront._run.workdir._workdir import Workdir
from jaxfront.determinism import Recorder


def decode(path, scale):
    with Recorder(path) as log:
        for position in range(3):
            slots = {"requests": range(12), "positions": [position] * 12, "stage": "decode"}
            log.record_batch(position, [1] * 12, **slots)
            log.record(position, {"logits": np.tile([1.0, 2.0], (12, 1)) * scale[position]}, **slots)
    return path


def test_requests_are_listed_with_their_first_divergence_and_changed_argmax(jaxfront, tmp_path):
    logs = decode(tmp_path / "a", [1, 1, 1]), decode(tmp_path / "b", [1, 1 + 1e-6, -1])
    outcome = jaxfront("diff", *logs)
    reason, count, _, row, *_, rest = outcome.out.splitlines()
    assert outcome.status == 1
    assert "request 0 at position 1 differs at step 1: rounding" in reason
    assert count == "Requests that differ: 12 of 12, 12 with a changed argmax."
    assert (row.split(), rest.split()[:3]) == (["0", "1", "2", "same"], ["and", "2", "more,"])
    results = jaxfront("diff", *logs, "--json").results
    assert (results["first"]["size"], results["first"]["inputs_differ"]) == ("rounding", False)
    assert [(r["first_position"], r["first_argmax_position"]) for r in results["requests"]] == [(1, 2)] * 12


def test_workdirs_also_say_which_flags_and_data_differ(jaxfront, finished, tmp_path):
    copy = Workdir(shutil.copytree(finished.workdir, tmp_path / "copy"))
    options = dataclasses.replace(copy.stored_options(TrainOptions), policy="lru")
    Claim(copy, Train(), options, {"source": "other.csv", "sha256": "0"}).begin({})
    results = jaxfront("diff", finished.workdir, copy.path, "--json").results
    assert (results["identical"], results["data_differs"]) == (True, True)
    assert results["flags"] == {"policy": ["decay", "lru"]}
    copy.environment.write_text("{")
    outcome = jaxfront("diff", finished.workdir, copy.path)
    assert (outcome.status, "not compared" in outcome.err) == (0, True)


def test_fastdeploy_s_sums_are_not_called_the_same_bits(jaxfront, tmp_path):
    (tmp_path / "a").write_text('{"sum": 1.5, "argmax": 0, "max": 1.0, "batch": 1}\n')
    outcome = jaxfront("diff", tmp_path / "a", tmp_path / "a")
    assert (outcome.status, "does not prove" in outcome.out) == (0, True)
    assert jaxfront("diff", tmp_path / "a", tmp_path / "missing").status == 2


def test_logs_under_two_secrets_say_what_was_not_compared(jaxfront, tmp_path, monkeypatch):
    a = decode(tmp_path / "a", [1, 1, 1])
    monkeypatch.setenv("JAXFRONT_LOG_SECRET", "another" * 5)
    same = jaxfront("diff", a, decode(tmp_path / "b", [1, 1, 1]))
    assert (same.status, "in all that can be compared: 36" in same.out) == (0, True)
    assert "do not share a secret: input tokens." in same.out
    other = jaxfront("diff", a, decode(tmp_path / "c", [1, 1, -1]))
    _, count, _, row, *_ = other.out.splitlines()
    assert (other.status, count) == (1, "Requests that differ: 12 of 12.")
    assert row.split() == ["0", "2", "unknown", "unknown"]
