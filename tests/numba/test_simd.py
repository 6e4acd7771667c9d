"""The intrinsics that kernels are written with, against NumPy."""

from typing import NamedTuple

import numpy as np
import pytest

from jaxfront._numba._internals import specialise
from jaxfront._numba._jit import inline, lean_kernel
from jaxfront._numba._pointers import load, load_float64, named_rows, pointers, store
from jaxfront._numba._simd import if_less, minimum, reduce_sum


class Results(NamedTuple):
    mixed: np.ndarray
    chosen: np.ndarray


class Inner(NamedTuple):
    values: np.ndarray
    size: int


class Outer(NamedTuple):
    scale: float
    inner: Inner


@lean_kernel
def with_numbers(x, table):
    values = load(pointers(x), 0, 8)
    results = named_rows(Results, pointers(table), 8)
    store(results.mixed, 0, 1 / (values * 0.1))
    store(results.chosen, 0, if_less(values, 2, -1.0, minimum(values, 5.5)))


@inline
def padded_sum(inner):
    return reduce_sum(load_float64(inner.values, 0, inner.size, 8))


@lean_kernel
def scaled_sum(outer):
    return outer.scale * padded_sum(pointers(outer).inner)


def test_a_number_beside_a_vector_takes_the_vectors_type():
    x, table = np.arange(1, 9, dtype=np.float32), np.zeros((2, 8), np.float32)
    with_numbers(x, table)
    np.testing.assert_array_equal(table, [1 / (x * np.float32(0.1)), np.where(x < 2, -1, np.minimum(x, 5.5))])


def test_nested_tuples_reach_a_stage_and_each_type_gets_its_own_code():
    for dtype in np.float32, np.float64:
        outer = Outer(2.0, Inner(np.arange(8, dtype=dtype), 5))
        assert specialise(scaled_sum, outer)(outer) == scaled_sum(outer) == 20


def test_a_strided_array_is_refused():
    with pytest.raises(TypeError, match="C-contiguous"):
        scaled_sum(Outer(2.0, Inner(np.arange(16.0)[::2], 5)))
