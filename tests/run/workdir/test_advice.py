"""What a message tells the user to do works, from any folder and after a kill at any moment."""

import os
import shlex
import shutil

import pytest

from jaxfront._run.workdir import _workdir


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """The command of a run whose paths are relative and need quotes."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's $ids.txt").write_text("".join(f"{n % 5}\n" for n in range(20)))
    return ["replay", "--trace=it's $ids.txt", "--workdir=my 'run'", "--cache_rows=128", "--policy=lru"]


FLAGFILES = {
    "intact": lambda path: None,
    "missing": os.remove,
    "edited": lambda path: path.write_text(path.read_text().replace("lru", "lfu")),
}


@pytest.mark.parametrize("flagfile", FLAGFILES)
def test_an_unfinished_run_is_finished_as_told(jaxfront, replay, tmp_path, monkeypatch, flagfile):
    expected = jaxfront(*replay, "--json").results
    (tmp_path / "my 'run'/results.json").unlink()
    FLAGFILES[flagfile](tmp_path / "my 'run'/flags.txt")
    program, *advice = shlex.split(jaxfront("verify", "my 'run'").err.partition("Finish it with: ")[2])
    assert (program, "--flagfile" in str(advice)) == ("jaxfront", flagfile == "intact")
    monkeypatch.chdir("elsewhere")
    assert jaxfront(*advice, "--json").results["results"] == expected["results"]
    assert jaxfront("verify", "../my 'run'").status == 0


@pytest.mark.parametrize("flagfile", FLAGFILES)
def test_other_flags_are_refused_with_the_runs_own(jaxfront, replay, tmp_path, flagfile):
    expected = jaxfront(*replay, "--json").results
    FLAGFILES[flagfile](tmp_path / "my 'run'/flags.txt")
    advice = shlex.split(jaxfront(*replay, "--policy=lfu").err.partition("own flags: ")[2])
    assert jaxfront("replay", "--workdir=my 'run'", *advice, "--json").results == expected


@pytest.mark.parametrize("name", ["flags.txt", "environment.json", "summary.txt", "results.json"])
def test_a_run_that_stops_at_any_file_goes_on_and_never_lacks_its_flagfile(
    jaxfront, replay, tmp_path, monkeypatch, name
):
    workdir, replace = _workdir.Workdir(tmp_path / "my 'run'"), os.replace

    def stopping(source, target):
        if os.path.basename(target) == name:
            shutil.copytree(workdir.path, tmp_path / "killed")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stopping)
        expected = jaxfront(*replay, "--json").results
    shutil.rmtree(workdir.path)
    (tmp_path / "killed").rename(workdir.path)
    assert workdir.flags.exists() or not workdir.environment.exists()
    assert jaxfront(*replay, "--json").results == expected


def test_a_run_that_cannot_go_on_without_its_log_stays_finished(jaxfront, finished, small, tmp_path):
    workdir = shutil.copytree(finished.workdir, tmp_path / "run")
    (workdir / "fingerprints.jsonl").unlink()
    command = ["train", f"--workdir={workdir}", *small, "--json"]
    refused = jaxfront(*command, f"--steps={finished.results['steps'] + 1}")
    assert (refused.status, "Put it back" in refused.err) == (2, True)
    assert jaxfront(*command).results["table_digest"] == finished.results["table_digest"]
