import shlex

import pytest

PALM = (
    "--device='TPU v4' --devices=6144 --tokens_per_second=238300 --parameters=540.35e9 --layers=118 "
    f"--attention_dim={48 * 256} --sequence_length=2048"
)
LLM_FOUNDRY = (
    "--device='NVIDIA H100 80GB HBM3' --devices=512 --tokens_per_second=515636 --parameters=64862437376 "
    "--layers=80 --attention_dim=8192 --sequence_length=2048"
)


@pytest.fixture
def mfu(jaxfront):
    return lambda flags: jaxfront("mfu", *shlex.split(flags))


@pytest.mark.parametrize(("flags", "digits", "published"), [(PALM, 1, 46.2), (LLM_FOUNDRY, 2, 41.25)])
def test_published_runs_are_reproduced(mfu, flags, digits, published):
    assert round(100 * mfu(f"{flags} --json").results["mfu"], digits) == published


def test_the_summary_says_what_the_figure_rests_on(mfu):
    outcome = mfu(LLM_FOUNDRY)
    assert outcome.out.startswith("MFU       41.25%\n")
    assert "989.5 TFLOP/s: the published bfloat16 dense peak of NVIDIA H100 80GB HBM3" in outcome.out
    assert outcome.err == ""


@pytest.mark.parametrize(
    "flags",
    [
        "--flops_per_step=1200 --step_seconds=4",
        "--flops_per_step=1200 --tokens_per_second=5 --tokens_per_step=20",
        "--flops_per_token=60 --tokens_per_second=5",
        "--parameters=10 --step_seconds=4 --tokens_per_step=20",
        "--parameters=30 --tokens_per_second=5 --using_sparse_model --sparse_cuda_acceleration_factor=3",
    ],
)
def test_every_way_to_state_a_run_gives_the_same_figure(mfu, flags):
    flags += " --device=cpu --peak_flops=500 --devices=2"
    results = mfu(f"{flags} --json").results
    assert (results["mfu"], results["peak_source"]) == (pytest.approx(0.3), "given")
    assert mfu(flags).out.startswith("MFU       30%\n")


def test_a_figure_above_the_peak_is_refused(mfu):
    outcome = mfu(PALM.replace("--devices=6144", ""))
    assert (outcome.status, outcome.out) == (2, "")
    assert "--devices" in outcome.err


@pytest.mark.parametrize(("flags", "share"), [(PALM, 1), (LLM_FOUNDRY, 0.5)])
def test_sparsity_raises_the_peak_only_of_a_device_that_has_it(mfu, flags, share):
    dense, sparse = (mfu(f"{flags} --json {more}").results["mfu"] for more in ("", "--using_sparse_model"))
    assert sparse == share * dense


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "work is missing"),
        ("--parameters=1", "speed is missing"),
        ("--parameters=1 --tokens_per_second=1", "--device"),
        ("--parameters=1 --step_seconds=1 --peak_flops=9", "--tokens_per_step"),
        (
            "--parameters=1 --tokens_per_second=1 --peak_flops=9 --layers=2",
            "attention_dim and sequence_length",
        ),
        ("--flops_per_token=1 --tokens_per_second=1 --peak_flops=9 --layers=2", "--layers"),
        (f"{PALM} --flops_per_token=1", "twice"),
        (f"{PALM} --device=H100", "NVIDIA H100 PCIe"),
        (f"{PALM} --device=cpu", "--peak_flops"),
        (f"{PALM} --dtype=fp8", "No fp8 peak"),
        (f"{PALM} --tokens_per_second=nan", "--tokens_per_second"),
        (f"{PALM} --layers=0", "--layers"),
        (f"{PALM} --sparse_cuda_acceleration_factor=0.5", "at least 1"),
    ],
)
def test_bad_numbers_are_refused_by_name(mfu, flags, cause):
    outcome = mfu(flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
