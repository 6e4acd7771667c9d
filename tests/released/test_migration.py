from pathlib import Path

from tests.released.write import JOBS

READING = {"--label_column=none", "--ids=as_written"}


def test_only_a_run_of_the_release_has_the_flags_of_its_reading(jaxfront):
    for workdir, expected in [("killed/train", READING), ("new", set())]:
        for steps in (13, 14):
            outcome = jaxfront(*JOBS["train"].split(), f"--workdir={workdir}", f"--steps={steps}")
            assert outcome.status == 0, outcome.err
            assert READING.intersection(Path(workdir, "flags.txt").read_text().splitlines()) == expected
