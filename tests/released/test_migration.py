from pathlib import Path

import pytest

from jaxfront._io.store._document import read_document, write_document
from jaxfront._run.workdir._description import WORKDIR
from tests.released.write import JOBS, OTHERS

READING = {"--label_column=none", "--ids=as_written"}


def test_only_a_run_of_the_release_has_the_flags_of_its_reading(jaxfront):
    for workdir, expected in [("killed/train", READING), ("new", set())]:
        for steps in (13, 14):
            outcome = jaxfront(*JOBS["train"].split(), f"--workdir={workdir}", f"--steps={steps}")
            assert outcome.status == 0, outcome.err
            assert READING.intersection(Path(workdir, "flags.txt").read_text().splitlines()) == expected


def test_a_run_from_before_the_present_seeding_gives_its_results_and_is_not_rerun(jaxfront):
    path = Path("finished/cluster/environment.json")
    description = read_document(path, WORKDIR)
    del description["seeding_version"]
    write_document(path, WORKDIR, description)
    assert "stored results" in jaxfront(*JOBS["cluster"].split(), "--workdir=finished/cluster").err
    outcome = jaxfront("verify", "finished/cluster")
    assert (outcome.status, "seeded KMeans as only an earlier release does" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("job", "data", "column"),
    [("train", "pairs.csv", "user"), ("train", "pairs.csv", "item"), ("replay", "ids.txt", "id")],
)
def test_a_run_of_the_release_keeps_a_column_that_is_named_like_another(jaxfront, job, data, column):
    data = Path("inputs", data)
    data.write_text(data.read_text().replace(column, "rating", 1))
    path = Path("finished", job, "environment.json")
    description = read_document(path, WORKDIR)
    description["input"]["source"] = description["input"]["source"].replace(f"'{column}'", "'rating'")
    write_document(path, WORKDIR._replace(version=1), description)
    command = (JOBS | OTHERS)[job].split()
    assert "stored results" in jaxfront(*command, f"--workdir={path.parent}").err
    assert f"set --{column}_column" in jaxfront(*command, "--workdir=new").err
