import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxfront.kmeans._fixed_point import exact_sum


@given(st.lists(st.floats(0, 1e300)))
def test_exact_sum_rounds_once(values):
    assert exact_sum(np.array(values, np.float64)) == math.fsum(values)


def test_exact_sum_of_many_values_of_every_size(random):
    values = 10 ** random.uniform(-320, 3, 50_000)
    assert exact_sum(values) == math.fsum(values)
