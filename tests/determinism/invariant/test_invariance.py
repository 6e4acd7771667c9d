"""Property tests over random shapes. Each new shape is a compilation, so the default run draws few."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront.determinism import invariant
from tests.determinism.invariant import cases
from tests.determinism.invariant.cases import DTYPES, IMPLEMENTATIONS, ROW_OPS, Requests

ROW_SETTINGS = ["alone", "among_junk", "fused", "gradient", "vmap", "scan", "vmap_weights", "cast_weights"]
ATTENTION_SETTINGS = ["decode", "chunked", "by_mask", "vmap", "scan", "fused", "gradient"]


def check_row_op(name, dtype, seed, settings):
    rng = np.random.default_rng([seed, ROW_OPS.index(name), DTYPES.index(dtype)])
    op, _, exact = IMPLEMENTATIONS[name]
    x, w = cases.row_case(name, dtype, rng)
    whole = np.asarray(op(x, w))
    assert whole.dtype == dtype
    cases.assert_close(whole, cases.in_float64(exact, x, w))
    checks = cases.row_settings(op, x, w, rng, whole)
    assert [setting for setting in settings if not checks[setting]()] == [], (x.shape, w.shape)


def check_attention(dtype, seed, settings, **options):
    rng = np.random.default_rng([seed, DTYPES.index(dtype)])
    case = Requests.random(dtype, rng, **options)
    whole = np.asarray(case.attend(case.q, case.k, case.v, case.positions))
    assert whole.dtype == dtype
    exact = functools.partial(cases.exact_attention, visible=case.visible[:2])
    cases.assert_close(whole[:2], cases.in_float64(exact, case.q[:2], case.k[:2], case.v[:2]))
    checks = case.settings(rng, whole)
    assert [setting for setting in settings if not checks[setting]()] == [], (case.q.shape, case.k.shape)


@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [
        ("matmul", jnp.float32, ["alone", "vmap"]),
        ("matmul_transposed", jnp.float32, ["gradient"]),
        ("matmul_transposed", jnp.bfloat16, ["alone", "cast_weights"]),
        ("rms_norm", jnp.float16, ["among_junk"]),
        ("layer_norm", jnp.float32, ["fused"]),
        ("softmax", jnp.float32, ["scan"]),
        ("log_softmax", jnp.bfloat16, ["fused"]),
        ("rowwise", jnp.float32, ["vmap_weights"]),
    ],
)
def test_a_row_is_accurate_and_keeps_its_bits(name, dtype, settings):
    check_row_op(name, dtype, 0, settings)


def test_a_query_is_accurate_and_keeps_its_bits():
    check_attention(jnp.float32, 0, ["decode"])


@pytest.mark.usefixtures("unoptimised")
def test_a_query_of_halves_is_accurate_and_keeps_its_bits_in_chunks_under_vmap():
    """tests/jobs/generate/test_batcher.py has the real kernels in this type."""
    check_attention(jnp.bfloat16, 0, ["vmap"])


@pytest.fixture
def few_executables():
    """Thousands of live executables would use up the process's memory maps."""
    yield
    jax.clear_caches()


def in_turn(settings, turn):
    """The first setting, and two others that move on with the turn."""
    first, *others = settings
    return [first, others[turn % len(others)], others[(turn + 3) % len(others)]]


@pytest.mark.large
@pytest.mark.usefixtures("few_executables")
@pytest.mark.parametrize(("seed", "name", "dtype"), list(itertools.product(range(1, 5), ROW_OPS, DTYPES)))
def test_a_row_keeps_its_bits_over_many_shapes(seed, name, dtype):
    check_row_op(
        name, dtype, seed, in_turn(ROW_SETTINGS, seed + ROW_OPS.index(name) + 2 * DTYPES.index(dtype))
    )


@pytest.mark.large
@pytest.mark.usefixtures("few_executables")
@pytest.mark.parametrize(("seed", "dtype"), list(itertools.product(range(1, 5), DTYPES)))
def test_a_query_keeps_its_bits_over_many_shapes(seed, dtype):
    options = {"tile": (2, 32, 64)} if seed == 4 else {}
    check_attention(
        dtype, seed, in_turn(ATTENTION_SETTINGS, seed + DTYPES.index(dtype)), largest=200, **options
    )


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("matmul", "rms_norm") else pytest.param(name, marks=pytest.mark.large)
        for name in ROW_OPS
    ],
)
def test_the_plain_row_ops_fail_these_checks(name):
    def failures():
        op = jax.jit(IMPLEMENTATIONS[name][1])
        for dtype, width in itertools.product(DTYPES, [576, 37]):
            rng = np.random.default_rng(0)
            x, w = cases.row_case(name, dtype, rng, width=width)
            checks = cases.row_settings(op, x, w, rng, np.asarray(op(x, w)))
            yield from (not checks[setting]() for setting in ["alone", "fused"])

    assert any(failures())


def test_plain_attention_fails_these_checks_even_with_finite_padding():
    rng = np.random.default_rng(0)
    case = Requests.random(jnp.float32, rng, plain=True)
    case.attend = jax.jit(case.attend)
    whole = np.asarray(case.attend(case.q, case.k, case.v, case.positions))
    checks = case.settings(rng, whole, filler=cases.normal)
    assert not all(checks[setting]() for setting in ["decode", "chunked"])


def test_a_loop_over_few_bytes_is_compiled_like_any_other():
    program = jax.jit(functools.partial(invariant.rowwise, jnp.exp)).lower(np.ones((1, 1), np.float32))
    hlo = program.compile().as_text()
    assert " while(" in hlo
    assert "xla_cpu_small_call" not in hlo


def test_the_compiled_arithmetic_is_the_same_at_any_size():
    """This is why the bits agree: it leaves nothing to the luck of one CPU's kernels."""

    def plain_block(x, w, *_):
        return x @ w

    def compiled(block, *sizes):
        lowered = jax.jit(block).lower(*cases.block_shapes(jnp.float32, *sizes))
        return cases.arithmetic(lowered.compile({"xla_backend_optimization_level": 0}).as_text())

    decode, prefill = compiled(cases.invariant_block, 1, 1, 5), compiled(cases.invariant_block, 7, 33, 300)
    assert {"dot", "reduce", "exponential", "divide"} <= {operation for _, operation, _ in decode}
    assert decode == prefill
    assert compiled(plain_block, 1, 1, 5) != compiled(plain_block, 7, 33, 300)
