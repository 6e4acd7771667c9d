import numpy as np
import pytest


@pytest.fixture(autouse=True)
def loop(tmp_path, monkeypatch):
    """Ten passes over 200 ids, on which an LRU of 128 never hits."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("loop.txt", np.arange(2000) % 200, "%d")


def test_each_size_and_policy_gets_a_result(jaxfront):
    flags = ["replay", "--trace=loop.txt", "--cache_rows=100, 1024", "--policy=lru,decay"]
    results = jaxfront(*flags, "--json").results
    rows = {(row["cache_rows"], row["policy"]): row["hit_rate"] for row in results["results"]}
    assert list(rows) == [(128, "lru"), (128, "decay"), (1024, "lru"), (1024, "decay")]
    assert (rows[128, "lru"], rows[1024, "lru"], rows[1024, "decay"]) == (0, 0.9, 0.9)
    assert (results["hit_rate"], results["requests"], results["ids"]) == (0, 2000, 200)
    assert results["unlimited_hit_rate"] == 0.9
    assert results["optimal_hit_rate"] == pytest.approx(0.9 * 128 / 200, abs=0.005)

    lines = [line.split() for line in jaxfront(*flags).out.splitlines()]
    assert lines[-3] == ["cache", "rows", "lru", "decay", "optimum"]
    assert lines[-1] == ["1,024", "0.9000", "0.9000", "0.9000"]


def test_batches_count_distinct_ids(jaxfront):
    flags = "--trace=loop.txt --cache_rows=1024 --batch_size=400 --max_requests=1600 --json"
    results = jaxfront("replay", *flags.split()).results
    assert (results["hits"], results["misses"]) == (600, 200)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--trace"),
        ("--trace=absent.txt", "absent.txt"),
        ("--trace=loop.txt --cache_rows=262,144", "one size or several"),
        ("--trace=loop.txt --cache_rows=0", "--cache_rows"),
        ("--trace=loop.txt --cache_rows=65,536,000", "commas"),
        ("--trace=loop.txt --cache_rows=1e6", "--cache_rows"),
        ("--trace=loop.txt --cache_rows=100000000000000", "TiB of memory"),
        ("--trace=loop.txt --policy=lru,fifo", "'fifo'"),
        ("--trace=loop.txt --batch_size=0", "--batch_size"),
        ("--trace=loop.txt --dtype=float32", "int64"),
        ("--trace=loop.txt --dtype=int32 --header", "only one"),
    ],
)
def test_bad_input_names_its_cause(jaxfront, flags, cause):
    outcome = jaxfront("replay", *flags.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err.splitlines()[-1]
