import json
import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxfront._core import _dispatch
from jaxfront.cli._xla_flags import ask_for_repeatable_gpu_ops
from jaxfront.determinism._checks import _self_check

EXCLUDE, NO_TUNING = "--xla_gpu_exclude_nondeterministic_ops", "--xla_gpu_autotune_level=0"


def test_it_reports_versions_devices_and_choices(jaxfront):
    report = json.loads(jaxfront("doctor", "--json", "--noinvariance").out)
    assert (report["versions"]["jax"], report["versions"]["numpy"]) == (jax.__version__, np.__version__)
    assert [(device["platform"], device["default"]) for device in report["devices"]] == [("cpu", True)]
    choice = {"implementation": "cpu", "reason": "JAX's default device is a CPU"}
    assert report["ops"] == {"embedding": choice, "kmeans": choice}
    outcome = jaxfront("doctor", "--noinvariance")
    assert outcome.status == 0
    assert "kmeans     cpu, since JAX's default device is a CPU" in outcome.out


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="this JAX never gets the kernels")
def test_on_a_gpu_it_names_the_op_whose_kernels_failed(jaxfront, monkeypatch):
    gpu = mock.Mock(id=0, platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0")
    gpu.memory_stats.return_value = {"bytes_limit": 60 * 2**30}
    monkeypatch.setattr(jax, "local_devices", lambda **_: [gpu])
    monkeypatch.setattr(_dispatch, "_fault", lambda op, _: "3 labels differ" if op.name == "KMeans" else None)
    outcome = jaxfront("doctor", "--noinvariance")
    assert "NVIDIA H100, compute capability 9.0, 60.0 GiB for JAX, the default" in outcome.out
    assert "embedding  pallas, since" in outcome.out
    assert "kmeans     xla, since 3 labels differ" in outcome.out
    assert (outcome.status, outcome.err) == (1, "")
    report = jaxfront("doctor", "--noinvariance", "--json").results
    assert (report["passed"], report["failed_kernels"]) == (False, ["kmeans"])


# JAX raises another error for each. A start that fails leaves it free to try again.
WITHOUT_A_BACKEND = """
import jax
from jaxfront.cli._main import main
for platform in "abacus", "cuda":
    jax.config.update("jax_platforms", platform)
    assert main(["doctor"]) == 2
"""


def test_a_backend_that_cannot_start_gets_one_line():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    outcome = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_BACKEND], env=environment, capture_output=True, text=True
    )
    assert outcome.returncode == 0, outcome.stderr
    assert "cannot start" in outcome.stderr.splitlines()[-1]
    assert outcome.stderr.count("cannot start") == 2


@pytest.fixture
def survey(jaxfront, monkeypatch):
    """Checks one op. Its plain form depends on its batch, and so does the other in bfloat16."""

    def in_bfloat16(x):
        return x * len(x) if x.dtype == "bfloat16" else x

    monkeypatch.setattr(
        _self_check, "_OPS", {"op": _self_check._Op(lambda x: x * len(x), in_bfloat16, [(3,)], [])}
    )
    monkeypatch.setattr(_self_check, "_sum_and_project", lambda x, segments, w: w)
    monkeypatch.setenv("XLA_FLAGS", "")
    return lambda *flags: jaxfront("doctor", *flags)


def test_an_invariant_op_that_fails_in_any_type_is_named_and_gets_status_1(survey):
    outcome = survey()
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.status == 1
    assert [line for line in lines if line.startswith("op ")] == [
        "op differs at batch size 67 same bits",
        "op differs at batch size 67 differs at batch size 67",
    ]
    assert "scatter, dot same bits" in lines
    assert lines[lines.index("XLA flags") + 1 :][:2] == [f"{EXCLUDE}=true", NO_TUNING]
    assert any(line.startswith("An invariant op") and line.endswith(": op in bfloat16.") for line in lines)


def test_a_plain_op_may_fail_but_a_run_must_repeat(survey, monkeypatch):
    outcome = survey("--dtypes=float32", "--json")
    found = outcome.results["invariance"]
    assert (outcome.status, found["passed"], list(found["ops_by_dtype"])) == (0, True, ["float32"])
    assert not found["ops_by_dtype"]["float32"]["op"]["plain"]["passed"]
    unrepeatable = mock.Mock(passed=False, batch_size=None, reason="run 2 differs")
    monkeypatch.setattr(_self_check, "check_repeatability", lambda *_: unrepeatable)
    outcome = survey("--dtypes=float32")
    assert (outcome.status, "Runs do not repeat" in outcome.out) == (1, True)
    assert survey("--dtypes=float32", "--nostrict").status == 0
    assert survey("--noinvariance").status == 0


@pytest.mark.parametrize("dtypes", ["", "float32,", "int8"])
def test_a_type_that_cannot_be_checked_is_refused(jaxfront, dtypes):
    outcome = jaxfront("doctor", f"--dtypes={dtypes}")
    assert (outcome.status, "--dtypes" in outcome.err) == (2, True)


@pytest.mark.parametrize("name", _self_check._OPS)
def test_both_forms_of_an_op_take_its_shapes(name):
    """tests/determinism/invariant checks the bits of each, and this command checks one's below."""
    op = _self_check._OPS[name]
    shapes = [*((2, *shape) for shape in op.row_shapes), *op.weight_shapes]
    arguments = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    plain, ours = (jax.eval_shape(fn, *arguments) for fn in (op.plain, op.invariant))
    assert (len(ours), ours.shape, ours.dtype) == (2, plain.shape, plain.dtype)


def test_a_real_op_and_the_real_program_pass(jaxfront, monkeypatch):
    monkeypatch.setattr(_self_check, "_OPS", {"matmul": _self_check._OPS["matmul"]})
    outcome = jaxfront("doctor", "--dtypes=float32", "--json")
    found = outcome.results["invariance"]
    assert (outcome.status, found["ops_by_dtype"]["float32"]["matmul"]["invariant"]["passed"]) == (0, True)
    assert found["repeatable"]["passed"]


@pytest.mark.slow
def test_the_whole_survey_passes(jaxfront):
    outcome = jaxfront("doctor", "--strict", "--json")
    assert outcome.status == 0
    for dtype in ("float32", "bfloat16"):
        ops = outcome.results["invariance"]["ops_by_dtype"][dtype]
        assert [name for name, op in ops.items() if op["invariant"]["passed"]] == list(_self_check._OPS)


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("", f"{EXCLUDE}=true {NO_TUNING}"),
        (f"{EXCLUDE}=false", NO_TUNING),
        ("--xla_gpu_autotune_max_solutions=8", f"{EXCLUDE}=true {NO_TUNING}"),
        ("--xla_gpu_autotune_level=4", f"{EXCLUDE}=true"),
        ("--xla_gpu_load_autotune_results_from=x", f"{EXCLUDE}=true"),
    ],
)
def test_the_commands_add_only_the_flags_that_the_user_left_open(
    given, added, in_file, tmp_path, monkeypatch
):
    (tmp_path / "flags").write_text(f"{given}\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_file else given)
    ask_for_repeatable_gpu_ops()
    assert os.environ["XLA_FLAGS"] == f"{given} {added}".strip()


def test_xla_flags_that_xla_would_abort_on_get_one_line(jaxfront, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "xla_gpu_autotune_level=0")
    outcome = jaxfront("doctor")
    assert (outcome.status, "start each flag with --" in outcome.err) == (2, True)
