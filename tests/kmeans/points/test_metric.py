"""Centroids are used under the metric that they were fitted with."""

import json
import pickle

import jax
import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._core._errors import InputError

X = 5 * np.random.default_rng(0).standard_normal((500, 20), np.float32)


@pytest.fixture(scope="module")
def levels():
    return kmeans.fit_residual(X, [8, 8], metric="cosine", max_iter=3)


def test_a_fit_s_centroids_bring_their_metric(levels, assert_exact):
    first = levels.levels[0]
    assert (levels.metric, levels.levels[1].metric) == ("cosine", "euclidean")
    np.testing.assert_array_equal(kmeans.predict_residual(X, list(levels.centroids)), levels.codes)
    many = kmeans.fit(X, 70, metric="cosine", max_iter=3).centroids  # The shape that test_labels.py compiles.
    assert_exact(X, many, *kmeans.assign(X, many), "cosine")
    for centroids in (first.centroids, first.centroids[:3], first.centroids.copy()):
        assert_exact(X, centroids, *kmeans.predict(X, centroids, return_distances=True), "cosine")
    named = kmeans.predict(X, first.centroids, metric="euclidean", return_distances=True)
    assert_exact(X, first.centroids, *named, "euclidean")


def test_a_step_s_centroids_do_too():
    def check(step):
        assert kmeans.predict(X, step.centroids, return_distances=True)[1].sum() == pytest.approx(
            step.inertia
        )

    assert kmeans.fit(X, 8, metric="cosine", max_iter=1, callback=check).steps == 2


def test_saved_centroids_of_length_one_need_their_metric_where_it_matters(levels, tmp_path):
    np.save(tmp_path / "books.npy", levels.centroids)
    books = np.load(tmp_path / "books.npy")
    with pytest.raises(InputError, match="metric='cosine' or metric='euclidean'"):
        kmeans.predict_residual(X, books)
    with pytest.raises(InputError, match="metric='cosine' or metric='euclidean'"):
        kmeans.predict(X, books[0].astype(np.float16), return_distances=True)
    np.testing.assert_array_equal(kmeans.predict_residual(X, books, metric="cosine"), levels.codes)

    np.testing.assert_array_equal(kmeans.predict(X, books[0]), levels.codes[:, 0])
    unit = X / np.linalg.norm(X, axis=1, keepdims=True)
    np.testing.assert_array_equal(kmeans.predict_residual(unit, books), levels.codes)
    unit[-1] *= 2
    with pytest.raises(InputError, match="metric="):
        kmeans.predict_residual(unit, books)


def test_centroids_stored_in_bfloat16_still_count_as_of_length_one():
    rounded = (np.ones((1, 3)) / 3**0.5).astype(jax.numpy.bfloat16)  # Its length is 1.0013.
    with pytest.raises(InputError, match="metric="):
        kmeans.predict(X[:, :3], rounded, return_distances=True)


def test_a_fit_from_cosine_centroids_names_its_metric(levels):
    with pytest.raises(InputError, match="init was fitted with metric='cosine'"):
        kmeans.fit(X, 8, init=levels.centroids[0])
    again = kmeans.fit(X, 8, init=levels.centroids[0], metric="cosine", max_iter=0)
    np.testing.assert_array_equal(again.labels, levels.codes[:, 0])
    assert kmeans.fit(X, 8, init=levels.centroids[0], metric="euclidean", max_iter=0).metric == "euclidean"


def test_cosine_centroids_behave_as_an_array(levels, assert_exact):
    centroids = levels.centroids[0]
    assert json.loads(json.dumps(centroids.astype(float).sum())) == pytest.approx(centroids.sum(), rel=1e-5)
    assert type(centroids @ centroids.T) is type(pickle.loads(pickle.dumps(centroids))) is np.ndarray
    np.testing.assert_array_equal(jax.jit(lambda c: c)(centroids), centroids)
    others = np.zeros_like(centroids)
    others[:] = X[:8]
    assert_exact(X, others, *kmeans.predict(X, others, return_distances=True), "euclidean")
