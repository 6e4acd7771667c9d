"""What runs only on chunks of many rows: the CPU's sieves, and the threads that share out XLA's work."""

import jax
import numba
import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront._numba._target import HAS_INT8
from jaxfront.kmeans._engines.cpu import _engine as _cpu_engine
from jaxfront.kmeans._engines.cpu._sieve import SieveScratch
from jaxfront.kmeans._engines.xla import _engine as _xla_engine
from jaxfront.kmeans._engines.xla import _ops as _xla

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
    """Sends every chunk through one of the sieves. Collects the share of rows that each call leaves."""
    shares, sift = [], SieveScratch.sift

    def always(engine, rows, k):
        engine.sieves = [request.param]
        return True

    def counted(scratch, rows, *rest):
        entries = sift(scratch, rows, *rest)
        shares.append(len(entries) / len(rows))
        return entries

    monkeypatch.setattr(_cpu_engine.CpuEngine, "sifts", always)
    monkeypatch.setattr(SieveScratch, "sift", counted)
    return shares


def label(x, centroids, **options):
    return kmeans.predict(x, centroids, return_distances=True, implementation="cpu", **options)


@pytest.mark.parametrize("case", HARD)
def test_sifted_labels_are_exact_at_any_offset_and_scale(left, metric, case, random, assert_exact):
    x, centroids = np.split(HARD[case](random.standard_normal((N + K, D))).astype(np.float32), [N])
    labels, distances = label(x, centroids, metric=metric)
    assert_exact(x, centroids, labels, None if metric == "cosine" else distances, metric)


@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 2), (65, 1, 6), (130, 3, 700), (63, 33, 7), (200, 147, 70)])
def test_the_sieve_settles_most_rows_of_any_shape(left, n, d, k, random, assert_exact):
    x, centroids = np.split(random.standard_normal((n + k, d), np.float32), [n])
    assert_exact(x, centroids, *label(x, centroids))
    assert max(left) < 0.1


def test_rows_a_hair_from_a_border_are_exact(left, random, assert_exact):
    # The margins run from far below the sieves' rounding to far above it.
    centroids = random.standard_normal((K, D), np.float32)
    a, b = centroids[random.integers(K, size=(2, 8 * N))]
    x = (a + b) / 2 + (a - b) * np.geomspace(1e-8, 1e-2, 8 * N, dtype=np.float32)[:, None]
    table = np.square(x.astype(np.float64)[:, None] - centroids[None].astype(np.float64)).sum(2)
    np.testing.assert_array_equal(label(x, centroids)[0], table.argmin(1))
    assert 0.05 < np.mean(left) < 0.95


@pytest.mark.parametrize(("columns", "k", "spread"), [(3, 100, 0), (24, 40, 2)])
def test_sifting_changes_no_bit_of_a_fit(left, metric, columns, k, spread, random, bits, monkeypatch):
    x = spread * random.standard_normal((k, columns))[np.arange(2000) % k]
    x = (x + random.standard_normal(x.shape)).astype(np.float32)
    options = {"init": x[random.integers(len(x), size=k)], "metric": metric, "implementation": "cpu"}
    sifted = kmeans.fit(x, k, **options)
    monkeypatch.undo()
    assert bits(sifted) == bits(kmeans.fit(x, k, **options))
    assert sifted.iterations > 2
    assert left


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_sieve_lets_no_bad_row_through(left, value, blobs):
    blobs[77, 19] = value
    with pytest.raises(ValueError, match="row 77 has"):
        label(blobs, blobs[:K])


def test_a_sieve_that_leaves_most_rows_is_dropped(random, monkeypatch):
    monkeypatch.setattr(_cpu_engine, "_LEAST_SIFTED_VALUES", 0)
    x = random.standard_normal((N, D), np.float32)
    engine = _cpu_engine.CpuEngine(D, cosine=False)
    x.flags.writeable, sieves = False, len(engine.sieves)
    engine.searcher(x[:K])(x)
    assert len(engine.sieves) == sieves
    tied = engine.searcher(np.repeat(x[:K], 2, axis=0))
    assert all((tied(x)[0] % 2 == 0).all() for _ in range(3))
    assert not engine.sieves
    engine.close()


def test_threads_change_no_bit_of_an_xla_fit(blobs, bits, monkeypatch):
    options = {"init": blobs[:8], "weights": np.arange(N) % 3, "max_iter": 3, "implementation": "xla"}
    alone = kmeans.fit(blobs, 8, **options)
    monkeypatch.setattr(_xla_engine, "_LEAST_SHARE_ROWS", 100)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    assert bits(kmeans.fit(blobs, 8, **options)) == bits(alone)


@pytest.mark.parametrize("columns", [33, 100, 320, 768])
def test_xla_sums_squares_in_blocks_as_it_would_with_padding(columns, random):
    x = random.standard_normal((2, columns), np.float32)
    padded = np.pad(x * x, [(0, 0), (0, 2048 - columns)])
    while half := padded.shape[1] // 2:
        padded = padded[:, :half] + padded[:, half:]
    np.testing.assert_allclose(jax.jit(_xla._square_norms)(x), padded[:, 0], rtol=3e-7)
