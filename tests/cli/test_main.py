import os
import sys

import pytest

from jaxfront._jobs.train import _work
from jaxfront.cli._main import main

BAD_COMMANDS = [
    ("train --data=absent.csv", "absent.csv"),
    ("train --data=empty.csv", "empty"),
    ("train --data=good.csv --item_column=title", "title"),
    ("train --data=good.csv --clusters=3", "--clusters is 3"),
    ("train --data=good.csv --workdir=good.csv", "cannot be a folder"),
    ("train --data=good.csv --implementation=pallas", "Pallas"),
    ("train --user_column=a", "--data"),
    ("train --step=3", "step"),
    ("train --steps=0", "--steps=0"),
    ("train --steps=many", "--steps=many"),
    ("train --l2=nan", "--l2"),
    ("train --policy=fifo", "lru"),
    ("train --flagfile=absent.txt", "absent.txt"),
    ("train --data=good.csv --devices=1000", "--devices is 1000"),
    ("train --data=good.csv --process_id=1", "--coordinator"),
    ("train --data=good.csv --collectives=absent.json", "absent.json"),
    ("train --data=good.csv --collectives=good.csv --predict_devices=8,", "--predict_devices"),
    ("train --data=good.csv --predict_devices=8", "--collectives"),
    ("train good.csv", "only flags"),
    ("fit", "not a command"),
    ("verify", "WORKDIR"),
    ("verify .", "not a workdir"),
    ("diff good.csv", "A and B"),
    ("diff . .", "fingerprints.jsonl"),
    ("diff good.csv good.csv", "good.csv"),
]


@pytest.mark.parametrize(("command", "cause"), BAD_COMMANDS)
def test_bad_input_gets_one_line_and_status_2(jaxfront, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "good.csv").write_text("user,item\n1,2\n")
    outcome = jaxfront(*command.split())
    (line,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in line
    assert len(list(tmp_path.iterdir())) == 2


def test_a_fault_of_ours_gets_status_3(jaxfront, monkeypatch):
    monkeypatch.setattr(_work, "read_data", lambda options: int("a bug"))
    outcome = jaxfront("train")
    assert outcome.status == 3
    assert "Traceback" in outcome.err


def test_a_lack_of_memory_is_named(jaxfront, monkeypatch):
    monkeypatch.setattr(_work, "read_data", lambda options: bytes(2**60))
    outcome = jaxfront("train")
    assert (outcome.status, outcome.err) == (3, "jaxfront: Out of memory\n")


@pytest.mark.parametrize("command", ["--help", "mfu --peak_flops=1 --flops_per_step=1 --step_seconds=1"])
def test_a_reader_that_has_left_is_no_failure(command, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
        assert main(command.split()) == 0
    assert capsys.readouterr().err == ""
