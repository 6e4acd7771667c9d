import shutil
import tempfile

import pytest

from jaxfront._io.store._document import read_document, write_document
from jaxfront._run.workdir._description import WORKDIR
from jaxfront._run.workdir._workdir import RESULTS


@pytest.fixture(scope="module")
def short(jaxfront, small, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("short")
    assert jaxfront("train", f"--workdir={workdir}", *small, "--steps=3", "--host_rows=5").status == 0
    return workdir


@pytest.fixture
def copy(short, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return shutil.copytree(short, tmp_path / "copy")


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), encoding="utf-8")


def test_a_rerun_is_identical_and_leaves_nothing_behind(jaxfront, copy, data, tmp_path):
    outcome = jaxfront("verify", copy, f"--data={shutil.copy(data, copy)}")
    assert (outcome.status, outcome.out) == (
        0,
        "The rerun is identical: all 10 fingerprints agree bit for bit.\n",
    )
    assert list(tmp_path.iterdir()) == [copy]


def test_a_slightly_other_rate_is_caught_at_the_first_step_that_it_reaches(jaxfront, copy, tmp_path):
    edit(copy / "flags.txt", "--learning_rate=0.1", "--learning_rate=0.10001")
    outcome = jaxfront("verify", copy, "--json")
    first = outcome.results["first"]
    assert (outcome.status, outcome.results["identical"], first["step"], first["tensor"]) == (
        1,
        False,
        1,
        "logits",
    )

    (rerun,) = tmp_path.glob("jaxfront-verify-*")
    compared = jaxfront("diff", copy, rerun / "fingerprints.jsonl")
    assert compared.status == 1
    assert compared.out.startswith("The runs differ: 'logits' differs at step 1")


@pytest.mark.parametrize(("moved", "peak"), [({}, 7.0), ({"cpu_model": "another"}, 1e11)])
def test_altered_clusters_are_caught_and_the_peak_is_measured_again_only_elsewhere(
    jaxfront, copy, tmp_path, moved, peak
):
    edit(copy / "clusters.csv", "g0", "g1")
    results, about = copy / "results.json", copy / "environment.json"
    write_document(results, RESULTS, read_document(results, RESULTS) | {"peak_flops": 7.0})
    description = read_document(about, WORKDIR)
    write_document(about, WORKDIR, description | {"environment": description["environment"] | moved})
    outcome = jaxfront("verify", copy)
    assert outcome.status == 1
    assert "clusters.csv is not the rerun's" in outcome.out
    (rerun,) = tmp_path.glob("jaxfront-verify-*")
    assert read_document(rerun / "results.json", RESULTS)["peak_flops"] == peak


def test_a_damaged_checkpoint_is_named(jaxfront, copy):
    (shard,) = (copy / "checkpoint").glob("*.npy")
    shard.write_bytes(shard.read_bytes()[:-1])
    outcome = jaxfront("verify", copy)
    assert outcome.status == 2
    assert shard.name in outcome.err


def test_flags_that_say_how_to_read_the_data_are_taken(jaxfront, tmp_path):
    (tmp_path / "ids.csv").write_text("id\n" + "".join(f"ж{n % 7}\n" for n in range(50)), "utf-8")
    (tmp_path / "saved.csv").write_text("n;ж\n" + "".join(f"{n};ж{n % 7}\n" for n in range(50)), "koi8-r")
    workdir, moved = tmp_path / "run", [f"--data={tmp_path / 'saved.csv'}", "--encoding", "koi8-r"]
    assert jaxfront("replay", f"--trace={tmp_path / 'ids.csv'}", f"--workdir={workdir}").status == 0
    assert jaxfront("verify", workdir, *moved, "--id_column=ж", "--header").status == 0

    other_column = jaxfront("verify", workdir, *moved, "--id_column=n")
    assert (other_column.status, "is not what the run" in other_column.err) == (2, True)
    for flag in ("--user_column=n", "--policy=lru"):  # Another command's, and one that decides the result
        refused = jaxfront("verify", workdir, flag)
        assert (refused.status, flag[2:].partition("=")[0] in refused.err) == (2, True)
