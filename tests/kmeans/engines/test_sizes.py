"""Counts past float32's whole numbers, and offsets past int32's."""

import contextlib

import jax
import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._numba._aligned import aligned_zeros
from jaxfront.kmeans._engines._choice import open_engine
from jaxfront.kmeans._engines._interface import Moves
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._source import Source, read_only

COLUMNS = 4096
ROWS = 2**31 // COLUMNS + 2


@pytest.mark.slow
def test_more_than_2_to_the_24_rows_in_one_cluster(implementation):
    # A float32 sum or count stops growing at 2**24, and would miss the threes.
    x = np.ones((2**24 + 2**17 + 1, 1), np.float32)
    x[2**24 : -1], x[-1] = 3, 1000
    result = kmeans.fit(x, 2, init=[[0], [999]], max_iter=1, implementation=implementation)
    mean = float(np.float32((2**24 + 3 * 2**17) / (2**24 + 2**17)))
    assert (result.sizes.tolist(), result.centroids.tolist()) == ([2**24 + 2**17, 1], [[mean], [1000]])
    assert result.inertia == pytest.approx(2**24 * (mean - 1) ** 2 + 2**17 * (3 - mean) ** 2, rel=1e-14)


@pytest.mark.usefixtures("unoptimised")
def test_rows_past_element_2_to_the_31_are_searched_and_summed(implementation):
    # Pages that are never written take no memory. Only the last rows are visited here.
    x = aligned_zeros((ROWS, COLUMNS), np.float32 if implementation == "cpu" else np.uint8)
    x[-2:] = [[5], [7]]
    data = read_only(x) if implementation == "cpu" else jax.device_put(x)
    number_format = FixedPoint.covering(np.ones(COLUMNS), np.full(COLUMNS, 7.0), ROWS, np.dtype(np.float32))
    with contextlib.closing(open_engine(implementation, COLUMNS, cosine=False)) as engine:
        last = engine.in_place(Source(data), 2)(slice(ROWS - 2, ROWS))
        labels, distances = engine.searcher(np.float32([[7], [4]]).repeat(COLUMNS, 1))(last)
        assert (labels.tolist(), distances.tolist()) == ([1, 0], [COLUMNS, 0])
        whole, sums = engine.in_place(Source(data), ROWS)(slice(0, ROWS)), engine.sums(1, number_format)
        sums.move(
            whole, Moves(np.array([ROWS - 2, ROWS - 1]), np.int32([-1, -1]), np.int32([0, 0]), np.ones(2))
        )
        assert (number_format.means(sums.read(), np.array([2.0]), np.dtype(np.float32)) == 6).all()


@pytest.mark.large
def test_a_fit_of_more_than_2_to_the_31_elements(implementation):
    x = aligned_zeros((ROWS, COLUMNS), np.float32)
    x[0], x[-2], x[-1] = 1, 5, 7
    init = np.float32([[0], [4]]).repeat(COLUMNS, 1)
    chunk_rows = ROWS if implementation == "cpu" else None
    result = kmeans.fit(x, 2, init=init, max_iter=1, chunk_rows=chunk_rows, implementation=implementation)
    assert result.sizes.tolist() == [ROWS - 2, 2]
    np.testing.assert_array_equal(result.centroids, np.float32([[1 / (ROWS - 2)], [6]]).repeat(COLUMNS, 1))
    assert result.inertia == pytest.approx(COLUMNS * (3 - 1 / (ROWS - 2)), rel=1e-9)
