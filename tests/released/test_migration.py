from pathlib import Path

from jaxfront.runs import _migration
from tests.released.write import JOBS

# The release found this column by its name. Here it stands for a reading that takes a flag today.
READING = {"user_column": "user", "item_column": lambda description: "item", "encoding": lambda _: None}


def test_a_run_keeps_the_flags_of_its_first_reading(jaxfront, monkeypatch):
    monkeypatch.setitem(_migration._VERSION_1_READING, "train", READING)
    for steps in (13, 14):
        assert jaxfront(*JOBS["train"].split(), "--workdir=killed/train", f"--steps={steps}").status == 0
        flags = Path("killed/train/flags.txt").read_text().splitlines()
        assert {"--user_column=user", "--item_column=item", f"--steps={steps}"} <= set(flags)

    for _ in range(2):
        assert jaxfront(*JOBS["train"].split(), "--workdir=new").status == 0
        assert _migration.read_description(Path("new/environment.json"))["flags"]["user_column"] is None
