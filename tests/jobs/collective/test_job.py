import json
import pathlib
import subprocess
import sys

import pytest

from jaxfront import cost
from jaxfront.cost import OPS

LINK = "--intra_node_bandwidth=100 --intra_node_latency=2"


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    """Times of 10 us and 1 ns a byte, on 4 devices."""
    monkeypatch.chdir(tmp_path)
    for name, op in [("a.csv", "all_reduce"), ("b.csv", "all_gather"), ("again.csv", "all_reduce")]:
        rows = "".join(f"{op},{2**bit},4,4,{1e-5 + 2**bit / 1e9}\n" for bit in range(10, 25))
        (tmp_path / name).write_text("op,nbytes,devices,devices_per_node,seconds\n" + rows)


def test_fit_reports_each_curve_and_writes_a_profile_that_predicts_as_the_table_does(jaxfront):
    fitted = jaxfront("collective", "fit", "--data=a.csv,b.csv", "--out=p.json", "--json").results
    assert [(c["op"], c["points"], c["origin"]) for c in fitted["curves"]] == [
        ("all_gather", 15, "b.csv"),
        ("all_reduce", 15, "a.csv"),
    ]
    assert fitted["interpolation_error"] < 1e-9 < fitted["extrapolation_error"] < 0.01
    question = ["collective", "predict", "--op=all_reduce", "--nbytes=3MB", "--devices=4"]
    saved, raw = (jaxfront(*question, f"--data={data}", "--json").results for data in ("p.json", "a.csv"))
    assert saved == raw
    assert (saved["seconds"], saved["source"]) == (pytest.approx(3.01e-3), "interpolated")
    assert "3.01 ms (interpolated" in jaxfront(*question, "--data=p.json").out
    pooled = jaxfront("collective", "fit", "--data=p.json,again.csv", "--pool", "--op=all_reduce").out
    assert "a.csv in p.json; again.csv" in pooled
    assert "all_gather" not in pooled


@pytest.mark.parametrize("data", ["", "--data=a.csv"])
def test_links_ask_for_the_analytical_model(jaxfront, data):
    command = f"collective predict --op=all_reduce --nbytes=1G --devices=2 --json {LINK} {data}"
    answer = jaxfront(*command.split()).results
    assert (answer["seconds"], answer["source"]) == (pytest.approx(4e-6 + 2**30 / 1e11), "analytical")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("guess", "collective predict"),
        ("fit", "--data"),
        ("fit --data=absent.csv", "no such file"),
        ("fit --data=a.csv,again.csv", "--pool"),
        ("fit --data=a.csv --out=b.csv", "not a profile"),
        ("fit --data=a.csv --out=a.csv/p.json", "cannot be written"),
        ("predict --data=a.csv --op=all_reduce --devices=4", "--nbytes"),
        ("predict --data=a.csv --op=all_reduce --devices=4 --nbytes=1,024", "not a size"),
        ("predict --data=a.csv --op=all_reduce --devices=8 --nbytes=1", "all_reduce on 4 (4 per node)"),
        ("predict --op=reduce --devices=8 --nbytes=1", "--data"),
        ("predict --op=reduce --devices=8 --nbytes=1 --inter_node_latency=1", "--inter_node_bandwidth"),
        (f"predict --op=reduce --devices=8 --devices_per_node=4 --nbytes=1 {LINK}", "inter_node"),
        (f"predict --op=reduce --devices=64 --nbytes=1 {LINK} {LINK.replace('intra', 'inter')}", "may span"),
        ("measure --devices=4096", "--simulated_devices=4096"),
        ("measure --op=sum", "all_reduce"),
        ("measure --nbytes=8", "--min_nbytes"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(jaxfront, tmp_path, command, cause):
    outcome = jaxfront("collective", *command.split())
    (line,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in line
    assert len(list(tmp_path.iterdir())) == 3


def test_advice_on_a_file_works_for_a_command_that_has_no_flag_for_it(jaxfront, tmp_path):
    (tmp_path / "t.csv").write_text("nbytes,seconds,devices\n1024,0.5,4\n")
    (tmp_path / "m.py").write_text("step = abs\narguments = (1.0,)")
    plan = ["plan", "--function=m.py:step", "--mesh=data=1", "--device=NVIDIA H200"]
    cause, advice, _ = jaxfront(*plan, "--data=t.csv").err.split("`")
    assert "with --op." in cause
    assert advice in jaxfront("train", "--collectives=t.csv").err
    assert jaxfront(*advice.split()[1:], "--op=all_reduce").status == 0
    assert jaxfront(*plan, "--data=profile.json").status == 0


def test_help_lists_the_subcommands(jaxfront):
    assert "collective measure" in jaxfront("collective", "--help").out
    assert "--nbytes" in jaxfront("collective", "predict", "--help").out
    assert jaxfront("collective").status == 2


@pytest.mark.slow
def test_measure_times_every_operation_and_says_how(tmp_path, monkeypatch):
    script = pathlib.Path(__file__).with_name("measure_on_four_devices.py")
    monkeypatch.setenv("PYTHONPATH", str(script.parents[2]))
    flags = ["--devices=4", "--min_nbytes=1000", "--nbytes=1000", "--repeats=1", "--json"]
    outcome = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout)["simulated"]
    curves = cost.Profile.load(tmp_path / "collectives.json").curves
    assert [(c.op, c.devices, c.nbytes) for c in curves] == [(op, 4, (1008,)) for op in sorted(OPS)]
    assert all("simulated CPU devices" in curve.origin for curve in curves)
