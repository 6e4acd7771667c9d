"""Bad input is refused by name."""

import os

import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._core._errors import InputError

X = np.random.default_rng(0).standard_normal((500, 20), np.float32)


@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf")])
def test_the_first_row_that_is_not_finite_is_named(implementation, metric, value, shown):
    x = X.copy()
    x[[345, 400], 7] = value
    options = {"metric": metric, "chunk_rows": 300, "implementation": implementation}
    with pytest.raises(InputError, match=f"row 345 has {shown} in column 7"):
        kmeans.fit(x, 8, **options)
    with pytest.raises(InputError, match=f"row 345 has {shown} in column 7"):
        kmeans.predict(x, X[:8], **options)


def test_a_bad_row_outside_the_sample_is_named_before_the_fit(implementation):
    x = X.copy()
    x[345, 7] = np.nan
    with pytest.raises(InputError, match="row 345 has NaN"):
        kmeans.fit(x, 2, sample_rows=9, callback=pytest.fail, implementation=implementation)


@pytest.mark.parametrize(
    ("value", "message"), [(-1, "-1.0, which is negative"), (np.nan, "NaN"), (np.inf, "inf")]
)
def test_the_first_bad_weight_is_named(implementation, value, message):
    weights = np.ones(500)
    weights[[77, 99]] = value
    with pytest.raises(InputError, match=f"In weights, row 77 has {message}"):
        kmeans.fit(X, 8, weights=weights, implementation=implementation)


def test_more_clusters_than_rows_are_refused(implementation):
    with pytest.raises(InputError, match="k is 501, but the data has only 500 rows"):
        kmeans.fit(X, 501, implementation=implementation)


@pytest.mark.parametrize("during_the_fit", [False, True])
def test_a_truncated_file_is_refused(implementation, during_the_fit, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, X)

    def truncate(_=None):
        os.truncate(path, 20_000)

    if not during_the_fit:
        truncate()
    with pytest.raises(InputError, match=r"x\.npy (is|was) truncated"):
        kmeans.fit(path, 8, memory_nbytes=24_000, callback=truncate, implementation=implementation)


def test_a_row_that_goes_bad_during_the_fit_is_named(implementation, view):
    x = X.copy()
    options = {"memory_nbytes": 24_000, "implementation": implementation}
    with pytest.raises(InputError, match="row 444 has NaN"):
        kmeans.fit(view(x), 8, callback=lambda _: x[444].fill(np.nan), **options)


def test_a_zero_row_is_refused_under_cosine(implementation):
    x = X.copy()
    x[499] = 0
    with pytest.raises(InputError, match="row 499 has length zero"):
        kmeans.fit(x, 8, metric="cosine", implementation=implementation)
    with pytest.raises(InputError, match="row 499 has length zero"):
        kmeans.predict(x, X[:8], metric="cosine", implementation=implementation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k is 0"),
        ({"k": 2.5}, "k is 2.5"),
        ({"max_iter": -1}, "max_iter is -1"),
        ({"tol": float("nan")}, "tol is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"chunk_rows": 0}, "chunk_rows is 0"),
        ({"memory_nbytes": 0}, "memory_nbytes is 0"),
        ({"memory_nbytes": 100}, "memory_nbytes is 100, but 3 chunks .* give at least 240"),
        ({"memory_nbytes": 9000, "chunk_rows": 100}, "give at least 24,000, or a smaller chunk_rows"),
        ({"n_init": 0}, "n_init is 0"),
        ({"n_init": 2, "init": X[:3]}, "n_init is 2, but given centroids"),
        ({"sample_rows": 2}, "sample_rows is 2; give a whole number of at least 3"),
        ({"sample_rows": 0.5}, "sample_rows is 0.5"),
        ({"checkpoint": True}, "checkpoint is True"),
        ({"checkpoint": __file__}, "a file is in its way"),
        ({"callback": 3}, "callback is 3"),
        ({"weights": np.ones(499)}, r"weights has shape \(499,\)"),
        ({"weights": "w.npy"}, "weights has dtype"),
        ({"weights": np.arange(500) < 2}, "k is 3, but only 2 rows have weights above zero"),
        ({"weights": np.zeros(500)}, "only 0 rows have weights above zero"),
        ({"metric": "manhattan"}, "metric is 'manhattan'"),
        ({"implementation": "fast"}, "implementation='fast'"),
        ({"init": "best"}, "init is 'best'"),
        ({"init": X[:4]}, "init has 4 centroids, but k is 3"),
        ({"init": X[:3, :5]}, r"init has shape \(3, 5\)"),
        ({"init": [[1], [1, 2]]}, "init cannot be read as an array"),
        ({"init": X[:3] * np.nan}, "In init, row 0 has NaN"),
        ({"init": np.full((3, 20), 1e60)}, "In init as float32, row 0 has inf"),
        ({"data": X[:0]}, "only 0 rows"),
        ({"data": X[0]}, r"data has shape \(20,\)"),
        ({"data": X[:, :0]}, r"data has shape \(500, 0\)"),
        ({"data": X.tolist()}, "data is a list"),
        ({"data": X * 1j}, "data has dtype complex64"),
        ({"data": np.full((9, 2), 1e200)}, "row 0 has 1e.200 in column 0, which is too large"),
        ({"data": np.full((9, 2), 2**53 + 1)}, "row 0 has an integer beyond"),
    ],
)
def test_fit_refuses(options, message):
    with pytest.raises(InputError, match=message):
        kmeans.fit(**{"data": X, "k": 3, **options})


def test_a_source_shorter_than_its_shape_is_refused():
    class Short:
        shape, dtype = (600, 20), X.dtype
        __getitem__ = X.__getitem__

    with pytest.raises(InputError, match=r"data\[0:600\] is \(500, 20\)"):
        kmeans.fit(Short(), 3)


@pytest.mark.parametrize(
    "out", [np.zeros(499, int), np.zeros(500), np.zeros(500, np.int8), [0] * 500, np.broadcast_to(0, 500)]
)
def test_predict_refuses_an_out_that_cannot_hold_the_labels(out):
    with pytest.raises(InputError, match=r"^out "):
        kmeans.predict(X, X[:200], out=out)


def test_predict_refuses_an_immutable_out():
    with pytest.raises(InputError, match="read-only"):
        kmeans.predict(X, X[:3], out=jnp.zeros(500, jnp.int32))


@pytest.mark.parametrize("label", [kmeans.predict, kmeans.assign])
@pytest.mark.parametrize(("x", "centroids"), [(X, X[:3, :5]), (X, X[:0]), (X, X[0]), (X[0], X[:3])])
def test_shapes_that_do_not_match_are_refused(label, x, centroids):
    with pytest.raises(InputError, match="has shape"):
        label(x, centroids)


def test_values_whose_squares_vanish_are_refused():
    x = X.astype(np.float64) * 1e-170
    with pytest.raises(InputError, match=r"In data, no value .* too small to square; rescale"):
        kmeans.fit(x, 8)
    with pytest.raises(InputError, match=r"In centroids, no value .* too small to square"):
        kmeans.predict(x, x[:8])
    np.testing.assert_array_equal(kmeans.predict(x * 1e170, x[:8] * 1e170), kmeans.predict(X, X[:8]))
