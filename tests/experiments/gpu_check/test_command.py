import json
import os
import subprocess
import threading
import time

import pytest

from experiments.gpu_check import benchmarks, command, runner, summary
from experiments.gpu_check.parts import STAGES, Part

STUBS = "tests.experiments.gpu_check.stub_parts"


def stub(name, **options):
    return Part(name, 60, package=STUBS, **options)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command on a stub of a card and then `stages`. Returns its status and its results."""
    monkeypatch.setenv("XLA_FLAGS", "")

    def check(*stages, flags=()):
        status = command.main([f"--out={tmp_path}", *flags], [[stub("card")], *stages])
        return status, json.loads((tmp_path / "results.json").read_text())

    return check


def endings(results):
    return {name: (part["status"], part["reason"]) for name, part in results["parts"].items()}


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_a_part_survives_the_others_and_any_bad_ending_fails_the_check(check, tmp_path, capsys):
    status, results = check([stub("crashes"), stub("fails")], [stub("idles"), stub("skips"), stub("absent")])
    assert (status, results["passed"]) == (1, False)
    assert endings(results) == {
        "card": ("passed", ""),
        "crashes": ("crashed", "exit status -11 in 'a bad address'"),
        "fails": ("failed", "wrong: ValueError: 1 is not 2"),
        "idles": ("failed", "it checked nothing"),
        "skips": ("failed", "it had to run, but there is no peer"),
        "absent": ("failed", f"outside its checks: ModuleNotFoundError: No module named '{STUBS}.absent'"),
    }
    assert [each["passed"] for each in results["parts"]["crashes"]["checks"]] == [True, False]
    assert [each["passed"] for each in results["parts"]["fails"]["checks"]] == [False, True]
    assert sorted(os.listdir(tmp_path)) == ["log.txt", "results.json"]
    assert "FAILED on A card, with jax 1.2.3" in capsys.readouterr().out


def test_parts_get_the_commands_flags_and_cannot_fall_back_to_the_cpu(check):
    status, results = check([stub("skips", may_skip=True)])
    assert (status, results["parts"]["skips"]["status"]) == (0, "skipped")
    assert "--xla_gpu_exclude_nondeterministic_ops=true" in results["environment"]["XLA_FLAGS"]
    assert results["environment"]["JAX_PLATFORMS"] == "cuda,cpu"


def test_a_part_is_stopped_whole_at_its_limit_and_keeps_what_it_found(tmp_path, monkeypatch):
    wait = runner._wait

    def once_it_hangs(process, *arguments):
        while process.poll() is None and "waiting" not in next(tmp_path.glob("*/output.txt")).read_text():
            time.sleep(0.02)
        return wait(process, *arguments)

    monkeypatch.setattr(runner.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(runner, "_wait", once_it_hangs)
    monkeypatch.setattr(runner, "_GRACE_SECONDS", 60)
    outcome = runner.run(
        stub("hangs"), 0.1, toy=True, environment=os.environ, log=tmp_path / "log.txt", stop=threading.Event()
    )
    assert (outcome.status, outcome.reason) == ("timed out", "stopped in 'for ever'")
    assert [each["passed"] for each in outcome.checks] == [True, False]
    assert 'hangs.py", line' in (tmp_path / "log.txt").read_text()
    assert any(not is_alive(outcome.facts["child"]) or time.sleep(0.1) for _ in range(300))


def test_stopping_the_check_stops_its_part_and_keeps_the_results(check):
    status, results = check([stub("stops_the_check")], [stub("idles")])
    assert status == 1
    assert [status for status, _ in endings(results).values()] == ["passed", "interrupted", "not run"]
    assert not is_alive(results["parts"]["stops_the_check"]["facts"]["pid"])


def test_only_picks_parts_and_they_must_then_run(check):
    status, results = check(
        [stub("idles")], [stub("fails"), stub("skips", may_skip=True)], flags=["--only=skips"]
    )
    assert (status, list(results["parts"])) == (1, ["card", "skips"])


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--only=tabel", "'tabel', which is no part"), ("--minutes=nan", "above 0"), ("--out=", "is empty")],
)
def test_bad_flags_are_refused(flag, cause, tmp_path, capsys):
    assert command.main([f"--out={tmp_path}", flag]) == 2
    assert cause in capsys.readouterr().err


def test_earlier_results_are_not_overwritten(check, capsys):
    _, first = check()
    assert check([stub("fails")]) == (2, first)
    assert "another --out" in capsys.readouterr().err


@pytest.mark.slow
def test_with_no_gpu_it_refuses_and_its_advice_works(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = [f"--out={tmp_path}", "--only=device", "--minutes=60"]
    assert command.main(flags) == 2
    assert "--toy" in capsys.readouterr().err
    assert not (tmp_path / "results.json").exists()
    assert command.main([*flags, "--toy"]) == 0
    assert "Passed at toy size on the CPU" in capsys.readouterr().out


@pytest.mark.parametrize("quick", [0, 1, 2])
def test_every_part_has_its_share_and_all_end_within_9_minutes(quick):
    """All stages hang, but for the first `quick`."""
    left = 540
    for place, stage in enumerate(STAGES):
        limits = [runner.limit_seconds(part, STAGES[place + 1 :], left) for part in stage]
        assert all(limit >= part.seconds for limit, part in zip(limits, stage, strict=True))
        left -= 1 if place < quick else max(limits)
    assert left >= runner.RESERVED_SECONDS


def timing(benchmark, contender, seconds):
    return {"benchmark": vars(benchmark), "contender": contender, "seconds": seconds}


def test_a_benchmark_is_set_against_the_best_ceiling_and_its_targets():
    copy = benchmarks.Benchmark("copy", "copy", 100)
    ours = benchmarks.Benchmark("ours", "copy", 50, least_share=0.3, least_speedup=2, most_seconds=3)
    timings = [timing(copy, "JAX", 2), timing(copy, "PyTorch", 1), timing(ours, "jaxfront", 2)]
    timings += [timing(ours, "XLA", 5), timing(ours, "plain XLA", 1)]
    found = benchmarks.compare(timings, judge=True)["ours"]
    assert found["share_of_ceiling"] == {"jaxfront": 0.25, "XLA": 0.1, "plain XLA": 0.5}
    met = {"3000 ms": True, "30% of the ceiling": False, "2 x XLA": True, "2 x plain XLA": False}
    assert found["targets_met"] == met
    assert benchmarks.compare(timings, judge=False)["ours"]["targets_met"] == {}
    assert benchmarks.compare(timings[2:], judge=True)["ours"]["share_of_ceiling"] == {}


def test_all_that_is_printed_fits_12_000_characters_even_if_all_goes_wrong():
    outcomes = {
        part.name: runner.Outcome("timed out", "a long cause " * 999) for stage in STAGES for part in stage
    }
    outcomes["device"].facts = {"device": "NVIDIA H100 80GB HBM3", "jax": "0.11.2"}
    many = [benchmarks.Benchmark(f"{number:70}", "copy", 1, 0.6, 2) for number in range(15)]
    outcomes["table_speed"].timings = [
        timing(benchmark, contender, 1)
        for benchmark in [benchmarks.Benchmark("copy", "copy", 1), *many]
        for contender in ("jaxfront", "XLA", "plain XLA", "PyTorch")
    ]
    lines = [summary.progress(*each) for each in outcomes.items()]
    lines.append(summary.describe(command._results(outcomes, False, "", 540)))
    assert len("\n".join(lines)) < 12_000
