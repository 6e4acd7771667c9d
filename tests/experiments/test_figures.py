import pathlib
import shlex
import sys
from concurrent import futures

import pytest

from experiments import figures, kmeans_speed
from jaxfront._run._runner import run_job
from jaxfront._run.options import _flags
from jaxfront.cli._main import main

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _xla_flags(monkeypatch):
    monkeypatch.setattr("jaxfront.cli._main.ask_for_repeatable_gpu_ops", lambda: None)


def assert_accepted(arguments):
    """`arguments` are those of Python."""
    if arguments[1] == "jaxfront":
        assert main([*arguments[2:], "--dry_run"]) == 0
    else:
        assert _flags.parse(kmeans_speed.Flags, arguments[2:])[0].listed("data", kmeans_speed.DATA_SETS)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.flags")), ids=lambda path: path.stem)
def test_a_flagfile_is_accepted_as_its_comment_says_and_at_its_small_size(path, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    program, *arguments = shlex.split(path.read_text().splitlines()[1].removeprefix("#"))
    assert f"--flagfile=experiments/{path.name}" in arguments
    workdir = f"--workdir={tmp_path / 'runs'}"
    assert_accepted([*(["-m", program] if program == "jaxfront" else []), *arguments, workdir])

    monkeypatch.setattr(figures, "_saved", lambda path, write: path)
    monkeypatch.setattr(figures, "_public", lambda data, name: data / name)
    monkeypatch.setattr(figures, "_with_model", lambda *overrides: list(overrides))
    small = [one for one in figures.experiments(tmp_path, tmp_path) if one.name == path.stem]
    assert small
    for one in small:
        assert_accepted([*one.arguments(one.small()), workdir])


def test_what_is_absent_is_skipped_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    outcome = figures.COMMAND.run(figures.Flags(only="collectives_published,divergence"))
    notes = outcome.results["experiments"]
    assert outcome.status == 2  # They were asked for by name.
    assert "docs/experiments.md" in notes["collectives_published"]
    assert "llm extra" in notes["divergence"]


def test_an_absent_peer_is_recorded_and_timed_once_it_is_there(tmp_path, monkeypatch):
    monkeypatch.setattr(kmeans_speed, "start_process", lambda name: futures.ThreadPoolExecutor(1))
    monkeypatch.setattr(kmeans_speed.time, "sleep", lambda seconds: None)
    rows = kmeans_speed.DATA_SETS["narrow"]._replace(make=lambda: figures.groups(500, 4, 64, 10))
    monkeypatch.setitem(kmeans_speed.DATA_SETS, "tiny", rows)
    flags = kmeans_speed.Flags(data="tiny", peers="scikit-learn", repeats=1, workdir=str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setitem(kmeans_speed._PEERS, "scikit-learn", ("absent_module", "scikit-learn"))
        results = run_job(kmeans_speed.KMeansSpeed(), flags, {}).results
    assert results["absent"] == [{"name": "scikit-learn", "remedy": "Run pip install scikit-learn."}]
    assert [row["ours"] for row in results["contenders"]] == [True]
    results = run_job(kmeans_speed.KMeansSpeed(), flags, {}).results
    assert (results["absent"], [row["ours"] for row in results["contenders"]]) == ([], [True, False])
