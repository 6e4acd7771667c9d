"""Saving after each step, and resuming."""

import contextlib
import pathlib
import shutil

import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._core._errors import InputError

D, K = 20, 8


class StoppedError(Exception):
    pass


def stop_at(number):
    def callback(step):
        if step.number == number:
            raise StoppedError

    return callback


CASES = {
    "several starts": {"n_init": 3, "max_iter": 3, "init": "random"},
    "relocation": {"init": np.zeros((K, D)), "max_iter": 3},
    "weights and a sample": {"weights": np.arange(500) % 4 / 3, "sample_rows": 300, "tol": 0.1},
    "cosine": {"metric": "cosine", "init": "random", "max_iter": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_after_any_step_changes_no_bit(implementation, case, blobs, tmp_path, bits):
    options, seen = {**CASES[case], "implementation": implementation}, []
    expected = kmeans.fit(blobs, K, callback=seen.append, **options)
    assert (expected.resumed_at, expected.steps > 2) == (None, True)
    for number in range(expected.steps):  # Each call saves one more step.
        with contextlib.suppress(StoppedError):
            kmeans.fit(blobs, K, checkpoint=tmp_path / "a", callback=stop_at(number + 1), **options)
        later, folder = [], shutil.copytree(tmp_path / "a", tmp_path / str(number))
        result = kmeans.fit(blobs, K, checkpoint=folder, callback=later.append, chunk_rows=321, **options)
        assert (bits(result), result.resumed_at) == (bits(expected), seen[number].iteration)
        assert [(s.number, s.changed) for s in later] == [(s.number, s.changed) for s in seen[number + 1 :]]


def test_more_iterations_and_more_starts_carry_on(blobs, tmp_path, bits):
    for options in ({"max_iter": 0}, {"max_iter": 2}, {"max_iter": 4}, {"max_iter": 4, "n_init": 3}):
        result = kmeans.fit(blobs, K, init="random", checkpoint=tmp_path, **options)
        assert bits(result) == bits(kmeans.fit(blobs, K, init="random", **options))
    assert result.resumed_at == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 9}, "has k=8, but this fit has k=9"),
        ({"seed": 1}, "has seed=0"),
        ({"tol": 0}, "has tol=0.0001"),
        ({"metric": "cosine"}, "has metric='euclidean'"),
        ({"init": "k-means++"}, "has init='random'"),
        ({"weights": np.ones(500)}, "has weights=None"),
        ({"sample_rows": 99}, "has sample_rows=None"),
        ({"n_init": 1}, "has begun 2 starts"),
        ({"max_iter": 3}, "has finished starts with max_iter=2"),
        ({"data": np.ones((499, D), np.float32)}, r"has shape=\[500, 20\]"),
        ({"data": np.ones((500, D))}, "has dtype='float32'"),
    ],
)
def test_another_fit_is_refused_by_name_and_nothing_is_lost(change, message, blobs, tmp_path):
    options = {"data": blobs, "k": K, "init": "random", "n_init": 2, "max_iter": 2, "checkpoint": tmp_path}
    kmeans.fit(**options)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        kmeans.fit(**options | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_other_data_and_fewer_iterations_are_refused(blobs, tmp_path):
    kmeans.fit(blobs, K, init="random", max_iter=2, checkpoint=tmp_path)
    with pytest.raises(InputError, match="has made 2 iterations, but max_iter is 1"):
        kmeans.fit(blobs, K, init="random", max_iter=1, checkpoint=tmp_path)
    blobs[123, 4] += 0.1
    with pytest.raises(InputError, match="was made from other data"):
        kmeans.fit(blobs, K, init="random", checkpoint=tmp_path)


def test_damaged_centroids_are_refused(blobs, tmp_path):
    kmeans.fit(blobs, K, max_iter=1, checkpoint=tmp_path)
    (path,) = tmp_path.glob("*current.npy")
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="does not match its checksum"):
        kmeans.fit(blobs, K, checkpoint=tmp_path)


def test_format_version_1_resumes(implementation, tmp_path):
    # It was stopped in the second of two starts, after one iteration.
    folder = shutil.copytree(pathlib.Path(__file__).with_name("checkpoint_v1"), tmp_path / "checkpoint")
    x = (np.arange(60 * D).reshape(60, D) ** 2 % 101).astype(np.float32)
    (path,) = folder.glob("*current.npy")
    expected, steps = kmeans.fit(x, 3, init=np.load(path), max_iter=1), []
    options = {"init": "random", "n_init": 2, "max_iter": 2, "weights": np.ones(60)}
    result = kmeans.fit(
        x, 3, checkpoint=folder, callback=steps.append, implementation=implementation, **options
    )
    assert (result.resumed_at, [(s.number, s.start, s.iteration) for s in steps]) == (1, [(5, 1, 2)])
    np.testing.assert_array_equal(steps[0].centroids, expected.centroids)


@pytest.fixture
def seeded_by_version_1(tmp_path):
    """Rows, and a folder with the checkpoint that the last release made of them with `seeding_version=1`.

    The tests expect the inertias that it went on to find. Those of version 2 are 8 to 12% lower.
    """
    shutil.copytree(pathlib.Path(__file__).with_name("checkpoint_seeding_1"), tmp_path / "level-0")
    return np.random.RandomState(0).randint(-50, 50, (9000, 24)).astype(np.float32), tmp_path


def test_starts_still_to_run_are_seeded_as_the_checkpoint_was(seeded_by_version_1):
    x, folder = seeded_by_version_1
    steps = []
    for n_init in (2, 3):  # The second call resumes from what the first has saved.
        kmeans.fit(x, 40, max_iter=0, n_init=n_init, checkpoint=folder / "level-0", callback=steps.append)
    assert [step.inertia for step in steps] == [179209700, 180161810]


def test_levels_still_to_run_are_seeded_as_the_checkpoint_was(seeded_by_version_1):
    x, folder = seeded_by_version_1
    levels = kmeans.fit_residual(x, [40, 30, 20], max_iter=0, checkpoint=folder).levels
    assert [level.inertia for level in levels] == [175567165, 166479726, 162294695]
