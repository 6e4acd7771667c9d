import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront.determinism import digest, fingerprint
from jaxfront.determinism._hash._summary import summarise

LOGITS = np.random.default_rng(0).normal(size=(6, 33)).astype(np.float32)
PLACES = pytest.mark.parametrize("run", [fingerprint, jax.jit(fingerprint)], ids=["host", "device"])


@PLACES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool", "complex64"])
@pytest.mark.usefixtures("unoptimised")
def test_figures_match_float64_numpy(run, dtype):
    x = (LOGITS * 10).reshape(2, 3, 33).astype(jnp.dtype(dtype))
    exact = abs(x).astype(np.float64) if dtype == "complex64" else x.astype(np.float64)
    result = run(x)
    assert (result.shape, result.dtype, result.digest.shape) == ((2, 3, 33), dtype, (2, 3, 2))
    np.testing.assert_allclose(result.sum, exact.sum(-1), atol=1e-3)
    np.testing.assert_allclose(result.max, exact.max(-1), rtol=1e-6)
    np.testing.assert_array_equal(result.argmax, exact.argmax(-1))


@PLACES
def test_ties_nans_and_infinities_go_as_in_numpy(run):
    x = np.array([[1, 3, 3], [9, np.nan, np.nan], [-np.inf] * 3, [-np.inf, np.inf, 0]], np.float32)
    np.testing.assert_array_equal(run(x).argmax, x.argmax(-1))
    np.testing.assert_array_equal(run(x).max, x.max(-1))


@pytest.mark.parametrize("shape", [(9, 1024), (5000, 1)])
def test_a_nan_is_the_maximum_at_shapes_where_xla_drops_it(shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    x.flat[2000] = np.nan
    rows = fingerprint(jnp.asarray(x, jnp.float16))
    np.testing.assert_array_equal(rows.max, x.astype(np.float16).max(-1))
    np.testing.assert_array_equal(rows.argmax, x.astype(np.float16).argmax(-1))
    whole = np.asarray(summarise(rows, 0))
    assert np.isnan(whole.view(np.float32)[3])
    assert whole[4] * shape[1] + whole[5] == 2000


@pytest.mark.parametrize("length", [4096, 4200])
def test_long_rows_which_are_scanned_in_blocks_go_as_in_numpy(length):
    x = -np.random.default_rng(0).random((9, length), np.float32) - 1
    x[1, [1500, 1501, 3000]] = 2
    x[2, -1] = np.inf
    x[3, [-1030, -1]] = 2
    x[4, [7, 2000, 4000]] = np.inf, -np.nan, np.nan
    x[5, [1023, 1024]] = -0.0, 0.0
    x[6] = -np.inf
    x[7, -2:] = np.nan
    result = jax.jit(fingerprint)(x)
    np.testing.assert_array_equal(result.digest, fingerprint(x).digest)
    np.testing.assert_array_equal(result.argmax, x.argmax(-1))
    np.testing.assert_array_equal(result.max, x.max(-1))
    np.testing.assert_allclose(result.sum, x.sum(-1, np.float64), rtol=1e-5)


@PLACES
@pytest.mark.usefixtures("unoptimised")
def test_a_scalar_is_one_row_and_a_row_may_be_empty(run):
    loss = run(np.float32(2.5))
    assert (loss.shape, loss.sum, loss.max, loss.argmax) == ((), 2.5, 2.5, 0)
    assert loss.digest.tolist() == digest(np.float32(2.5)).tolist()
    assert run(np.zeros((2, 0), np.float32)).max.tolist() == [-np.inf, -np.inf]


@pytest.mark.parametrize("batch", [[4], [5, 4], [4, 4, 0, 1, 2, 3, 5]])
@pytest.mark.usefixtures("unoptimised")
def test_a_row_has_its_own_digest_in_any_batch(batch):
    assert jax.jit(fingerprint)(LOGITS[batch]).digest.tolist() == [digest(LOGITS[i]).tolist() for i in batch]


@pytest.mark.usefixtures("unoptimised")
def test_stacked_and_sliced_fingerprints_know_their_shape():
    for stacked in jax.jit(lambda x: (jax.vmap(fingerprint)(x), jax.lax.map(fingerprint, x)))(LOGITS):
        assert stacked.shape == LOGITS.shape
        assert stacked.digest.tolist() == fingerprint(LOGITS).digest.tolist()
        assert jax.tree.map(lambda leaf: np.asarray(leaf)[:2], stacked).shape == (2, 33)


@pytest.mark.usefixtures("unoptimised")
def test_it_can_be_an_auxiliary_output_of_grad():
    gradient, result = jax.jit(jax.grad(lambda x: ((x * x).sum(), fingerprint(x)), has_aux=True))(LOGITS)
    np.testing.assert_array_equal(gradient, 2 * LOGITS)
    assert result.digest.tolist() == fingerprint(LOGITS).digest.tolist()


@pytest.mark.usefixtures("unoptimised")
def test_x64_changes_nothing():
    expected = jax.jit(fingerprint)(LOGITS)
    with jax.enable_x64(True):
        for a, b in zip(*map(jax.tree.leaves, (jax.jit(fingerprint)(LOGITS), expected)), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


def test_a_row_too_long_for_its_argmax_is_refused():
    with pytest.raises(InputError, match="too long"):
        jax.eval_shape(fingerprint, jax.ShapeDtypeStruct((2**31,), np.int8))
