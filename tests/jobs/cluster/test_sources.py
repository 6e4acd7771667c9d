"""What `jaxfront cluster` takes from other files and runs belongs to its data."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._run.workdir._description import WORKDIR

X = np.random.default_rng(0).standard_normal((60, 3)).round(3)


@pytest.fixture
def cluster(jaxfront, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def cluster(workdir, *flags, refused=None):
        outcome = jaxfront("cluster", f"--workdir={workdir}", *flags)
        assert outcome.status == (2 if refused else 0), outcome.err
        assert (refused or "") in outcome.err
        return None if refused else np.load(f"{workdir}/labels.npy").tolist()

    return cluster


def save(path, header, rows):
    np.savetxt(path, rows, "%s", ",", header=header, comments="")


def nearest(x, centroids):
    return np.square(x[:, None] - centroids).sum(2).argmin(1).tolist()


def test_centroids_are_matched_to_the_columns_by_name(cluster):
    save("a.csv", "a,b,c", X)
    save("b.csv", "B,C,A", X[:, [1, 2, 0]])
    save("c.csv", "a,b,z", X)
    labels = cluster("fit", "--data=a.csv", "--k=5")
    save("centroids.csv", "a,b,c", centroids := np.load("fit/centroids.npy"))
    save("unnamed.csv", "0,1,2", centroids)
    Path("latest").symlink_to("fit")
    for number, given in enumerate(["fit", "latest/centroids.npy", "centroids.csv"]):
        assert cluster(number, "--data=b.csv", f"--centroids={given}") == labels
    assert cluster("again", "--data=a.csv", "--centroids=0") == labels
    assert cluster("init", "--data=b.csv", "--init=fit", "--max_iter=0") == labels
    assert cluster("unnamed", "--data=a.csv", "--centroids=unnamed.csv") == labels
    cluster("other", "--data=c.csv", "--centroids=fit", refused="--nostrict")
    assert cluster("other", "--data=c.csv", "--centroids=fit", "--nostrict") == labels
    by_position = cluster("position", "--data=b.csv", "--centroids=fit", "--nostrict")
    assert by_position == nearest(X[:, [1, 2, 0]], centroids) != labels

    results = read_document(Path("fit/results.json"), kind := Format("jaxfront.results", 1))
    del results["column_names"]
    write_document(Path("fit/results.json"), kind, results)
    assert cluster("from_its_data", "--data=b.csv", "--centroids=fit") == labels


def test_centroids_label_by_the_metric_of_their_fit_and_only_once_it_is_finished(cluster):
    np.save("x.npy", 7 * X)
    codes = cluster("fit", "--data=x.npy", "--k=5,5", "--metric=cosine")
    shutil.copy("fit/centroids.npy", "copy.npy")
    cluster("a", "--data=x.npy", "--centroids=fit", "--metric=euclidean", refused="fitted with cosine")
    cluster("a", "--data=x.npy", "--centroids=copy.npy", refused="--metric=cosine")
    assert cluster("a", "--data=x.npy", "--centroids=copy.npy", "--metric=cosine") == codes
    Path("fit/results.json").unlink()
    for given in ("--centroids=fit", "--init=fit/centroids.npy"):
        cluster("b", "--data=x.npy", given, refused="not finished")
    assert cluster("b", "--data=x.npy", "--centroids=fit", "--nostrict") == codes


def test_weights_must_be_in_the_order_of_the_rows(cluster):
    names, weights = [f"p{i}" for i in range(60)], np.arange(60) % 7
    save("x.csv", "id,a,b,c", np.c_[names, X])
    save("w.csv", "ID,weight", np.c_[names, weights])
    save("sorted.csv", "ID,weight", sorted(np.c_[names, weights].tolist()))
    cluster("run", "--data=x.csv", "--k=5", "--weights=sorted.csv", refused="'id' of --weights differs")
    cluster("run", "--data=x.csv", "--k=5", "--weights=w.csv")
    cluster("as_they_come", "--data=x.csv", "--k=5", "--weights=sorted.csv", "--nostrict")


def test_a_trained_table_s_rows_have_their_names(cluster, jaxfront):
    shutil.copytree(Path(__file__).parents[2] / "released/e336510", ".", dirs_exist_ok=True)
    with open("inputs/pairs.csv", encoding="utf-8") as file:
        users, items = (list(dict.fromkeys(names)) for names in zip(*list(csv.reader(file))[1:], strict=True))

    def ids(workdir, *flags):
        cluster(workdir, "--data=finished/train", "--k=2", *flags)
        with open(f"{workdir}/labels.csv", encoding="utf-8") as file:
            return [row["id"] for row in csv.DictReader(file)]

    assert ids("both") == items + users
    assert jaxfront("verify", "both").status == 0
    for data in ("killed/train", "killed/train/checkpoint"):
        cluster("early", f"--data={data}", "--k=2", refused="not finished")
    cluster("early", "--data=killed/train", "--k=2", "--nostrict")

    Path("inputs/pairs.csv").write_text("user,item\n1,2\n")
    assert ids("items", "--select=item") == items
    cluster("users", "--data=finished/train", "--k=2", "--select=user", refused="--nonames")
    assert ids("users", "--select=user", "--nonames") == list(map(str, range(len(users))))


def test_a_run_of_version_1_keeps_the_numbers_in_its_labels(cluster, jaxfront):
    shutil.copytree(Path(__file__).parents[2] / "released/e336510/finished/train", "train")
    cluster("run", "--data=train", "--k=2", "--nonames")
    numbered, path = Path("run/labels.csv").read_bytes(), Path("run/environment.json")
    description = read_document(path, WORKDIR)
    del description["first_version"], description["flags"]["names"], description["flags"]["strict"]
    write_document(path, Format(WORKDIR.name, 1), description | {"seeding_version": 2})
    Path("run/flags.txt").write_text("--data=train\n--k=2\n")
    assert jaxfront("verify", "run").status == 0
    cluster("run", "--data=train", "--k=2", "--max_iter=200")
    assert Path("run/labels.csv").read_bytes() == numbered
