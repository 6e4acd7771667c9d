"""Bad input is refused by name."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._errors import InputError

X = np.random.default_rng(0).standard_normal((500, 12), np.float32)


@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf")])
def test_the_first_row_that_is_not_finite_is_named(implementation, metric, value, shown):
    x = X.copy()
    x[[345, 400], 7] = value
    options = {"metric": metric, "chunk_rows": 300, "implementation": implementation}
    with pytest.raises(InputError, match=f"row 345 has {shown} in column 7"):
        kmeans.fit(x, 8, **options)
    with pytest.raises(InputError, match=f"row 345 has {shown} in column 7"):
        kmeans.predict(x, X[:8], **options)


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
        ({"k": 501}, "k is 501, but the data has only 500 rows"),
        ({"k": 0}, "k is 0"),
        ({"k": 2.5}, "k is 2.5"),
        ({"max_iter": -1}, "max_iter is -1"),
        ({"tol": float("nan")}, "tol is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"chunk_rows": 0}, "chunk_rows is 0"),
        ({"metric": "manhattan"}, "metric is 'manhattan'"),
        ({"implementation": "fast"}, "implementation='fast'"),
        ({"init": "best"}, "init is 'best'"),
        ({"init": X[:4]}, "init has 4 centroids, but k is 3"),
        ({"init": X[:3, :5]}, r"init has shape \(3, 5\)"),
        ({"init": [[1], [1, 2]]}, "init cannot be read as an array"),
        ({"init": X[:3] * np.nan}, "In init, row 0 has NaN"),
        ({"init": np.full((3, 12), 1e60)}, "In init as float32, row 0 has inf"),
        ({"data": X[:0]}, "only 0 rows"),
        ({"data": X[0]}, r"data has shape \(12,\)"),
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
        shape, dtype = (600, 12), X.dtype
        __getitem__ = X.__getitem__

    with pytest.raises(InputError, match=r"data\[0:600\] is \(500, 12\)"):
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
