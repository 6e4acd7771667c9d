"""`fit` against scikit-learn and float64 NumPy."""

import math

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from sklearn import cluster

from jaxfront import kmeans

D, K = 20, 8


def scikit_learn(x, init, max_iter):
    model = cluster.KMeans(len(init), init=init.astype(np.float64), n_init=1, max_iter=max_iter, tol=0)
    return model.fit(x.astype(np.float64))


@pytest.mark.parametrize("max_iter", [1, 3, 100])
def test_iterations_match_scikit_learn(implementation, blobs, max_iter):
    result = kmeans.fit(blobs, K, init=blobs[:K], max_iter=max_iter, tol=0, implementation=implementation)
    expected = scikit_learn(blobs, blobs[:K], max_iter)
    np.testing.assert_allclose(result.centroids, expected.cluster_centers_, rtol=1e-6)
    np.testing.assert_array_equal(result.labels, expected.labels_)
    assert result.inertia == pytest.approx(expected.inertia_, rel=1e-7)
    assert result.converged == (max_iter == 100)
    # scikit-learn also counts the update that changes nothing.
    assert result.iterations == expected.n_iter_ - result.converged
    assert result.implementation == implementation


@pytest.mark.parametrize("max_iter", [0, 2, 100])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_labels_and_inertia_belong_to_the_centroids(
    implementation, metric, init, max_iter, blobs, assert_exact
):
    x = blobs + np.float32(1e4)
    result = kmeans.fit(x, K, init=init, max_iter=max_iter, metric=metric, implementation=implementation)
    least = assert_exact(x, result.centroids, result.labels, metric=metric)
    assert result.inertia == pytest.approx(least.sum(), rel=1e-9)
    np.testing.assert_array_equal(result.sizes, np.bincount(result.labels, minlength=K))
    assert result.centroids.dtype == np.float32


def test_cosine_centroids_are_mean_directions_whatever_the_lengths(implementation, blobs, random):
    x = blobs * (10 ** random.uniform(-20, 20, (len(blobs), 1))).astype(np.float32)
    result = kmeans.fit(x, K, metric="cosine", tol=0, implementation=implementation)
    sums = np.eye(K)[result.labels].T @ (blobs / np.linalg.norm(blobs, axis=1, keepdims=True))
    np.testing.assert_allclose(
        result.centroids, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=2e-7
    )


def test_opposite_directions_keep_their_centroid(implementation):
    axes = np.eye(D, dtype=np.float32)
    x = np.stack([axes[0], -axes[0]])
    result = kmeans.fit(x, 1, init=3 * axes[1:2], metric="cosine", implementation=implementation)
    assert (result.centroids.tolist(), result.inertia) == (axes[1:2].tolist(), 4)


@pytest.mark.parametrize("outlier", [1e9, 1e30])
def test_an_outlier_costs_the_other_clusters_nothing(implementation, blobs, outlier):
    x = np.vstack([blobs, blobs[:1] * np.float32(outlier)])
    alone = kmeans.fit(blobs, K, init=blobs[:K], implementation=implementation)
    result = kmeans.fit(x, K + 1, init=x[[*range(K), -1]], implementation=implementation)
    np.testing.assert_array_equal(result.centroids, np.vstack([alone.centroids, x[-1]]))
    assert result.inertia == alone.inertia


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_centroids_are_means_to_the_last_bit(implementation, blobs, dtype):
    x = (blobs * np.logspace(-20, 18, D)).astype(dtype)
    x[:, 0] += 1e9
    result = kmeans.fit(x, K, tol=0, implementation=implementation)
    members = [x[result.labels == j] for j in range(K)]
    expected = [[math.fsum(column) / len(column) for column in rows.T] for rows in members]
    assert result.centroids.dtype == dtype
    np.testing.assert_allclose(result.centroids, expected, rtol=2 * np.finfo(dtype).eps)


def test_empty_clusters_are_relocated_as_in_scikit_learn(implementation, blobs, assert_exact):
    init = blobs[:K].copy()
    init[[2, 5]] = 1e6
    result = kmeans.fit(blobs, K, init=init, max_iter=1, chunk_rows=99, implementation=implementation)
    expected = scikit_learn(blobs, init, 1).cluster_centers_
    np.testing.assert_allclose(np.sort(result.centroids, 0), np.sort(expected, 0), rtol=1e-6)
    assert result.inertia == pytest.approx(assert_exact(blobs, result.centroids, result.labels).sum())


def test_relocation_takes_distinct_rows(implementation, blobs):
    x = np.repeat(blobs[:K], 50, axis=0)
    result = kmeans.fit(x, K, init=np.zeros((K, D)), implementation=implementation)
    assert (result.sizes.tolist(), result.inertia) == ([50] * K, 0)
    assert result.iterations <= 3


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", "f4"), ("euclidean", "f8"), ("cosine", "f4")])
def test_fewer_distinct_points_than_k_stops_and_warns(implementation, metric, init, dtype, weighted, random):
    weights = random.uniform(0.1, 9, 500) if weighted else None
    x = random.standard_normal((3, D)).astype(dtype)[np.arange(500) % 3]
    with pytest.warns(UserWarning, match="only 3 distinct points, fewer than k=8"):
        result = kmeans.fit(x, K, init=init, metric=metric, weights=weights, implementation=implementation)
    assert sorted(result.sizes) == [0] * 5 + [166, 167, 167]
    assert result.converged
    assert result.iterations <= 3
    assert result.inertia < 1e-10


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_two_distinct_points_make_two_clusters(implementation, init):
    x = np.zeros((8500, D), np.float32)
    x[4321] = 1
    assert sorted(kmeans.fit(x, 2, init=init, chunk_rows=512, implementation=implementation).sizes) == [
        1,
        8499,
    ]


def test_tol_stops_early(random):
    x = random.standard_normal((3000, D), np.float32)
    loose, strict = (kmeans.fit(x, K, tol=tol, max_iter=300) for tol in (0.05, 0))
    before = kmeans.fit(x, K, max_iter=loose.iterations - 1)
    assert loose.converged
    assert loose.iterations < strict.iterations
    assert np.square(loose.centroids - before.centroids).sum() <= 0.05 * loose.inertia / x.size


def test_chunks_threads_and_memory_change_no_bit(implementation, metric, random, view, monkeypatch, bits):
    rows = 8500 if metric == "euclidean" else 500  # The first is more than seeding's sample.
    x = (random.standard_normal((rows, D)) * np.logspace(-1, 0, D)).astype(np.float32)
    options = {"metric": metric, "max_iter": 6, "n_init": 2, "implementation": implementation}
    options["weights"] = random.uniform(0, 1, rows)
    expected = bits(kmeans.fit(x, K, chunk_rows=8192, **options))
    for threads, chunk_rows, memory_nbytes in [(1, 277, 100_000), (5, 499, None)]:
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        data = view(x)
        result = kmeans.fit(data, K, chunk_rows=chunk_rows, memory_nbytes=memory_nbytes, **options)
        assert bits(result) == expected
        assert max(data.reads) == chunk_rows


@pytest.mark.parametrize("chunk_rows", [1, 7])
def test_tiny_chunks_change_no_bit(implementation, blobs, chunk_rows, bits):
    options = {"init": np.zeros((3, D)), "max_iter": 3, "implementation": implementation}
    expected = bits(kmeans.fit(blobs[:30], 3, **options))
    assert bits(kmeans.fit(blobs[:30], 3, chunk_rows=chunk_rows, **options)) == expected


def test_the_order_of_rows_changes_no_bit(implementation, blobs, random):
    one, other = (
        kmeans.fit(x, K, init=blobs[:K], implementation=implementation)
        for x in (blobs, random.permutation(blobs))
    )
    assert (one.centroids.tobytes(), one.inertia) == (other.centroids.tobytes(), other.inertia)


def test_x64_changes_no_bit(implementation, blobs, bits):
    expected = bits(kmeans.fit(blobs, K, implementation=implementation))
    assert jnp.asarray(1.0).dtype == np.float32
    with jax.enable_x64(True):
        assert bits(kmeans.fit(blobs, K, implementation=implementation)) == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.float16, jnp.bfloat16, ">f4"])
def test_narrow_types_give_what_float32_gives(dtype, random, bits):
    x = random.integers(0, 100, (300, D))
    assert bits(kmeans.fit(x.astype(dtype), K)) == bits(kmeans.fit(x.astype(np.float32), K))


def test_any_container_gives_the_same_bits(blobs, tmp_path, bits):
    path = tmp_path / "x.npy"
    np.save(path, blobs)
    expected = bits(kmeans.fit(blobs, K))
    for data in (path, str(path), np.load(path, "r"), jnp.asarray(blobs), np.asfortranarray(blobs)):
        assert bits(kmeans.fit(data, K, chunk_rows=123)) == expected


def test_the_best_of_several_starts_is_returned(implementation, blobs, assert_exact):
    ends = {}
    options = {"init": "random", "seed": 3, "implementation": implementation}
    result = kmeans.fit(blobs, 20, n_init=5, callback=lambda step: ends.update({step.start: step}), **options)
    inertias = [step.inertia for step in ends.values()]
    best = ends[np.argmin(inertias)]
    assert len(set(inertias)) == 5
    assert 0 < best.start < 4
    assert inertias[0] == kmeans.fit(blobs, 20, **options).inertia
    assert (result.inertia, result.iterations) == (best.inertia, best.iteration)
    np.testing.assert_array_equal(result.centroids, best.centroids)
    assert_exact(blobs, result.centroids, result.labels)


def test_the_callback_sees_every_step(blobs, assert_exact):
    steps, labels = [], [np.full(len(blobs), -1)]

    def record(step):
        assert step.inertia == pytest.approx(assert_exact(blobs, step.centroids, step.labels).sum())
        assert step.changed == np.count_nonzero(step.labels != labels[-1])
        steps.append(step)
        labels.append(step.labels.copy())

    result = kmeans.fit(blobs, K, init=blobs[:K], callback=record)
    assert [step.number for step in steps] == [step.iteration for step in steps] == list(range(result.steps))
    assert result.steps == result.iterations + 1 > 3
    assert sum((step.events for step in steps), ()) == result.timings.events


def test_a_sample_is_fitted_and_then_every_row_is_labelled(implementation, random, view, assert_exact, bits):
    # Sorted by cluster, so that a sample of the first rows would miss most clusters.
    x = (30 * np.eye(K, D)[np.arange(4000) // 500] + random.standard_normal((4000, D))).astype(np.float32)
    options = {"sample_rows": 400, "implementation": implementation}
    data, seen = view(x), set()
    result = kmeans.fit(
        data, K, chunk_rows=100, memory_nbytes=24_000, callback=lambda s: seen.add(len(s.labels)), **options
    )
    assert seen == {400}
    assert sum(data.reads) <= 3 * len(x) + 200  # To check, to sample and to label, and two chunks ahead.
    assert result.sizes.tolist() == [500] * K
    assert result.inertia == pytest.approx(assert_exact(x, result.centroids, result.labels).sum())
    assert bits(kmeans.fit(x, K, chunk_rows=512, **options)) == bits(result)


def test_a_sample_as_large_as_the_data_is_the_data(blobs, bits):
    assert bits(kmeans.fit(blobs, K, sample_rows=10**9)) == bits(kmeans.fit(blobs, K))
