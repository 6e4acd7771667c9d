import gzip
import json
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront._core._errors import InputError
from jaxfront._io.shards._find import Shard, find_shards
from jaxfront._io.tabular._open import _partition


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def found(folder, pattern="", **options):
    return [os.path.relpath(shard.path, folder) for shard in find_shards(folder / pattern, **options)]


def test_a_file_or_a_pipe_is_its_own_shard_and_is_not_opened(tmp_path):
    os.mkfifo(pipe := tmp_path / "a=1*")
    assert find_shards(pipe) == [Shard(str(pipe))]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/part-*"])
def test_shards_come_in_natural_order_without_the_records_beside_them(tmp_path, pattern):
    shards = ["part-2.csv", "part-9.csv.gzip", "part-10.CSV.xz"]
    records = ["README.md", "_SUCCESS", ".part-2.csv.crc", "part-2.csv.md5", "._part-2.csv"]
    unfinished = ["_temporary/0/part-2.csv", ".ipynb_checkpoints/part-2-checkpoint.csv"]
    workdir = ["runs/a/environment.json", "runs/a/flags.txt", "runs/a/part-1.csv"]
    assert found(make(tmp_path / "x[1]", *shards, *records, *unfinished, *workdir), pattern) == shards


def test_a_pattern_that_names_a_hidden_folder_enters_it(tmp_path):
    assert found(make(tmp_path, "a/_old/1.csv", "a/2.csv"), "**/_old/*.csv") == ["a/_old/1.csv"]


@pytest.mark.parametrize("pattern", ["{}", "{}/*/*/*.csv", "*/*/*.csv"])
def test_partitions_are_the_text_of_the_folders_below_the_path(tmp_path, monkeypatch, pattern):
    folder = make(
        tmp_path / "run=1", "_day=007/city=a%2Fb/0.csv", "_day=8/city=__HIVE_DEFAULT_PARTITION__/0.csv"
    )
    monkeypatch.chdir(folder)
    partitions = [_partition(shard) for shard in find_shards(pattern.format(folder))]
    assert partitions == [{"_day": "007", "city": "a/b"}, {"_day": "8", "city": None}]


@pytest.mark.parametrize("pattern", ["", "*.csv*"])
def test_copies_and_links_count_once(tmp_path, pattern):
    make(tmp_path, "p0.csv", "p1.csv", "p1 (2).csv")
    (tmp_path / "p0.csv.gz").write_bytes(gzip.compress(b"p0.csv"))
    (tmp_path / "p1 (1).csv").write_text("p1.csv")
    (tmp_path / "p1.csv.bak").write_text("p1.csv")
    (tmp_path / "latest.csv").symlink_to("p1.csv")
    (tmp_path / "loop").symlink_to(".")
    assert found(tmp_path, pattern) == ["p0.csv", "p1 (2).csv", "p1.csv"]


@pytest.mark.parametrize(
    ("names", "pattern", "message"),
    [
        (["p0.csv", "p0.csv.gz"], "", "two versions of one shard"),
        (["p0.csv", "p0.snappy.parquet"], "p*", "two versions of one shard"),
        (["p0.csv", "q.parquet"], "", "several kinds"),
        (["p0.csv", "p1.csv.lz4"], "", "p1.csv.lz4' looks like data"),
        (["p0.csv", "p1"], "", "p1' looks like data"),
        (["p0.csv", "_more.csv"], "", "_more.csv' looks like data"),
        (["p0.csv", "more.xlsx"], "", "more.xlsx' looks like data"),
        (["p0.csv", "old/p0.csv"], "", "different folders"),
        (["p0.csv", "p1.csv", "merged.csv"], "", "holds the rows of the other shards"),
        (["x-0-of-3.csv", "x-2-of-3.csv", "x-1-of-3.csv.md5"], "*.csv", "2 of the 3 shards"),
        (["x-0-of-2.csv", "y-0-of-2.csv"], "", "1 of the 2 shards"),
        (["x-0-of-1.csv", "x-0-of-2.csv", "x-1-of-2.csv"], "", "as 1 shards and as 2"),
        (["data/train-0-of-1.csv", "data/test-0-of-1.csv"], "", "different splits"),
        (["split=train/0.csv", "split=val/0.csv"], "", "different splits"),
        (["data/0.parquet", "metadata/v1.metadata.json"], "data", "Iceberg"),
        (["0.parquet", ".hoodie/hoodie.properties"], "*.parquet", "Hudi"),
        (["0.parquet", f"_delta_log/{3:020}.json"], "", "Delta log .* is damaged or incomplete"),
        (["day=1/0.csv", "day=2/0.csv.lz4"], "", "looks like data"),
        (["notes.txt"], "", "no shards"),
        ([], "*.csv", "No file matches"),
    ],
)
def test_files_that_may_not_be_the_whole_data_once_are_refused(tmp_path, names, pattern, message):
    with pytest.raises(InputError, match=message):
        found(make(tmp_path, *names), pattern)


@pytest.mark.parametrize(
    "names",
    [
        ["test.csv", "train.csv"],
        ["a/0.csv", "b/0.csv"],
        ["s=test/0.csv", "s=train/0.csv"],
        ["a.csv", "all.csv"],
    ],
)
def test_the_pattern_that_a_refusal_names_takes_all_shards(tmp_path, names):
    with pytest.raises(InputError) as refusal:
        found(make(tmp_path, *names))
    assert found(tmp_path, re.search("pattern: '(.*)'", str(refusal.value))[1]) == names


@pytest.mark.parametrize("pattern", ["*.parquet", "**/*.parquet", "./*"])
def test_a_pattern_enters_the_folders_that_spark_names_as_files(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(make(tmp_path, "a.parquet", "b.parquet/part-0.parquet", "b.parquet/_SUCCESS"))
    names = [os.path.normpath(shard.path) for shard in find_shards(pattern)]
    assert names == ["a.parquet", "b.parquet/part-0.parquet"]


def test_a_pattern_settles_what_a_folder_leaves_open(tmp_path):
    make(tmp_path, "train-0-of-2.csv", "train-1-of-2.csv", "test-0-of-1.csv", "more/train.csv")
    assert found(tmp_path, "train-*.csv") == ["train-0-of-2.csv", "train-1-of-2.csv"]
    assert found(tmp_path, "**/train*") == ["more/train.csv", "train-0-of-2.csv", "train-1-of-2.csv"]
    assert found(tmp_path, "train-1*") == ["train-1-of-2.csv"]
    assert found(tmp_path, checked=False) == ["test-0-of-1.csv", "train-0-of-2.csv", "train-1-of-2.csv"]


def test_other_kinds_of_file_in_subfolders_are_only_named(tmp_path):
    make(tmp_path, "licence.csv", "meta/0.parquet", "plots/a.npz")
    assert found(tmp_path, notes=(notes := [])) == ["licence.csv"]
    assert notes == ["Left out what is no .csv file: 'meta/0.parquet', 'plots/a.npz'."]


def test_a_broken_link_is_refused(tmp_path):
    (make(tmp_path, "0.csv") / "1.csv").symlink_to("absent")
    with pytest.raises(InputError, match=r"Cannot read .*1\.csv"):
        found(tmp_path)


def test_a_delta_table_has_the_files_that_its_log_counts(tmp_path):
    def commit(number, *actions):
        (tmp_path / f"_delta_log/{number:020}.json").write_text("\n".join(map(json.dumps, actions)))

    make(
        tmp_path,
        "0.parquet",
        "1 a.parquet",
        "2.parquet",
        "uncommitted.parquet",
        "_delta_log/_last_checkpoint",
    )
    commit(0, {"add": {"path": "0.parquet"}}, {"add": {"path": "1%20a.parquet"}})
    commit(1, {"add": {"path": "2.parquet"}}, {"remove": {"path": "0.parquet"}})
    assert found(tmp_path) == found(tmp_path, "**/*.parquet") == ["1 a.parquet", "2.parquet"]

    checkpoint = pa.table({"add": [{"path": "0.parquet"}, {"path": "1%20a.parquet"}, None]})
    pq.write_table(checkpoint, tmp_path / f"_delta_log/{0:020}.checkpoint.parquet")
    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    assert found(tmp_path) == ["1 a.parquet", "2.parquet"]

    (tmp_path / "2.parquet").unlink()
    with pytest.raises(InputError, match=r"2\.parquet is in the Delta log, and is missing"):
        found(tmp_path)
    commit(2, {"add": {"path": "2.parquet", "deletionVector": {"cardinality": 1}}})
    with pytest.raises(InputError, match="deletion vectors"):
        found(tmp_path)
