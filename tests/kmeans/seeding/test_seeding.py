"""Initial centroids."""

import numpy as np
import pytest
from sklearn import cluster, datasets

from jaxfront import kmeans

D, K = 20, 8


def test_seeding_finds_lone_far_rows_in_data_larger_than_its_sample(implementation, random):
    x = random.standard_normal((30_000, D), np.float32)
    far = [5, 12_345, 20_000, 29_999]
    x[far, range(4)] = 1e9, 1e4, 1e4, 1e4
    result = kmeans.fit(x, K, max_iter=0, chunk_rows=512, implementation=implementation)
    assert result.sizes[result.labels[far]].tolist() == [1] * 4


def assert_as_good_as_scikit_learn(x, k, **options):
    ours = [kmeans.fit(x, k, seed=seed, **options).inertia for seed in range(10)]
    theirs = [cluster.KMeans(k, n_init=1, random_state=seed).fit(x).inertia_ for seed in range(10)]
    assert len(set(ours)) > 1
    assert np.median(ours) < np.median(theirs) * 1.005


def test_inertia_on_embedded_digits_is_as_good_as_scikit_learns(implementation):
    pixels = datasets.load_digits().data[:512]
    pixels -= pixels.mean(0)
    x = (pixels @ np.linalg.svd(pixels, full_matrices=False)[2][:D].T).astype(np.float32)
    assert_as_good_as_scikit_learn(x, 16, implementation=implementation)


@pytest.mark.slow
def test_inertia_on_uneven_blobs_is_as_good_as_scikit_learns():
    x = datasets.make_blobs(np.geomspace(20, 1000, 40).astype(int), 6, random_state=0)[0]
    assert_as_good_as_scikit_learn(x.astype(np.float32), 40)


@pytest.mark.large
def test_inertia_on_gpt2_embeddings_is_as_good_as_scikit_learns(implementation):
    pytest.importorskip("huggingface_hub")
    from experiments.kmeans_data import gpt2_embeddings

    assert_as_good_as_scikit_learn(gpt2_embeddings()[::5].copy(), 64, implementation=implementation)


def test_batches_of_seeds_put_one_in_each_of_many_clusters(random):
    k = 1000
    truth = np.arange(12 * k) % k
    x = (100 * random.standard_normal((k, D))[truth] + random.standard_normal((12 * k, D))).astype(np.float32)
    assert kmeans.fit(x, k, max_iter=0).sizes.tolist() == [12] * k


def test_as_many_clusters_as_rows_takes_every_row(blobs):
    assert kmeans.fit(blobs, len(blobs), max_iter=0).sizes.tolist() == [1] * len(blobs)


def test_random_init_draws_different_rows_evenly():
    x = np.arange(10, dtype=np.float32)[:, None]
    draws = [kmeans.fit(x, 3, init="random", max_iter=0, seed=seed).centroids[:, 0] for seed in range(200)]
    assert all(len(set(draw)) == 3 for draw in draws)
    counts = np.bincount(np.concatenate(draws).astype(int))
    assert np.square(counts - 60).sum() / 60 < 27.9  # Chi-squared with 9 degrees of freedom, p = 0.001.


def test_outliers_keep_their_seeds_when_the_others_are_drawn_in(random):
    x = random.standard_normal((1500, 200), np.float32)
    x[:3] *= 5
    centroids = kmeans.fit(x, 30, max_iter=0).centroids
    on_rows = (centroids[:, None] == x[None]).all(2).any(0)
    assert np.flatnonzero(on_rows).tolist() == [0, 1, 2]


def test_rows_without_structure_are_shared_out_evenly(random):
    # As in residuals. Seeds that stayed on their rows would mostly end alone, as scikit-learn's do.
    x = (random.standard_normal((1500, 200)) * random.uniform(0.3, 1, (1500, 1))).astype(np.float32)
    result, theirs = kmeans.fit(x, 30), cluster.KMeans(30, random_state=0).fit(x)
    assert np.median(result.sizes) > 25 > 5 * np.median(np.bincount(theirs.labels_))
    assert result.inertia < theirs.inertia_


def test_a_seed_gives_the_centroids_that_it_gave_in_the_last_release():
    # Stored runs must repeat. Other centroids need a new seeding version in the checkpoint.
    x = np.random.RandomState(0).randint(-50, 50, (9000, 24)).astype(np.float32)
    assert kmeans.fit(x, 40, max_iter=0).inertia == pytest.approx(165080422.67068872, rel=1e-7)
