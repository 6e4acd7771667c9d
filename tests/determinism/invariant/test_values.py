"""The ops' options, gradients and refusals, against NumPy and JAX's own ops."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxfront._core._errors import InputError
from jaxfront.determinism import invariant
from tests.determinism.invariant import cases
from tests.determinism.invariant.cases import IMPLEMENTATIONS, assert_close, same_bits

pytestmark = pytest.mark.usefixtures("unoptimised")


def normals(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [cases.normal(rng, shape, dtype) for shape in shapes]


def value_and_gradients(fn, *arguments):
    def run(*arguments):
        y, pull = jax.vjp(fn, *arguments)
        return y, *pull(*normals(y.shape, dtype=y.dtype))

    return jax.jit(run)(*arguments)


def assert_same_function(ours, theirs, *arguments):
    for a, b in zip(
        value_and_gradients(ours, *arguments), value_and_gradients(theirs, *arguments), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((2, 3, 5), (5, 4)),
        ((5,), (2, 5, 4)),
        ((2, 1, 3, 5), (3, 5, 4)),
        ((0, 5), (5, 4)),
        ((3, 0), (0, 4)),
    ],
)
def test_matmul_takes_numpy_s_shapes(left, right):
    x, w = normals(left, right)
    y = jax.jit(invariant.matmul)(x, w)
    assert y.shape == (x @ w).shape
    assert_close(y, cases.in_float64(np.matmul, x, w))


def test_matmul_of_halves_can_keep_its_float32_sums():
    x, w = normals((3, 40), (7, 40), dtype=jnp.bfloat16)
    product = functools.partial(invariant.matmul, transpose_w=True, preferred_element_type=jnp.float32)
    y, dx, dw = value_and_gradients(product, x, w)
    (g,) = normals((3, 7))
    assert (y.dtype, dx.dtype, dw.dtype) == (jnp.float32, jnp.bfloat16, jnp.bfloat16)
    for actual, factors in (y, (x, w.T)), (dx, (g, w)), (dw, (g.T, x)):
        assert_close(actual, cases.in_float64(np.matmul, *factors))


@pytest.mark.parametrize("name", ["matmul", "layer_norm", "rowwise"])
def test_gradients_of_rows_and_weights_are_right(name):
    x, w = normals((19, 6), (6, 4) if name == "matmul" else (6,))
    assert_same_function(*IMPLEMENTATIONS[name][:2], x, w)


def test_padding_does_not_spoil_the_gradient_of_a_scale():
    x, scale = normals((3, 6), (6,))
    gradient = jax.jit(jax.grad(lambda scale: invariant.rms_norm(x, scale, epsilon=0).sum()))(scale)
    np.testing.assert_allclose(gradient, (x / np.sqrt((x * x).mean(1, keepdims=True))).sum(0), atol=1e-5)


def test_layer_norm_survives_a_large_mean():
    x = normals((2, 64))[0] + 1000
    exact = cases.in_float64(IMPLEMENTATIONS["layer_norm"][2], x, np.ones(64)) - 1
    np.testing.assert_allclose(jax.jit(invariant.layer_norm)(x), exact, atol=1e-3)


@pytest.mark.parametrize(("name", "axis", "hidden"), [("softmax", (0, 2), 0), ("log_softmax", 1, -np.inf)])
def test_softmax_takes_axes_and_ignores_what_where_hides(name, axis, hidden):
    x = 50 * normals((3, 4, 5))[0]
    where = np.arange(20).reshape(4, 5) % 3 > 0
    where[1], where[:, 2] = False, False

    def value_and_gradient(softmax, x):
        y, pull = jax.vjp(lambda x: softmax(x, axis, where), x)
        return y, *pull(np.where(where, *normals(x.shape), 0))

    with jax.numpy_rank_promotion("allow"):
        theirs = jax.jit(functools.partial(value_and_gradient, getattr(jax.nn, name)))(x)
    ours = jax.jit(functools.partial(value_and_gradient, getattr(invariant, name)))(
        np.where(where, x, np.nan)
    )
    np.testing.assert_allclose(ours[0], np.where(where, theirs[0], hidden), atol=1e-4, equal_nan=False)
    np.testing.assert_allclose(ours[1], np.nan_to_num(theirs[1]), atol=1e-4, equal_nan=False)


def test_rowwise_takes_pytrees_integers_and_keys():
    def step(batch, keys):
        return {"keys": keys, "bits": jax.vmap(jax.random.bits)(keys), "best": batch["x"].argmax(1)}

    batch, keys = {"x": normals((5, 3))[0]}, jax.random.split(jax.random.key(0), 5)
    ours, theirs = (
        jax.jit(fn)(batch, keys) for fn in (functools.partial(invariant.rowwise, step, tile=2), step)
    )
    assert all(same_bits(ours[name], theirs[name]) for name in ("bits", "best"))
    assert ours["keys"].dtype == keys.dtype
    assert same_bits(jax.random.key_data(ours["keys"]), jax.random.key_data(keys))


def test_rowwise_keeps_no_tracer_of_what_fn_closes_over():
    def loss(w):
        return invariant.rowwise(lambda x: x @ w, X).sum()

    gc.freeze()  # Or each of the check's collections would walk all that other tests have left.
    try:
        with jax.checking_leaks():
            assert jax.eval_shape(jax.grad(loss), X.T).shape == (3, 2)
    finally:
        gc.unfreeze()


def test_attention_agrees_with_jax_on_every_option_at_once():
    q, k, v, bias = normals((2, 37, 4, 8), (2, 70, 2, 8), (2, 70, 2, 8), (1, 4, 37, 70))
    mask = (np.random.default_rng(1).random((2, 4, 37, 70)) < 0.7) | np.eye(37, 70, dtype=bool)
    options = {
        "mask": mask,
        "scale": 0.2,
        "local_window_size": (9, 40),
        "query_seq_lengths": np.array([37, 20], np.int32),
        "key_value_seq_lengths": np.array([70, 33], np.int32),
    }
    ours, theirs = (
        functools.partial(f, **options) for f in (invariant.attention, jax.nn.dot_product_attention)
    )
    assert_same_function(ours, theirs, q, k, v, bias)


causal_in_runs_of_four = jax.jit(functools.partial(invariant.attention, is_causal=True, tile=(2, 4, 4)))


def with_leading_axes():
    return normals((2, 3, 5, 2, 8), (2, 3, 7, 1, 8), (2, 3, 7, 1, 4), (3, 1, 1, 7))


def test_attention_takes_any_leading_axes_and_narrower_values():
    q, k, v, bias = with_leading_axes()
    bias[..., 0] = -np.inf
    visible = np.tri(5, 7, dtype=bool) & (np.arange(7) > 0)
    exact = cases.in_float64(functools.partial(cases.exact_attention, visible=visible), q, k, v, bias)
    k[:, :, 0] = v[:, :, 0] = np.nan
    y = np.asarray(causal_in_runs_of_four(q, k, v, bias))
    assert_close(y, exact)
    assert not y[:, :, 0].any()


def test_a_nan_value_spoils_only_those_queries_of_a_run_that_see_it():
    q, k, v, bias = with_leading_axes()
    clean = np.asarray(causal_in_runs_of_four(q, k, v, bias))
    v[:, :, 2] = np.nan
    y = np.asarray(causal_in_runs_of_four(q, k, v, bias))
    assert same_bits(y[:, :, :2], clean[:, :, :2])
    assert np.isnan(y[:, :, 2:]).all()


def test_ops_and_gradients_trace_inside_shard_map():
    def loss(w, x):
        q = invariant.matmul(invariant.rms_norm(x, w[0]), w)
        q = invariant.rowwise(lambda x: x * w[None, :1], q).reshape(2, 3, 2, 4)
        return jax.lax.psum(invariant.softmax(invariant.attention(q, q, q, is_causal=True)).max(), "rows")

    mesh, whole = Mesh(jax.devices()[:1], ("rows",)), PartitionSpec()
    step = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(whole, PartitionSpec("rows")), out_specs=whole)
    assert jax.eval_shape(step, *normals((8, 8), (2, 3, 8))).shape == (8, 8)


X, Q = np.ones((2, 3), np.float32), np.ones((2, 3, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: invariant.matmul(X, X), r"\(2, 3\) and w has shape \(2, 3\); give \(..., k\) and \(k, n\)"),
        (lambda: invariant.matmul(X, X.T, transpose_w=True), r"\(n, k\)"),
        (lambda: invariant.matmul(Q, np.ones((5, 8, 2), np.float32)), "leading axes that broadcast"),
        (lambda: invariant.matmul(X.astype(int), X.T), "x has type int"),
        (lambda: invariant.matmul(X, X.T, preferred_element_type=jnp.int32), "preferred_element_type"),
        (lambda: invariant.matmul(X, X.T, tile=0), "tile is 0"),
        (lambda: invariant.rms_norm(X, X), r"scale has shape \(2, 3\)"),
        (lambda: invariant.layer_norm(X, epsilon=-1), "epsilon is -1"),
        (lambda: invariant.softmax(1.0), "x is a scalar"),
        (lambda: invariant.softmax(X, 2), "axis is 2"),
        (lambda: invariant.softmax(X, (1, -1)), "each axis once"),
        (lambda: invariant.log_softmax(X, where=X), "where has type float32"),
        (lambda: invariant.rowwise(jnp.add, X, X.T), "leading axes have the same length"),
        (lambda: invariant.rowwise(jnp.sum, X), "one row for each row"),
        (lambda: invariant.attention(Q, Q[:1], Q[:1]), r"give \(..., T, N, H\)"),
        (lambda: invariant.attention(Q, Q[:, :, :3], Q[:, :, :3]), "multiple"),
        (lambda: invariant.attention(Q, Q, Q, mask=X), "mask has type float32"),
        (lambda: invariant.attention(Q, Q, Q, X), r"bias has shape \(2, 3\)"),
        (lambda: invariant.attention(Q, Q, Q, query_positions=X), "query_positions has type float32"),
        (
            lambda: invariant.attention(Q, Q, Q, key_value_seq_lengths=[1, 2, 3]),
            "key_value_seq_lengths has shape",
        ),
        (lambda: invariant.attention(Q, Q, Q, local_window_size=(1, -1)), "local_window_size is -1"),
        (lambda: invariant.attention(Q, Q, Q, scale=np.nan), "scale is nan"),
        (lambda: invariant.attention(Q, Q, Q, tile=8), "tile is 8"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    "attend", [invariant.attention, jax.vmap(invariant.attention)], ids=["batch", "vmap"]
)
def test_more_keys_than_32_bits_can_number_are_refused(attend):
    query, key = (jax.ShapeDtypeStruct((2**9, length, 4, 2), jnp.bfloat16) for length in (1, 2**20))
    with pytest.raises(InputError, match="key has 2,147,483,648 vectors"):
        jax.eval_shape(attend, query, key, key)
