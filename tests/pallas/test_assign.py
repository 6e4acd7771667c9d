"""The assignment kernel and the rounds around it, on a GPU if there is one and else in the interpreter."""

import functools
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

# The interpreter would import it on first use. It adds to the key of JAX's caches, and so empties them.
from jax.experimental.pallas import fuser  # noqa: F401

from jaxfront import kmeans
from jaxfront.kmeans._engines.pallas import _check, _distances, _search
from jaxfront.kmeans._engines.xla import _exact
from jaxfront.kmeans._engines.xla._chunk import DeviceChunk, capacity_for
from jaxfront.kmeans._engines.xla._screen import screen_of
from jaxfront.pallas.assign._plan import Target

PALLAS = "pallas" if jax.default_backend() == "gpu" else "pallas_interpreter"


@pytest.fixture
def random():
    return np.random.default_rng(0)


def nearest(x, centroids):
    x = np.asarray(x).astype(np.float64)
    return np.stack([np.square(x - c).sum(1) for c in np.asarray(centroids).astype(np.float64)], 1).argmin(1)


@pytest.mark.parametrize("capability", [9.0, 10.0], ids=["wgmma", "mma"])
def test_the_self_check_passes(capability):
    _check.check(Target(capability, interpret=True))


@pytest.mark.parametrize(
    ("field", "spoil", "fault"),
    [
        ("candidates", lambda labels: labels ^ 8, "labels are wrong"),
        ("rest", lambda bounds: bounds + np.abs(bounds) / 10, "too high"),
        ("rest", lambda bounds: bounds - np.abs(bounds), "too low"),
        ("rest", lambda bounds: bounds * np.nan, "too high"),
        ("sure", np.zeros_like, "in doubt"),
    ],
)
def test_the_self_check_catches_a_wrong_kernel(field, spoil, fault, monkeypatch):
    run = _check._shortlist

    def spoilt(*arguments):
        half, listed = jax.device_get(run(*arguments))
        return half, listed._replace(**{field: spoil(getattr(listed, field))})

    monkeypatch.setattr(_check, "_shortlist", spoilt)
    with pytest.raises(RuntimeError, match=fault):
        _check.check(Target(10.0, interpret=True))


def test_the_bounds_hold_when_every_rounding_points_one_way(random):
    # Most centroids are near zero, which fixes the centre, and the scale is 2^9 / 8. So the entries are
    # just short of halfway between two float16, and lose all that they can.
    centroids = np.zeros((380, 60), np.float32)
    centroids[1:25, :] = 1 + 2.0**-10 * (random.integers(0, 8, (24, 60)) + 0.499)
    centroids[26:, :16] = 2 * np.eye(16)[np.arange(354) % 16] * 4
    x = (1 + 2.0**-10 * (random.integers(0, 8, (128, 60)) + 0.499)).astype(np.float32)
    with jax.enable_x64(True):
        padded = np.pad(centroids, [(0, 4), (0, 0)], mode="edge")
        half, listed = jax.device_get(_check._shortlist(x, padded, 380, Target(10.0, True), False))
    assert (float(half.scale), np.abs(half.centre).max()) == (64, 0)
    rows, points = 64 * x.astype(np.float64), 64 * centroids.astype(np.float64)
    table = np.square(points).sum(1) - 2 * rows @ points.T
    np.put_along_axis(table, np.asarray(listed.candidates).T, np.inf, 1)
    # The truth is below the product here, by most of the margin.
    lent = np.linalg.norm(rows, axis=1) * 2 * float(half.margins[1])
    assert (table.min(1) >= np.asarray(listed.rest)).all()
    assert (table.min(1) - np.asarray(listed.rest) < lent / 2).all()


def test_few_rows_reach_the_reference_even_in_tight_clusters_and_several_tiles(random, monkeypatch):
    monkeypatch.setattr(_search, "_MOST_TILE_ROWS", 768)
    rows = random.standard_normal((1600, 20)) + 30 * random.standard_normal((4, 20))[np.arange(1600) % 4]
    rows[768:1300] = 30 * random.standard_normal((532, 20))
    x, centroids = rows[:1300].astype(np.float32), rows[-64:].astype(np.float32)
    with jax.enable_x64(True):
        chunk, screen = DeviceChunk(x, 0, len(x), capacity_for(len(x))), screen_of(centroids, 64, False)
        found = _search.likely_labels(chunk, screen, False, _search.target_of(PALLAS))
    labels, doubtful = (np.asarray(a)[: len(x)] for a in found)
    np.testing.assert_array_equal(labels[~doubtful], nearest(x, centroids)[~doubtful])
    assert doubtful[:768].sum() <= _search._FEW_ROWS
    assert doubtful[768:].mean() < 0.2


def test_a_fit_has_the_bits_of_the_reference_for_any_chunk_size(random):
    x = random.standard_normal((500, 20), np.float32)
    options = {"init": x[:70], "max_iter": 2, "tol": 0}
    expected = kmeans.fit(x, 70, implementation="xla", **options)
    whole, parts = (kmeans.fit(x, 70, implementation=PALLAS, chunk_rows=n, **options) for n in (500, 300))
    assert (whole.implementation, whole.inertia) == (PALLAS, parts.inertia)
    assert whole.inertia == pytest.approx(expected.inertia, rel=1e-12)
    for result in whole, parts:
        assert result.centroids.tobytes() == expected.centroids.tobytes()
        np.testing.assert_array_equal(result.labels, expected.labels)


def test_a_fit_gives_the_right_answers_in_hard_cases(random, tmp_path):
    # Those of tests/kmeans, which take the kernel only on a GPU, in the shapes that are compiled already.
    fit = functools.partial(kmeans.fit, k=70, chunk_rows=500, implementation=PALLAS)
    x, weights = random.standard_normal((200, 20), np.float32) + np.float32(1e4), np.arange(200) % 3
    options = {"init": x[np.arange(70) % 68], "max_iter": 2, "tol": 0}  # Two clusters start empty.
    repeated = fit(np.repeat(x, weights, axis=0), **options)
    fit(x, weights=weights, checkpoint=tmp_path, **options | {"max_iter": 1})
    resumed = fit(x, weights=weights, checkpoint=tmp_path, **options)
    assert (resumed.resumed_at, repeated.sizes.all()) == (1, True)
    assert resumed.centroids.tobytes() == repeated.centroids.tobytes()
    np.testing.assert_array_equal(resumed.labels, nearest(x, resumed.centroids))
    inertia = weights @ np.square(x - resumed.centroids[resumed.labels], dtype=float).sum(1)
    assert [resumed.inertia, repeated.inertia] == pytest.approx([inertia] * 2, rel=1e-12)

    with pytest.warns(UserWarning, match="only 2 distinct points"):
        assert sorted(fit(x[np.arange(200) % 2], init="random").sizes)[-3:] == [0, 100, 100]
    x[123, 4] = np.nan
    with pytest.raises(ValueError, match="row 123 has NaN"):
        kmeans.predict(x, resumed.centroids, implementation=PALLAS)


@pytest.mark.parametrize("cosine", [False, True])
def test_a_distance_has_the_same_bits_in_any_chunk(cosine, random):
    x, centroids = random.standard_normal((900, 37), np.float32), random.standard_normal((32, 37))
    labels = np.arange(1024, dtype=np.int32) % 32
    with jax.enable_x64(True):
        screen, chunk = screen_of(centroids, 32, cosine), DeviceChunk(x, 0, 900, 1024)
        whole = np.asarray(_distances.distances(chunk, screen, labels, cosine, 1024))
        part = _distances.distances(DeviceChunk(x, 611, 289, 512), screen, labels[3:515], cosine, 512)
        reference = _exact.distances(chunk, screen, labels, cosine)
    np.testing.assert_array_equal(np.asarray(part)[:289], whole[611:900])
    np.testing.assert_allclose(whole[:900], np.asarray(reference)[:900], rtol=1e-14)


def test_rows_past_2_to_the_31_entries_are_found(random):
    start, x = 2**31 // 20 + 1000, random.integers(0, 256, (200, 20), np.uint8)
    untouched = np.frombuffer(mmap.mmap(-1, (start + 200) * 20), np.uint8).reshape(-1, 20)  # Takes no memory.
    untouched[start:] = x
    centroids = random.uniform(0, 256, (32, 20))
    with jax.enable_x64(True):
        chunk = DeviceChunk(jax.device_put(untouched), start, 200, 512)
        screen = screen_of(centroids, 32, False)
        labels, doubtful = _search.likely_labels(chunk, screen, False, _search.target_of(PALLAS))
        distances = _distances.distances(chunk, screen, labels, False, 512)
        labels, doubtful, distances = (np.asarray(a)[:200] for a in (labels, doubtful, distances))
    assert not doubtful.any()
    np.testing.assert_array_equal(labels, nearest(x, centroids))
    np.testing.assert_allclose(distances, np.square(x - centroids[labels]).sum(1), rtol=1e-14)


def test_assign_takes_16_bit_types_marks_bad_rows_and_has_a_gradient(random):
    x = random.standard_normal((130, 2)).astype(jnp.bfloat16)
    x[3, 1], x[7, 0] = np.nan, np.inf
    centroids = jax.device_put(random.standard_normal((9, 2)).astype(np.float16))

    def loss(x):
        labels, distances = kmeans.assign(x, centroids, implementation=PALLAS)
        return distances.sum(), (labels, distances)

    gradient, (labels, distances) = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(x))
    good = ~np.isnan(distances)
    assert np.flatnonzero(~good).tolist() == [3, 7]
    np.testing.assert_array_equal(labels[good], nearest(x[good], centroids))
    steps = np.asarray(x, np.float32) - np.asarray(centroids, np.float32)[labels]
    np.testing.assert_allclose(gradient.astype(np.float32)[good], 2 * steps[good], rtol=2**-8)
