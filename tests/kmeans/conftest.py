"""XLA compiles for each shape, so tests share one where they can: 20 columns, k <= 32, chunks <= 512 rows."""

import functools

import jax
import numpy as np
import pytest
from sklearn import datasets

from jaxfront import kmeans

INTERPRETER = pytest.param("pallas_interpreter", marks=pytest.mark.kernels)
ON_A_GPU = ["pallas"] if jax.default_backend() == "gpu" else []


@pytest.fixture(params=["cpu", "xla", *ON_A_GPU])
def implementation(request):
    return request.param


@pytest.fixture(params=["cpu", "xla", *(ON_A_GPU or [INTERPRETER]), "assign"])
def label(request):
    """Each way to find labels and distances."""
    options = {"implementation": request.param, "return_distances": True}
    return kmeans.assign if request.param == "assign" else functools.partial(kmeans.predict, **options)


@pytest.fixture(params=["euclidean", "cosine"])
def metric(request):
    return request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def blobs():
    return datasets.make_blobs(500, 20, centers=8, cluster_std=9, random_state=0)[0].astype(np.float32)


@pytest.fixture(scope="session")
def bits():
    """Everything in a result that tuning must leave alone."""
    return lambda r: (
        r.centroids.tobytes(),
        r.labels.tobytes(),
        r.inertia,
        r.iterations,
        r.converged,
        r.steps,
    )


@pytest.fixture(scope="session")
def assert_exact():
    """Checks labels, and distances if given, against every float64 distance. Returns the least ones."""

    def check(x, centroids, labels, distances=None, metric="euclidean"):
        x, centroids, labels = (
            np.asarray(x, np.float64),
            np.asarray(centroids, np.float64),
            np.asarray(labels),
        )
        if metric == "cosine":
            x, centroids = (a / np.linalg.norm(a, axis=1, keepdims=True) for a in (x, centroids))
        floor = 1e-29 if metric == "cosine" else 0  # The rounding of unit vectors, here too.
        table = np.stack([np.square(x - centroid).sum(1) for centroid in centroids], axis=1)
        least = table.min(1)
        np.testing.assert_allclose(table[np.arange(len(x)), labels], least, rtol=1e-7, atol=floor)
        _, first = np.unique(centroids, axis=0, return_index=True)
        assert np.isin(labels, first).all(), "a copy of a centroid won over the original"
        if distances is not None:
            np.testing.assert_allclose(distances, least, rtol=1e-6, atol=floor)
        return least

    return check


@pytest.fixture(scope="session")
def view():
    """Wraps an array in the least that `data` must offer. The wrapper records its reads."""

    class View:
        def __init__(self, array, fail_at=None, error=OSError):
            self.shape, self.dtype, self.reads = array.shape, array.dtype, []
            self._array, self._fail_at, self._error = array, fail_at, error
            self._buffer = np.empty_like(array)

        def __getitem__(self, rows):
            if len(self.reads) == self._fail_at:
                raise self._error("the source failed")
            self.reads.append(rows.stop - rows.start)
            chunk = self._buffer[: self.reads[-1]]  # One buffer serves every read.
            chunk[:] = self._array[rows]
            return chunk

    return View
