import csv
import json
import os
import shutil
import tempfile

import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront import embedding, kmeans

X = np.random.default_rng(0).standard_normal((600, 5), np.float32)
WEIGHTS = np.random.default_rng(1).integers(4, size=len(X))
LEVELS = ["--k=6,4", "--max_iter=3", "--metric=cosine"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    np.save("x.npy", X)
    np.save("start.npy", X[:6])
    np.save("w.npy", WEIGHTS)


@pytest.fixture
def cluster(jaxfront):
    def cluster(workdir, *flags):
        outcome = jaxfront("cluster", f"--workdir={workdir}", "--data=x.npy", *flags, "--json")
        assert outcome.status == 0, outcome.err
        return outcome

    return cluster


def lines(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def nearest(x, centroids):
    distances = np.square(x[:, None].astype(np.float64) - centroids).sum(2)
    return distances.argmin(1), distances.min(1)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--k=6", {}),
        (
            "--k=6 --init=random --n_init=3 --seed=5 --tol=0.5",
            {"init": "random", "n_init": 3, "seed": 5, "tol": 0.5},
        ),
        ("--init=start.npy --max_iter=2 --weights=w.npy", {"init": X[:6], "max_iter": 2, "weights": WEIGHTS}),
        ("--k=6 --sample_rows=100 --metric=cosine", {"sample_rows": 100, "metric": "cosine"}),
        (
            "--init=start.npy --max_iter=1 --implementation=xla",
            {"init": X[:6], "max_iter": 1, "implementation": "xla"},
        ),
    ],
)
def test_the_files_and_results_are_the_library_s(cluster, flags, options):
    results, expected = cluster("run", *flags.split()).results, kmeans.fit(X, 6, **options)
    np.testing.assert_array_equal(np.load("run/centroids.npy"), expected.centroids, strict=True)
    np.testing.assert_array_equal(np.load("run/labels.npy"), expected.labels, strict=True)
    for name in ("inertia", "iterations", "converged", "implementation"):
        assert results[name] == getattr(expected, name)
    assert results["levels"][0]["largest"] == expected.sizes.max()


def test_each_step_has_its_metrics_fingerprints_and_timeline(cluster):
    results = cluster("run", *LEVELS, "--chunk_rows=250").results
    metrics, events = lines("run/metrics.jsonl"), lines("run/timeline.jsonl")
    assert [(m["step"], m["level"], m["iteration"]) for m in metrics] == [
        (s, *divmod(s, 4)) for s in range(8)
    ]
    assert metrics[0]["inertia"] > metrics[3]["inertia"] > metrics[7]["inertia"] == results["inertia"]
    records = [(line["step"], line["tensor"]) for line in lines("run/fingerprints.jsonl") if "tensor" in line]
    assert records[:-2] == [(s, name) for s in range(8) for name in ("centroids", "inertia", "labels")]
    for step in range(8):
        assert {e["chunk"] for e in events if (e["step"], e["stage"]) == (step, "compute")} >= {0, 1, 2}
    assert len({json.dumps({**event, "step": 0}) for event in events}) == len(events)
    reading = sum(e["stop_seconds"] - e["start_seconds"] for e in events if e["stage"] == "read")
    assert results["read_seconds"] == pytest.approx(reading)
    assert reading > 0


def test_residual_codes_are_each_level_s_nearest_and_given_centroids_repeat_them(jaxfront, cluster):
    fitted = cluster("run", *LEVELS, "--weights=w.npy").results
    centroids, codes = np.load("run/centroids.npy"), np.load("run/labels.npy")
    assert centroids.shape == (2, 6, 5)
    assert np.isnan(centroids[1, 4:]).all()
    unit = X / np.linalg.norm(X, axis=1, keepdims=True)
    first, _ = nearest(unit, centroids[0])
    second, distances = nearest(unit - centroids[0, first], centroids[1, :4])
    np.testing.assert_array_equal(codes, np.stack([first, second], axis=1))
    assert fitted["inertia"] == pytest.approx(distances @ WEIGHTS, rel=1e-5)
    assert fitted["levels"][1]["distinct_codes"] == len(np.unique(codes, axis=0))
    for workdir, given in (("a", "run"), ("b", "run/centroids.npy")):
        labelled = cluster(workdir, f"--centroids={given}", "--weights=w.npy").results
        assert (labelled["digest"], labelled["metric"]) == (fitted["digest"], "cosine")
        assert labelled["inertia"] == pytest.approx(fitted["inertia"])
    assert jaxfront("verify", "a").status == 0


def test_fewer_rows_than_centroids_can_be_labelled(jaxfront):
    np.savetxt("centroids.csv", X[:50], delimiter=";")
    np.save("few.npy", X[[7, 3]])
    outcome = jaxfront("cluster", "--data=few.npy", "--centroids=centroids.csv")
    assert np.load("runs/cluster/labels.npy").tolist() == [7, 3]
    assert "50 clusters (euclidean), from the given centroids\n" in outcome.out
    assert "Inertia   0\n" in outcome.out


def test_a_table_s_labels_come_with_their_keys(jaxfront, cluster):
    ids = 2**63 - 1 - np.arange(300)
    table = embedding.Table(dim=5, cache_rows=128, optimizer=optax.adagrad(0.1))
    table.write({"user": ids, "item": -ids}, {"user": X[:300], "item": X[300:]})
    table.save("table")
    cluster("run", "--data=table", "--k=6,4")
    with open("run/labels.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["feature", "id", "level_0", "level_1"]
    labels, _ = nearest(X, np.load("run/centroids.npy")[0])
    keys = [("user", id) for id in ids] + [("item", -id) for id in ids]
    assert {(row[0], int(row[1])): int(row[2]) for row in rows} == dict(zip(keys, labels, strict=True))
    assert [list(map(int, row[2:])) for row in rows] == np.load("run/labels.npy").tolist()
    assert jaxfront("verify", "run").status == 0
    assert "has no table" in jaxfront("cluster", "--data=run", "--k=2").err


def test_a_trained_workdir_s_items_get_the_clusters_that_train_gave_them(cluster, finished):
    cluster("run", f"--data={finished.workdir}", "--select=item", "--k=4", "--metric=cosine")
    with open("run/labels.csv") as ours, open(finished.workdir / "clusters.csv", encoding="utf-8") as theirs:
        expected = [["item", row["item"], row["cluster"]] for row in csv.DictReader(theirs)]
        assert list(csv.reader(ours)) == [["feature", "id", "cluster"], *expected]


def test_tuning_flags_and_the_file_s_format_change_no_bit(jaxfront, cluster):
    cluster("a", *LEVELS, "--weights=w.npy")
    pq.write_table(pa.table({"id": range(600), "uses": WEIGHTS, "v": list(X)}), "x.parquet")
    reading = ["--data=x.parquet", "--select=v", "--weights=x.parquet", "--weights_select=uses"]
    cluster("b", "--flagfile=a/flags.txt", *reading, "--chunk_rows=77", "--memory_mib=1")
    assert jaxfront("diff", "a", "b").status == 0
    assert "is finished" in cluster("a", *LEVELS, *reading).err
    shutil.move("x.parquet", "moved.parquet")
    assert jaxfront("verify", "b", "--data=moved.parquet").status == 0


@pytest.mark.slow
def test_a_spreadsheet_s_file_is_read_with_notes_and_its_flags_replay(jaxfront):
    with open("shops.csv", "w", encoding="cp1252") as file:
        file.write("Läden\nname\tx\ty\na\t0,5\t0\nb\t1,5\t0\nc\t9\t9\n")
    reading = ["--encoding=windows-1252", "--delimiter=\t", "--decimal=,"]
    outcome = jaxfront("cluster", "--workdir=run", "--data=shops.csv", *reading, "--k=2")
    assert sorted(np.load("run/centroids.npy").tolist()) == [[1, 0], [9, 9]]
    assert "shops.csv: Left out these columns: 1 'name'; --select" in outcome.err
    assert "Inertia   0.5\n" in outcome.out
    assert jaxfront("verify", "run").status == 0


@pytest.mark.parametrize(
    ("short", "long"),
    [("--max_iter=1", "--max_iter=3"), ("--k=6", "--k=6,4"), ("--n_init=1", "--n_init=2")],
)
def test_a_finished_run_is_carried_on_to_the_bits_of_a_longer_one(jaxfront, cluster, short, long):
    cluster("run", *LEVELS, short)
    assert "Resuming from step" in cluster("run", *LEVELS, long).err
    cluster("fresh", *LEVELS, long)
    assert jaxfront("diff", "run", "fresh").status == 0
    assert {event["resumes"] for event in lines("run/timeline.jsonl")} == {0, 1}


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_on_the_same_bits(jaxfront, cluster, killed):
    fresh = cluster("fresh", *LEVELS).results
    for name, count in [("checkpoint.json", 6), ("labels.npy", 1)]:
        stderr = killed(name, count, "cluster", "--workdir=run", "--data=x.npy", *LEVELS)
        assert f"jaxfront cluster --workdir={os.path.abspath('run')}" in jaxfront("verify", "run").err
        for log in ("metrics", "timeline", "fingerprints"):
            if name == "checkpoint.json":
                with open(f"run/{log}.jsonl", "a") as file:
                    file.write('{"step": 1')
    assert "Resuming from step 5\n" in stderr
    assert cluster("run", *LEVELS, "--chunk_rows=99").results["digest"] == fresh["digest"]
    assert jaxfront("diff", "run", "fresh").status == 0
    assert [m["inertia"] for m in lines("run/metrics.jsonl")] == [
        m["inertia"] for m in lines("fresh/metrics.jsonl")
    ]


def test_a_refused_resume_names_the_cause_and_leaves_the_run_alone(jaxfront, cluster, tmp_path):
    cluster("run", *LEVELS, "--n_init=2")
    before = contents(tmp_path / "run")
    np.save("other.npy", X[::-1])
    for flag, cause in {
        "--seed=1": "--seed was 0 and is 1",
        "--k=6": '--k was "6,4" and is "6"',
        "--k=6,40": "--k was",
        "--init=random": "--init was",
        "--weights=w.npy": "--weights was unset",
        "--data=other.npy": "--data was",
        "--max_iter=2": "--max_iter was 3",
        "--max_iter=4": "max_iter=3",
    }.items():
        refused = jaxfront("cluster", "--workdir=run", "--flagfile=run/flags.txt", flag)
        assert refused.status == 2
        assert cause in refused.err
    np.save("x.npy", X[::-1])
    assert "other data" in jaxfront("cluster", "--workdir=run", "--flagfile=run/flags.txt").err
    assert "Give the original with --data" in jaxfront("verify", "run").err
    assert contents(tmp_path / "run") == before


def test_a_bad_row_is_named_and_the_workdir_stays_free(jaxfront, cluster):
    np.save("bad.npy", np.vstack([X, np.full((1, 5), np.nan)]))
    refused = jaxfront("cluster", "--workdir=run", "--data=bad.npy", "--k=3")
    assert refused.status == 2
    assert "bad.npy, row 600 has NaN" in refused.err
    cluster("run", "--k=4")


def test_verify_and_diff_catch_another_seed_and_altered_labels(jaxfront, cluster):
    cluster("run", "--k=6")
    cluster("other", "--k=6", "--seed=1")
    first = jaxfront("diff", "run", "other", "--json").results["first"]
    assert (first["step"], first["tensor"]) == (0, "centroids")
    assert jaxfront("verify", "run").status == 0
    np.save("run/labels.npy", np.load("other/labels.npy"))
    outcome = jaxfront("verify", "run")
    assert outcome.status == 1
    assert "labels.npy is not the rerun's" in outcome.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--k=2", "--data is missing"),
        ("--data=x.npy", "--k is missing"),
        *((f"--data=x.npy --k={k}", "--k is") for k in ("0", "2,", "2.5", "-1", "601", "2,601", "")),
        ("--data=x.npy --k=2 --tol=nan", "--tol"),
        ("--data=x.npy --k=2 --metric=manhattan", "cosine"),
        ("--data=x.npy --k=2 --implementation=pallas", "Pallas"),
        ("--data=x.npy --k=2 --workdir=", "--workdir is empty"),
        ("--data=x.npy --k=2 --select=1", "--select means nothing"),
        ("--data=absent.npy --k=2", "absent.npy"),
        ("--data=x.npy --k=2 --init=kmeans++", "k-means++, random"),
        ("--data=x.npy --k=2 --init=start.npy", "--init has 6 centroids"),
        ("--data=x.npy --k=6,6 --init=start.npy", "--k has several"),
        ("--data=x.npy --k=6 --centroids=start.npy", "--k is for fitting"),
        ("--data=x.npy --centroids=w.npy", "--centroids has shape (600,)"),
        ("--data=x.npy --centroids=narrow.npy", "2 columns"),
        ("--data=x.npy --k=2 --weights=start.npy", "--weights has shape (6, 5)"),
        ("--data=x.npy --k=2 --weights=negative.npy", "row 4 is -1"),
        ("--data=x.npy --k=2 --weights=x.npy", "--weights is --data"),
        ("--data=x.npy --k=2 --weights_select=1", "Give --weights too"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(jaxfront, tmp_path, flags, cause):
    np.save("narrow.npy", X[:6, :2])
    np.save("negative.npy", 3 - np.arange(600))
    outcome = jaxfront("cluster", *flags.split())
    (line,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in line
    assert not (tmp_path / "runs").exists()


def test_nothing_of_the_user_s_is_overwritten(jaxfront, tmp_path):
    (tmp_path / "mine").mkdir()
    np.save("mine/labels.npy", X)
    assert "would be overwritten" in jaxfront("cluster", "--workdir=mine", "--data=x.npy", "--k=2").err
    assert "--workdir is --data" in jaxfront("cluster", "--workdir=mine", "--data=mine", "--k=2").err
    np.testing.assert_array_equal(np.load("mine/labels.npy"), X)
