"""Weighted rows."""

import numpy as np
import pytest
from sklearn import cluster

from jaxfront import kmeans

D, K = 20, 8


@pytest.mark.parametrize("relocating", [False, True])
@pytest.mark.parametrize("max_iter", [1, 100])
def test_integer_weights_are_repeated_rows(implementation, metric, relocating, max_iter, blobs, random):
    weights, init = random.integers(0, 5, len(blobs)), blobs[:K].copy()
    if relocating:
        init[[2, 5]] = init[0]
    options = {"init": init, "max_iter": max_iter, "metric": metric, "chunk_rows": 300}
    weighted = kmeans.fit(blobs, K, weights=weights, implementation=implementation, **options)
    repeated = kmeans.fit(np.repeat(blobs, weights, axis=0), K, implementation=implementation, **options)
    np.testing.assert_allclose(
        weighted.centroids, repeated.centroids, atol=1e-7 * (metric == "cosine"), rtol=0
    )
    np.testing.assert_array_equal(np.repeat(weighted.labels, weights), repeated.labels)
    assert weighted.inertia == pytest.approx(repeated.inertia, rel=1e-7 if metric == "cosine" else 1e-15)
    assert (weighted.iterations, weighted.converged) == (repeated.iterations, repeated.converged)
    assert weighted.sizes.sum() == len(blobs)


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_weights_of_any_size_match_scikit_learn(implementation, blobs, unit, random):
    weights, init = 10 ** random.uniform(-6, 0, len(blobs)), blobs[:K].astype(np.float64)
    result = kmeans.fit(blobs, K, init=init, tol=0, weights=weights * unit, implementation=implementation)
    expected = cluster.KMeans(K, init=init, n_init=1, tol=0).fit(blobs.astype(float), sample_weight=weights)
    np.testing.assert_allclose(result.centroids, expected.cluster_centers_, rtol=1e-6)
    assert result.inertia / unit == pytest.approx(expected.inertia_, rel=1e-7)


def test_a_light_cluster_keeps_its_precision_beside_a_heavy_one(blobs):
    x = np.vstack([blobs, blobs + np.float32(1000)])
    weights = np.repeat([1.0, 1e-25], len(blobs))
    result = kmeans.fit(x, 2, init=x[[0, -1]], weights=weights)
    np.testing.assert_allclose(result.centroids, x.reshape(2, -1, D).mean(1, np.float64), rtol=1e-7)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("rows", [500, 20_000])
def test_seeding_follows_the_weights(implementation, init, rows, random):
    x, weights = random.standard_normal((rows, D), np.float32), np.full(rows, 1e-12)
    heavy = random.choice(np.arange(1, rows, 2), K, replace=False)
    x[::2] *= 1000  # The rows that seeding would like best count for nothing.
    weights[::2], weights[heavy] = 0, 1
    result = kmeans.fit(
        x, K, init=init, weights=weights, max_iter=0, chunk_rows=512, implementation=implementation
    )
    assert sorted(result.centroids.tolist()) == sorted(x[heavy].tolist())


def test_a_cluster_of_weightless_rows_is_empty(implementation, blobs):
    x = np.vstack([blobs[:-1], blobs[-1:] + np.float32(1000)])
    weights = np.arange(len(x)) < len(x) - 1
    result = kmeans.fit(x, 2, init=x[[0, -1]], weights=weights, implementation=implementation)
    assert np.abs(result.centroids).max() < 100
    assert result.sizes.min() > 1


def test_a_sample_keeps_the_weighted_mean(random):
    x = random.standard_normal((20_000, D), np.float32)
    x[:10_000] += 10
    x[7] -= 20
    weights = np.repeat([1.0, 3.0], 10_000)
    weights[7] = 10_000
    result = kmeans.fit(x, 1, weights=weights, sample_rows=4000)
    np.testing.assert_allclose(result.centroids[0], np.average(x, 0, weights), atol=0.3)
    assert result.inertia == pytest.approx(weights @ np.square(x - result.centroids, dtype=float).sum(1))
