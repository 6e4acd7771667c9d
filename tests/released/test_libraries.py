"""What the libraries of the release stored opens with every value, and work goes on from it."""

import csv
import dataclasses

import numpy as np
import optax
import pytest

from jaxfront import cost, determinism, embedding, kmeans

IDS = {"user": [-(2**63), 1, 2, 2**40], "item": [1, 2, 3, 4]}


@dataclasses.dataclass
class Entry:
    row: np.ndarray
    mean: np.ndarray | float = 0.0
    square: np.ndarray | float = 0.0
    frequency: int = 0
    version: int = 0


def adam_step(entries, step, **ids):
    """In float64, with each row as its own gradient."""
    for feature, numbers in ids.items():
        for number in set(numbers):
            entry = entries[feature][number]
            entry.mean = 0.9 * entry.mean + 0.1 * entry.row
            entry.square = 0.999 * entry.square + 0.001 * entry.row**2
            move = entry.mean / (1 - 0.9**step) / np.sqrt(entry.square / (1 - 0.999**step))
            entry.row = entry.row - 0.1 * move
            entry.frequency += numbers.count(number)
            entry.version = step


def entries_after(steps):
    rows = {"user": np.arange(1.0, 9).reshape(4, 2), "item": -np.arange(1.0, 9).reshape(4, 2)}
    entries = {feature: dict(zip(IDS[feature], map(Entry, rows[feature]), strict=True)) for feature in IDS}
    adam_step(entries, 1, user=[-(2**63), 1, 1, 2**40], item=[1, 2, 3, 3])
    if steps == 2:
        del entries["item"][2]
        adam_step(entries, 2, user=[1, 1, 1, 1], item=[3, 3, 3])
    return entries


def assert_holds(table, entries):
    arrays = table.export_arrays()
    for feature, expected in entries.items():
        assert arrays.keys[feature].tolist() == list(expected)
        np.testing.assert_allclose(arrays.values[feature], [one.row for one in expected.values()], rtol=1e-5)
        assert arrays.frequencies[feature].tolist() == [one.frequency for one in expected.values()]
        assert arrays.versions[feature].tolist() == [one.version for one in expected.values()]


@pytest.mark.parametrize(
    ("name", "steps"), [("table_full", 1), ("table_incremental", 2), ("table_sharded", 2)]
)
def test_a_table_opens_whole_and_trains_on(name, steps):
    def restore():
        return embedding.Table.restore(name, cache_rows=128, optimizer=optax.adam(0.1))

    table, entries = restore(), entries_after(steps)
    assert (table.step, table.extra["cursor"], table.extra["rate"]) == (steps, 7, 0.25)
    assert table.extra["weights"].tolist() == [1.5, 2.5]
    assert_holds(table, entries)
    unadmitted = table.export_arrays({"item": np.array([9])})
    assert unadmitted.frequencies["item"].tolist() == [steps - 1]
    fresh = embedding.Table(2, cache_rows=128, optimizer=optax.adam(0.1), seed=7)
    np.testing.assert_array_equal(unadmitted.values["item"], fresh.read({"item": np.array([9])})["item"])

    # A step on every key shows the optimizer's state, and its count.
    ids = {feature: list(entries[feature]) for feature in entries}
    batch = table.lookup({feature: np.array(numbers) for feature, numbers in ids.items()})
    table.update(batch, batch.rows)
    adam_step(entries, steps + 1, **ids)
    assert_holds(table, entries)
    table.save(name, incremental=True)
    assert_holds(restore(), entries)

    table.lookup({"item": np.array([9])})
    assert (9 in table.ids("item")) == (steps == 2)


def lloyd_step(points, centroids):
    labels = np.linalg.norm(points[:, None] - centroids, axis=2).argmin(axis=1)
    return np.array([points[labels == label].mean(axis=0, dtype="f8") for label in range(len(centroids))])


def test_kmeans_opens_and_goes_on():
    points = np.load("inputs/points.npy")
    expected = points[:3]
    for iterations in (1, 2):
        expected = lloyd_step(points, expected)
        result = kmeans.fit(points, 3, init=points[:3], max_iter=iterations, tol=0, checkpoint="kmeans")
        assert (result.resumed_at, result.iterations) == (1, iterations)
        np.testing.assert_allclose(result.centroids, expected, atol=1e-6)


@pytest.mark.parametrize("path", ["profile.json", "finished/fit/profile.json"])
def test_a_profile_has_its_points_and_answers(path):
    with open("inputs/timings.csv") as file:
        points = {int(row["nbytes"]): float(row["seconds"]) for row in csv.DictReader(file)}
    profile = cost.Profile.load(path)
    (curve,) = profile.curves
    assert (curve.op, curve.devices, curve.devices_per_node) == ("all_reduce", 4, 4)
    assert dict(zip(curve.nbytes, curve.seconds, strict=True)) == points
    answer = profile.predict("all_reduce", 3000, devices=4)
    assert (answer.seconds, answer.source) == (pytest.approx(13e-6), "interpolated")
    assert answer.low <= answer.seconds <= answer.high
    assert profile.predict("all_reduce", 2**16, devices=4).source == "extrapolated"


def record(path, logits, *, resume_at=None):
    where = {"requests": ["a", 7], "positions": np.array([[0, 1], [0, -1]]), "stage": "prefill"}
    with determinism.Recorder(path, resume_at=resume_at) as log:
        if resume_at is None:
            log.record(0, {"weights": np.arange(12, dtype="f4").reshape(2, 2, 3), "loss": np.float32("nan")})
        log.record_batch(1, np.array([[5, 9], [7, 0]]), **where)
        log.record(1, {"logits": logits}, **where)
    return path


def test_a_log_compares_with_one_of_today_and_resumes():
    logits = np.arange(12, dtype="f4").reshape(2, 2, 3)
    same = determinism.diff("fingerprints.jsonl", record("same.jsonl", logits))
    assert (same.identical, same.records) == (True, 5)

    logits[0, 1, 0] += 1
    first = determinism.diff("fingerprints.jsonl", record("other.jsonl", logits)).first
    assert (first.step, first.tensor, first.request, first.position) == (1, "logits", "a", 1)

    assert determinism.diff(record("fingerprints.jsonl", logits, resume_at=1), "other.jsonl").identical
