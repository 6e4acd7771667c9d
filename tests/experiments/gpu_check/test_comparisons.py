import numpy as np
import pytest

from experiments.gpu_check.report import require_close, require_same_bits


@pytest.mark.parametrize("found", [np.float32([1, -0.0]), np.float64([1, 0]), np.float32([[1, 0]])])
def test_equal_values_need_not_be_the_same_bits(found):
    require_same_bits("x", found, found.copy())
    with pytest.raises(AssertionError, match="in place of"):
        require_same_bits("x", found, np.float32([1, 0]))


@pytest.mark.parametrize("found", [[8, 0.1], [8, np.nan], [8, np.inf], [[8, 0]]])
def test_closeness_is_against_the_largest_value_and_nan_never_passes(found):
    assert require_close("x", [8, 0.0625], [8, 0], 0.01) == 2**-7
    with pytest.raises(AssertionError, match="in place of"):
        require_close("x", found, [8, 0], 0.01)
