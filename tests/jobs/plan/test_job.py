import sys

import pytest

MODEL = """
import jax
from jax.sharding import PartitionSpec as P
from plan_sizes import WIDTH

print("loading")
step = jax.jit(lambda x, w: x @ w, in_shardings=(P(None, "model"), P("model")), out_shardings=P())
number = 3

def arguments(mesh):
    return [jax.ShapeDtypeStruct((rows, WIDTH), "bfloat16") for rows in (mesh.size, WIDTH)]

def faulty(mesh):
    return 1 / 0

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""
GOOD = ["--function=model.py:step", "--mesh=model=4", "--device=NVIDIA H200", "--devices_per_node=8"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "plan_sizes.py").write_text("WIDTH = 1024")
    (tmp_path / "broken.py").write_text("\nimport absent_module")
    yield
    sys.modules.pop("plan_sizes", None)


def test_a_user_s_function_is_planned_from_a_saved_profile(jaxfront):
    from jaxfront import cost

    points = [
        cost.Measurement(
            op="all_reduce", nbytes=2**power, devices=4, devices_per_node=4, seconds=power * 1e-6
        )
        for power in range(10, 20)
    ]
    cost.fit_profile(points).save("profile.json")
    outcome = jaxfront("plan", *GOOD, "--data=profile.json", "--peak_flops=1e12", "--json")
    (one,) = outcome.results["collectives"]
    assert [one[key] for key in ("op", "nbytes", "devices", "count")] == ["all_reduce", 2 * 4 * 1024, 4, 1]
    assert (one["source"], one["seconds"]) == ("measured", pytest.approx(13e-6, rel=0.02))
    roofline = 2 * 4 * 1024 * 256 / 1e12
    assert outcome.results["step_seconds"] == pytest.approx(
        {"low": one["seconds"], "high": one["seconds"] + roofline}
    )
    assert outcome.err == "loading\n"


def test_the_summary_marks_the_analytical_model(jaxfront):
    outcome = jaxfront("plan", *GOOD, "--intra_node_bandwidth=400", "--intra_node_latency=1")
    assert outcome.out.splitlines()[-1].split()[:4] == ["all_reduce", "8", "KiB", "bfloat16"]
    assert "analytical" in outcome.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--function=model.py", "model.py:step"),
        ("--function=absent.py:step", "not a file"),
        ("--function=broken.py:step", "broken.py, line 2"),
        ("--function=model.py:train", "defines no 'train'"),
        ("--arguments=number", "Give a tuple"),
        ("--arguments=faulty", "ZeroDivisionError"),
        ("--mesh=4x2", "data=64"),
        ("--mesh=a=2,a=2", "each axis once"),
        ("--mesh=number", "mesh is 3"),
        ("--mesh=data=4", "cannot be lowered"),
        ("--device=", "--device"),
        ("--device=Abacus", "--memory_size"),
        ("--memory_size=-1", "--memory_size"),
    ],
)
def test_bad_input_gets_one_line(jaxfront, flag, cause):
    outcome = jaxfront("plan", *GOOD, flag)
    (line,) = outcome.err.removeprefix("loading\n").splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in line
