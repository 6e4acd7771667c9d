"""Every way to label rows finds the nearest centroid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from jaxfront import kmeans

N, D, K = 500, 20, 70

# Each turns standard normal rows into hard ones.
HARD = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1e4,
    "columns of different scale": lambda x: x * np.logspace(-6, 6, D),
    "one huge column": lambda x: x * np.where(np.arange(D) == 3, 1e5, 1),
    "tiny": lambda x: x * 1e-20,
    "subnormal": lambda x: x * 1e-40,
    "partly subnormal": lambda x: x * 1e-38,
    "huge": lambda x: x * 1e18,
    "near the largest float32": lambda x: x * 5e37,
    "outliers": lambda x: x * np.where(np.arange(len(x)) % 61 == 0, 1e9, 1)[:, None],
    "rows of different scale": lambda x: x * 10.0 ** (np.arange(len(x)) % 13 * 5 - 30)[:, None],
    "two far groups": lambda x: x + 1e5 * np.sign(x[:, :1]),
    "duplicates": lambda x: x[np.arange(len(x)) % 17],
    "near duplicates": lambda x: x[np.arange(len(x)) % 17] + 1e-5 * x,
}


@pytest.mark.parametrize("case", HARD)
def test_labels_are_exact_at_any_offset_and_scale(label, metric, case, random, assert_exact):
    if "subnormal" in case and getattr(label, "keywords", {}).get("implementation") == "pallas_interpreter":
        pytest.skip("the GPU path counts on subnormals, which XLA's CPU code reads as zero")
    rows = HARD[case](random.standard_normal((N + K, D))).astype(np.float32)
    x, centroids = rows[:N], rows[N:]
    labels, distances = label(x, centroids, metric=metric)
    least = assert_exact(x, centroids, labels, metric=metric)
    limits = np.finfo(distances.dtype)
    representable = (least > max(float(limits.tiny), 1e-24 * (metric == "cosine"))) & (least < limits.max)
    np.testing.assert_allclose(np.asarray(distances)[representable], least[representable], rtol=1e-6)


def test_ties_go_to_the_lowest_index(label, random):
    x, centroids = (random.integers(0, 2, (n, D)).astype(np.float32) for n in (N, K))
    table = np.square(x[:, None] - centroids[None]).sum(2)
    assert ((table == table.min(1, keepdims=True)).sum(1) > 1).mean() > 0.2
    np.testing.assert_array_equal(label(x, centroids)[0], table.argmin(1))


def test_rows_far_outside_the_centroids_are_exact(label, random, assert_exact):
    x = (random.standard_normal((N, D)) * np.logspace(-10, 15, N)[:, None]).astype(np.float32)
    centroids = random.standard_normal((K, D), np.float32)
    assert_exact(x, centroids, *label(x, centroids))


@pytest.mark.usefixtures("unoptimised")
def test_float64_keeps_detail_that_float32_would_round_away(label, random, assert_exact):
    rows = 1e9 + random.standard_normal((N + K, D))
    assert_exact(rows[:N], rows[N:], *label(rows[:N], rows[N:]))


ON_A_GPU = ["pallas"] if jax.default_backend() == "gpu" else []


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(
    ("label", "n", "d", "k"),
    [(label, *shape) for label in ("cpu", "xla", *ON_A_GPU) for shape in [(60, 3, 2100), (50, 1030, 5)]]
    + [("cpu", 1, 1, 1), ("assign", 1, 1, 1)],
    indirect=["label"],
)
def test_ragged_shapes_are_exact(label, n, d, k, random, assert_exact):
    x, centroids = random.standard_normal((n, d), np.float32), random.standard_normal((k, d), np.float32)
    centroids[-1] = centroids[0] = x[0]
    assert_exact(x, centroids, *label(x, centroids))


@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 70), st.integers(1, 140)),
    exponent=st.integers(-30, 30),
    spread=st.integers(0, 4),
    offset=st.sampled_from([0, 1e2, 1e5]),
    seed=st.integers(0, 1000),
)
def test_cpu_labels_are_exact_for_any_shape(assert_exact, shape, exponent, spread, offset, seed):
    (n, d, k), random = shape, np.random.default_rng(seed)
    rows = random.standard_normal((n + k, d)) * 10.0 ** random.uniform(-spread, 0, d) + offset
    x, centroids = np.split((rows * 10.0**exponent).astype(np.float32), [n])
    assert_exact(x, centroids, *kmeans.predict(x, centroids, return_distances=True, implementation="cpu"))


def test_rounding_errors_that_all_point_one_way_do_not_hide_the_nearest(label, assert_exact):
    # Every entry but the first rounds to a code of zero, so the screen's error is as large as its bound.
    x = np.full((N, D), 0.49, np.float32)
    x[:, 0] = 127
    centroids = np.zeros((K, D), np.float32)
    centroids[:2] = 127, *[-0.1] * (D - 1)
    centroids[1, 1:] = 1
    labels, distances = label(x, centroids)
    assert_exact(x, centroids, labels, distances)
    assert (np.asarray(labels) == 1).all()


def test_a_row_is_exact_without_help_from_harder_rows_beside_it(label, random, assert_exact):
    # A tile of rows is searched until its hardest row is settled, which would hide a bound that is too tight.
    rows = HARD["two far groups"](random.standard_normal((30 + K, D))).astype(np.float32)
    found = []
    for pair in rows[:30].reshape(15, 2, D):  # Each of the two fills whole tiles.
        labels, _ = label(pair.repeat(256, axis=0)[:N], rows[30:])
        found.extend(np.asarray(labels)[[0, 256]])
    assert_exact(rows[:30], rows[30:], found)


def test_no_rows_give_no_labels(label):
    labels, distances = label(np.zeros((0, D), np.float32), np.ones((K, D), np.float32))
    assert labels.shape == distances.shape == (0,)


@pytest.mark.parametrize("split", [(P("a"), P()), (P(), P("a"))], ids=["rows", "centroids"])
def test_assign_traces_under_shard_map(split):
    mesh = jax.sharding.AbstractMesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(kmeans.assign, mesh=mesh, in_specs=split, out_specs=P("a"))
    labels, _ = jax.eval_shape(sharded, np.ones((40, 4), np.float32), np.ones((6, 4), np.float32))
    assert labels.shape == ((40,) if split[0] else (80,))


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(("metric", "x64"), [("euclidean", False), ("cosine", True)])
def test_assign_works_under_jit_vmap_and_grad(metric, x64, random, assert_exact):
    """The gradient is that of the distance to the nearest."""
    offset = np.float32(1e4 if metric == "euclidean" else 0)
    xs, centroids = (random.standard_normal(shape, np.float32) + offset for shape in [(2, 40, 4), (6, 4)])

    def loss(x, centroids):
        labels, distances = kmeans.assign(x, centroids, metric=metric)
        return distances.sum(), (labels, distances)

    with jax.enable_x64(x64):
        found = jax.vmap(jax.jit(jax.grad(loss, (0, 1), has_aux=True)), (0, None))(xs, centroids)
    grads, (labels, distances) = jax.tree.map(lambda array: np.asarray(array)[1], found)
    assert (labels.dtype, distances.dtype) == (np.int32, np.float32)
    assert_exact(xs[1], centroids, labels, distances, metric)
    steps = [1e-6 * random.standard_normal(grad.shape) for grad in grads]
    after, before = (
        assert_exact(xs[1] + sign * steps[0], centroids + sign * steps[1], labels, metric=metric).sum()
        for sign in (1, -1)
    )
    assert sum(map(np.vdot, grads, steps)) == pytest.approx((after - before) / 2, rel=1e-4)


def test_assign_marks_bad_rows_with_nan(random):
    x, centroids = random.standard_normal((N, D), np.float32), random.standard_normal((K, D), np.float32)
    x[3, 1], x[7, 0], x[9] = np.nan, np.inf, 0
    assert np.flatnonzero(np.isnan(kmeans.assign(x, centroids)[1])).tolist() == [3, 7]
    assert np.flatnonzero(np.isnan(kmeans.assign(x, centroids, metric="cosine")[1])).tolist() == [3, 7, 9]
    centroids[5, 2] = np.nan
    assert np.isnan(kmeans.assign(x, centroids)[1]).all()


@pytest.mark.parametrize(("name", "cause"), [("cpu", "cannot trace"), ("fast", "no such implementation")])
def test_assign_refuses_an_implementation_that_it_lacks(name, cause):
    with pytest.raises(ValueError, match=cause):
        kmeans.assign(np.ones((2, 2)), np.ones((1, 2)), implementation=name)


@pytest.mark.usefixtures("unoptimised")
def test_assign_holds_no_n_by_k_matrix():
    n, k = 100_000, 1000
    shapes = jax.ShapeDtypeStruct((n, 8), jnp.bfloat16), jax.ShapeDtypeStruct((k, 8), jnp.float32)
    assert jax.jit(kmeans.assign).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < n * k / 2


def test_predict_streams_into_out(implementation, random, view, assert_exact, tmp_path):
    x, centroids = random.standard_normal((N, D), np.float32), random.standard_normal((K, D), np.float32)
    out, data = np.lib.format.open_memmap(tmp_path / "labels.npy", "w+", np.uint8, (N,)), view(x)
    assert kmeans.predict(data, centroids, out=out, chunk_rows=200, implementation=implementation) is out
    assert data.reads == [200, 200, 100]
    assert_exact(x, centroids, out)
