import csv
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import types

import pytest

from jaxfront._figures import replace_figures
from jaxfront._io.store._document import write_document
from jaxfront._jobs._registry import JOBS
from jaxfront._jobs.train._job import Train
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._run.figures import _draw
from jaxfront._run.workdir._claim import Claim
from jaxfront._run.workdir._workdir import SWEEP, Workdir
from tests.figures import workdirs as made


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.fixture(scope="module")
def sweep(jaxfront, tmp_path_factory):
    root = tmp_path_factory.mktemp("figures")
    made.replay(root / "runs" / "replay", trace="=cmd|' $x$ \udcff")
    for size in (1, 8):
        made.generate(root / "runs" / "sweep" / str(size), requests="abc"[: size + 1], batch_size=size)
    (made.train(root / "runs" / "damaged") / "results.json").write_text("{")
    outcome = jaxfront("figures", root / "runs", f"--out={root / 'out'}", "--partial", "--json")
    assert outcome.status == 0, outcome.err
    return types.SimpleNamespace(runs=root / "runs", out=root / "out", results=outcome.results)


def test_it_draws_what_it_can_and_says_how_to_get_the_rest(sweep):
    drawn, skipped = sweep.results["figures"], sweep.results["skipped"]
    assert list(drawn) == ["hit_rate", "divergence"]
    assert drawn["hit_rate"] == {kind: str(sweep.out / f"hit_rate.{kind}") for kind in ("pdf", "png", "csv")}
    assert {*drawn, *skipped} == {figure.name for figure in _draw.figures_of(list(JOBS.values()))}
    assert all(len(lines) == 1 and re.search("jaxfront|python", lines[0]) for lines in skipped.values())
    assert "not valid JSON" in sweep.results["unreadable"][str(sweep.runs / "damaged")]


def test_a_figure_is_a_column_wide_with_truetype_fonts_and_no_date(sweep):
    pdf, png = (files(sweep.out)[f"hit_rate.{suffix}"] for suffix in ("pdf", "png"))
    assert re.search(rb"/MediaBox \[ 0 0 234 ", pdf)
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf, b"Date" in pdf) == (True, False, False)
    assert struct.unpack_from(">I", png, 16) == (975,)
    assert "matplotlib.pyplot" not in sys.modules


def test_the_csv_has_the_numbers_and_runs_no_formula(sweep):
    with (sweep.out / "hit_rate.csv").open(newline="") as file:
        header, first, *rest = csv.reader(file)
    assert header[:4] == ["trace", "batch_size", "policy", "cache_rows"]
    assert (first, len(rest)) == (["'=cmd|' $x$ \\udcff", "1", "decay", "128", "0.128", "0.16", "0.9"], 5)


def test_a_users_settings_change_no_byte_and_stay_theirs(jaxfront, sweep, tmp_path):
    import matplotlib

    out = shutil.copytree(sweep.out, tmp_path / "out", ignore=shutil.ignore_patterns("hit_rate.*"))
    with matplotlib.rc_context({"savefig.bbox": "tight", "font.weight": "bold", "pdf.fonttype": 3}):
        outcome = jaxfront("figures", sweep.runs / "replay", f"--out={out}")
        assert matplotlib.rcParams["pdf.fonttype"] == 3
    assert files(out) == files(sweep.out)
    assert "Kept      from earlier drawings: divergence" in outcome.out


@pytest.mark.slow
def test_another_process_in_another_place_writes_the_same_bytes(sweep, tmp_path):
    shutil.copytree(sweep.runs, tmp_path / "moved")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nbackend: TkAgg\nlines.linewidth: 9\nbad: 1\n")
    (tmp_path / "home").touch()  # Nothing can be made in it, even by root.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "MPL", "DISPLAY"))}
    environment |= {"HOME": str(tmp_path / "home"), "TZ": "Asia/Tokyo", "MPLBACKEND": "not-installed"}
    environment |= {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-m", "jaxfront", "figures", "moved", "--partial"]
    outcome = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert files(tmp_path / "figures") == files(sweep.out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "takes WORKDIR..."),
        (["nowhere"], "is not a folder"),
        (["sweep", "../out"], "is not a workdir and holds none"),
        (["damaged"], "not valid JSON"),
        (["replay", "--width=nan"], "--width is nan"),
        (["replay", "--out="], "--out is empty"),
    ],
)
def test_bad_input_is_refused(jaxfront, sweep, monkeypatch, arguments, cause):
    monkeypatch.chdir(sweep.runs)
    outcome = jaxfront("figures", *arguments)
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert not (sweep.runs / "figures").exists()


def _unfinished(workdir):
    (workdir / "results.json").unlink()


def _without_description(workdir):
    (workdir / "environment.json").unlink()


def _with_torn_metrics(workdir):
    (workdir / "metrics.jsonl").write_text("{\n")


def _never_begun(workdir):
    shutil.rmtree(workdir)
    write_document(workdir.parent / "sweep.json", SWEEP, {"points": [{"name": "a"}, {"name": "b"}]})


@pytest.mark.parametrize(
    ("make", "damage", "cause"),
    [
        (made.replay, lambda workdir: (workdir / "environment.json").write_text("{"), "not valid JSON"),
        (made.replay, _without_description, "has no environment.json"),
        (made.replay, _unfinished, "is not finished"),
        (made.replay, _never_begun, "has no run"),
        (made.train, _with_torn_metrics, "is damaged"),
    ],
)
def test_nothing_is_drawn_without_a_run_that_belongs_in_it(jaxfront, tmp_path, make, damage, cause):
    made.replay(tmp_path / "runs/a")
    make(tmp_path / "runs/b")
    (tmp_path / "runs/b/flags.txt").write_text("# jaxfront replay\n")
    damage(tmp_path / "runs/b")
    outcome = jaxfront("figures", tmp_path / "runs", f"--out={tmp_path / 'out'}")
    assert (outcome.status, (tmp_path / "out").exists()) == (2, False)
    assert all(text in outcome.err for text in (cause, "--partial", str(tmp_path / "runs/b"))), outcome.err


def test_drawing_nothing_is_no_success(jaxfront, sweep, tmp_path):
    outcome = jaxfront("figures", sweep.runs / "sweep/1", f"--out={tmp_path}")
    assert (outcome.status, "Run twice" in outcome.out) == (2, True)


def test_the_main_job_draws_its_own_figures_and_a_resume_outdates_them(jaxfront, finished, small, tmp_path):
    workdir = shutil.copytree(finished.workdir, tmp_path / "run")
    outcome = jaxfront("train", f"--workdir={workdir}", *small, "--figures")
    assert f"Figures   training and roofline in {workdir / 'figures'}" in outcome.out
    with (workdir / "figures" / "roofline.csv").open(newline="") as file:
        (point,) = csv.DictReader(file)
    flops = finished.results["flops_per_step"] * finished.results["samples_per_second"] / 256
    assert float(point["flops_per_second"]) == pytest.approx(flops)
    replace_figures(workdir / "figures", ["hit_rate"], {"hit_rate.pdf": b"another run's"})
    Claim(Workdir(workdir), Train(), TrainOptions(), {"source": "", "sha256": ""}).begin({})
    assert list(files(workdir / "figures")) == ["hit_rate.pdf"]


def test_a_failed_drawing_does_not_lose_the_run(jaxfront, finished, small, monkeypatch):
    monkeypatch.setattr(_draw, "draw_figures", lambda *_: 1 / 0)
    outcome = jaxfront("train", f"--workdir={finished.workdir}", *small, "--figures", "--json")
    assert (outcome.status, outcome.results) == (3, None)
    assert json.loads(outcome.out) == finished.results
    assert "figures are not drawn" in outcome.err
