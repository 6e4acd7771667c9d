"""Residual levels."""

import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._core._errors import InputError

KS = (8, 5, 4)


def test_each_level_is_a_fit_of_what_the_others_leave(implementation, metric, blobs, view, bits, random):
    options = {"weights": random.integers(1, 4, len(blobs)), "seed": 5, "implementation": implementation}
    result = kmeans.fit_residual(view(blobs), KS, metric=metric, memory_nbytes=24_000, **options)
    assert bits(result.levels[0]) == bits(kmeans.fit(blobs, KS[0], metric=metric, **options))
    rest = blobs.astype(np.float64)
    rest = (rest / np.linalg.norm(rest, axis=1, keepdims=True) if metric == "cosine" else rest).astype("f4")
    for level in range(len(KS)):
        if level:
            assert bits(result.levels[level]) == bits(kmeans.fit(rest, KS[level], **options))
        rest = rest - result.centroids[level][result.codes[:, level]]
    assert result.inertia == pytest.approx(options["weights"] @ np.square(rest, dtype=float).sum(1), rel=1e-6)
    assert result.inertia < result.levels[1].inertia < result.levels[0].inertia

    out = np.zeros((len(blobs), len(KS)), np.uint8)
    options = {"metric": metric, "out": out, "chunk_rows": 77, "implementation": implementation}
    assert kmeans.predict_residual(blobs, result.centroids, **options) is out
    np.testing.assert_array_equal(out, result.codes)
    _, distances = kmeans.predict_residual(blobs, iter(result.centroids), return_distances=True, **options)
    np.testing.assert_allclose(distances, np.square(rest, dtype=float).sum(1), rtol=1e-6)


def test_levels_resume_grow_and_store_no_rows(blobs, tmp_path):
    np.save(tmp_path / "x.npy", blobs)
    folder = tmp_path / "checkpoint"
    for ks, max_iter, redone in [(KS[:2], 1, {0, 1}), (KS[:2], 1, set()), (KS, 1, {2}), (KS, 2, {0, 1, 2})]:
        options, fresh, steps = {"init": "random", "max_iter": max_iter}, [], []
        expected = kmeans.fit_residual(blobs, ks, callback=fresh.append, **options)
        result = kmeans.fit_residual(
            tmp_path / "x.npy", ks, checkpoint=folder, callback=steps.append, **options
        )
        np.testing.assert_array_equal(result.codes, expected.codes)
        assert {step.level for step in steps} == redone
        assert [step.number for step in fresh] == list(range(len(ks) * (max_iter + 1)))
        assert all(step.inertia == fresh[step.number].inertia for step in steps)
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < blobs.nbytes / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ks": 8}, "ks is 8"),
        ({"ks": []}, r"ks is \[\]"),
        ({"ks": [8, 0]}, r"ks\[1\] is 0"),
        ({"ks": [8, 501]}, "ks has 501, but the data has only 500 rows"),
        ({"ks": [8], "init": np.ones((8, 20))}, "init is an array"),
    ],
)
def test_bad_levels_are_refused_before_any_work(options, message, blobs):
    with pytest.raises(InputError, match=message):
        kmeans.fit_residual(blobs, callback=pytest.fail, **options)


def test_bad_codebooks_are_refused(blobs):
    with pytest.raises(InputError, match=r"centroids\[0\] has shape \(20,\)"):
        kmeans.predict_residual(blobs, blobs[:8])
    with pytest.raises(InputError, match=r"centroids is \[\]"):
        kmeans.predict_residual(blobs, [])
    with pytest.raises(InputError, match=r"give an array of shape \(500, 2\)"):
        kmeans.predict_residual(blobs, blobs[:8].reshape(2, 4, -1), out=np.zeros(500, int))
