"""The prefilter, which by itself runs only on chunks of many rows."""

import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront.kmeans._engines.cpu import _search
from jaxfront.kmeans._engines.cpu._engine import CpuEngine
from jaxfront.kmeans._engines.cpu._products import HAS_INT8
from jaxfront.kmeans._engines.cpu._workers import Workers

N, D, K = 500, 20, 29

# Each turns standard normal rows into hard ones.
HARD = {
    "offset": lambda x: x + 1e4,
    "columns of different scale": lambda x: x * np.logspace(-6, 6, x.shape[1]),
    "tiny": lambda x: x * 1e-20,
    "subnormal": lambda x: x * 1e-40,
    "near the largest float32": lambda x: x * 5e37,
    "outliers": lambda x: x * np.where(np.arange(len(x)) % 61 == 0, 1e9, 1)[:, None],
    "rows of different scale": lambda x: x * 10.0 ** (np.arange(len(x)) % 13 * 5 - 30)[:, None],
    "two far groups": lambda x: x + 300 * np.sign(x[:, :1]),
    "ties": lambda x: np.sign(x),
    "near duplicates": lambda x: x[np.arange(len(x)) % 17] + 1e-3 * x,
}


@pytest.fixture(params=[16, 32] if HAS_INT8 else [32])
def left(request, monkeypatch):
    """Prefilters every chunk at one precision. Collects the share of rows that each call leaves."""
    shares, prefilter = [], Workers.prefilter

    def always(strategy, rows, k):
        strategy.prefilter_bits = [request.param]
        return True

    def counted(workers, rows, *rest):
        entries = prefilter(workers, rows, *rest)
        shares.append(len(entries) / rows.size)
        return entries

    monkeypatch.setattr(_search.Strategy, "prefilters", always)
    monkeypatch.setattr(Workers, "prefilter", counted)
    return shares


def label(x, centroids, **options):
    return kmeans.predict(x, centroids, return_distances=True, implementation="cpu", **options)


@pytest.mark.parametrize("case", HARD)
def test_prefiltered_labels_are_exact_at_any_offset_and_scale(left, metric, case, random, assert_exact):
    x, centroids = np.split(HARD[case](random.standard_normal((N + K, D))).astype(np.float32), [N])
    labels, distances = label(x, centroids, metric=metric)
    assert_exact(x, centroids, labels, None if metric == "cosine" else distances, metric)


@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 2), (65, 1, 6), (130, 3, 700), (63, 33, 7), (200, 147, 70)])
def test_the_prefilter_decides_most_rows_of_any_shape(left, n, d, k, random, assert_exact):
    x, centroids = np.split(random.standard_normal((n + k, d), np.float32), [n])
    assert_exact(x, centroids, *label(x, centroids))
    assert max(left) < 0.1


def test_rows_a_hair_from_a_border_are_exact(left, random, assert_exact):
    # The margins run from far below the prefilter's rounding to far above it.
    centroids = random.standard_normal((K, D), np.float32)
    a, b = centroids[random.integers(K, size=(2, 8 * N))]
    x = (a + b) / 2 + (a - b) * np.geomspace(1e-8, 1e-2, 8 * N, dtype=np.float32)[:, None]
    table = np.square(x.astype(np.float64)[:, None] - centroids[None].astype(np.float64)).sum(2)
    np.testing.assert_array_equal(label(x, centroids)[0], table.argmin(1))
    assert 0.05 < np.mean(left) < 0.95


@pytest.mark.parametrize(("columns", "k", "spread"), [(3, 100, 0), (24, 40, 2)])
def test_prefiltering_changes_no_bit_of_a_fit(left, metric, columns, k, spread, random, bits, monkeypatch):
    x = spread * random.standard_normal((k, columns))[np.arange(2000) % k]
    x = (x + random.standard_normal(x.shape)).astype(np.float32)
    options = {"init": x[random.integers(len(x), size=k)], "metric": metric, "implementation": "cpu"}
    prefiltered = kmeans.fit(x, k, **options)
    monkeypatch.undo()
    assert bits(prefiltered) == bits(kmeans.fit(x, k, **options))
    assert prefiltered.iterations > 2
    assert left


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_prefilter_lets_no_bad_row_through(left, value, blobs):
    blobs[77, 19] = value
    with pytest.raises(ValueError, match="row 77 has"):
        label(blobs, blobs[:K])


def test_a_precision_that_leaves_most_rows_is_dropped(random, monkeypatch):
    monkeypatch.setattr(_search, "_LEAST_PREFILTERED_VALUES", 0)
    x = random.standard_normal((N, D), np.float32)
    engine = CpuEngine(D, cosine=False)
    x.flags.writeable, precisions = False, len(engine.strategy.prefilter_bits)
    engine.searcher(x[:K])(x)
    assert len(engine.strategy.prefilter_bits) == precisions
    tied = engine.searcher(np.repeat(x[:K], 2, axis=0))
    assert all((tied(x)[0] % 2 == 0).all() for _ in range(3))
    assert not engine.strategy.prefilter_bits
    engine.close()
