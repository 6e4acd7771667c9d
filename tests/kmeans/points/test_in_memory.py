"""Arrays that are not plain give the result of their dense form, or are refused."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from jaxfront import kmeans
from jaxfront._core._errors import InputError

X = np.random.default_rng(0).standard_normal((60, 20), np.float32).clip(0.5) - 0.5


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csr_array])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_a_sparse_matrix_is_its_dense_form(kind, layout, bits):
    data, init = (kind(x).asformat(layout) for x in (X, X[:4]))
    expected = kmeans.fit(X, 4, init=X[:4], max_iter=2)
    assert bits(kmeans.fit(data, 4, init=init, max_iter=2, chunk_rows=25)) == bits(expected)
    np.testing.assert_array_equal(kmeans.predict(data, expected.centroids), expected.labels)


def test_residual_levels_of_counts_with_repeated_entries(random):
    rows, columns = random.integers(60, size=900), random.integers(20, size=900)
    counts = np.zeros((60, 20), np.int64)
    np.add.at(counts, (rows, columns), 1)
    data = sparse.coo_array((np.ones(900, np.int64), (rows, columns)))
    levels = kmeans.fit_residual(data, [4, 4], metric="cosine")
    np.testing.assert_array_equal(levels.codes, kmeans.fit_residual(counts, [4, 4], metric="cosine").codes)
    np.testing.assert_array_equal(kmeans.predict_residual(data, levels.centroids), levels.codes)


def test_a_sparse_matrix_is_never_dense_as_a_whole():
    data = sparse.eye_array(4000, dtype=np.float32)
    centroids = data.tocsr()[:2]
    kmeans.predict(centroids, centroids)  # Loads the kernels.
    tracemalloc.start()
    try:
        labels = kmeans.predict(data, centroids, memory_nbytes=2**22)
        _, peak_nbytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.flatnonzero(labels).tolist() == [1]
    assert peak_nbytes < 4000 * 4000 * 4 / 4


def test_a_masked_value_is_refused_wherever_it_comes(bits):
    masked = np.ma.array(X.copy())
    masked[33, 7] = np.ma.masked

    class Variable:  # As netCDF4's, whose slices are masked.
        shape, dtype, __getitem__ = X.shape, X.dtype, staticmethod(masked.__getitem__)

    for name, call in [
        ("data", lambda: kmeans.fit(masked, 4)),
        ("data", lambda: kmeans.fit(Variable(), 4, chunk_rows=25)),
        ("weights", lambda: kmeans.fit(X, 4, weights=masked[:, 7])),
        ("centroids", lambda: kmeans.predict(X, masked)),
        ("x", lambda: kmeans.assign(masked, X)),
    ]:
        with pytest.raises(InputError, match=f"In {name}, row 33 has a masked value"):
            call()
    assert kmeans.fit(np.ma.filled(masked, 0), 4).sizes.sum() == 60
    assert bits(kmeans.fit(np.ma.array(X, mask=False), 4)) == bits(kmeans.fit(X, 4))


def test_a_data_frame_is_refused_with_advice_that_works():
    pandas = pytest.importorskip("pandas")
    data, columns = pandas.DataFrame({"id": range(60), "a": X[:, 0], "b": X[:, 1]}), ["a", "b"]
    with pytest.raises(InputError, match=r"data is a DataFrame.* np.asarray\(data\[columns\]\)"):
        kmeans.fit(data, 4)
    np.testing.assert_array_equal(
        kmeans.fit(np.asarray(data[columns]), 4).labels, kmeans.fit(X[:, :2], 4).labels
    )


def test_an_array_with_named_columns_is_no_data_frame(bits):
    class Labelled(np.ndarray):  # As xarray's, which has an attribute for each dimension.
        columns, to_numpy = range(20), np.asarray

    assert bits(kmeans.fit(X.view(Labelled), 4)) == bits(kmeans.fit(X, 4))
