import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxfront import kmeans
from jaxfront.kmeans._points._fixed_point import exact_sum


@given(st.lists(st.floats(0, 1e300)))
def test_exact_sum_rounds_once(values):
    assert exact_sum(np.array(values, np.float64)) == math.fsum(values)


def test_exact_sum_of_many_values_of_every_size(random):
    values = 10 ** random.uniform(-320, 3, 50_000)
    assert exact_sum(values) == math.fsum(values)


def test_the_largest_outlier_costs_the_other_clusters_no_digit(implementation, blobs):
    x = blobs.astype(np.float64)
    x[0] = 1e140
    result = kmeans.fit(x, 8, init=x[:8], tol=0, implementation=implementation)
    means = [x[result.labels == label].mean(0) for label in range(8)]
    np.testing.assert_allclose(result.centroids, means, rtol=1e-12, atol=1e-12)
