"""What only the XLA engine has."""

import jax
import numba
import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront.kmeans._engines.xla import _threads
from jaxfront.kmeans._engines.xla._gather import spread_by_scan
from jaxfront.kmeans._engines.xla._points import square_norms


def test_threads_change_no_bit_of_a_fit(blobs, bits, monkeypatch):
    weights = np.arange(len(blobs)) % 3
    options = {"init": blobs[:8], "weights": weights, "max_iter": 3, "implementation": "xla"}
    alone = kmeans.fit(blobs, 8, **options)
    monkeypatch.setattr(_threads, "_LEAST_THREAD_ROWS", 100)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    assert bits(kmeans.fit(blobs, 8, **options)) == bits(alone)


@pytest.mark.parametrize("columns", [33, 100, 320, 768])
def test_squares_are_summed_in_blocks_as_they_would_be_with_padding(columns, random):
    x = random.standard_normal((2, columns), np.float32)
    padded = np.pad(x * x, [(0, 0), (0, 2048 - columns)])
    while half := padded.shape[1] // 2:
        padded = padded[:, :half] + padded[:, half:]
    np.testing.assert_allclose(jax.jit(square_norms)(x), padded[:, 0], rtol=3e-7)


def test_the_scan_is_a_gather_and_its_transpose_adds_by_cluster():
    random = np.random.default_rng(0)
    labels = random.choice([0, 2, 3, 5], 13).astype(np.int32)
    centroids, grads = (random.integers(-9, 9, (rows, 2)).astype(np.float32) for rows in (7, 13))

    @jax.jit
    def both(centroids):
        rows, transpose = jax.vjp(lambda c: spread_by_scan(c, labels), centroids)
        return rows, transpose(grads)[0]

    rows, sums = both(centroids)
    np.testing.assert_array_equal(rows, centroids[labels])
    np.testing.assert_array_equal(sums, np.eye(7)[labels].T @ grads)
