"""FLOP counts against values derived by hand."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from jaxfront import InputError
from jaxfront.cost import count_flops


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


W, X = array(16, 16), array(8, 16)
LAYER = 2 * 8 * 16 * 16


def layer(w, x):
    return jnp.tanh(x @ w)


def with_gradients(fn):
    return jax.value_and_grad(lambda w, x: fn(w, x).sum(), argnums=(0, 1))


def test_a_product_is_two_flops_for_each_multiply_add():
    count = count_flops(layer, W, X)
    assert (count.matmul, count.hardware, count.uncounted, count.branches_differ) == (LAYER, LAYER, (), False)
    assert count_flops(jnp.tanh, X).matmul == 0


def test_batch_axes_count_once_and_huge_counts_are_exact():
    scores = functools.partial(jnp.einsum, "bqhd,bkhd->bhqk")
    q, k = array(1001, 100_003, 97, 129), array(1001, 100_019, 97, 129)
    assert count_flops(scores, q, k).matmul == 2 * 1001 * 97 * 100_003 * 100_019 * 129


def test_nested_jit_vmap_and_gradients():
    assert count_flops(jax.jit(jax.vmap(jax.jit(layer), (None, 0))), W, array(5, 8, 16)).matmul == 5 * LAYER
    assert count_flops(with_gradients(jax.jit(layer)), W, X).matmul == 3 * LAYER


def test_arguments_that_are_not_arrays_stay_static():
    @functools.partial(jax.jit, static_argnames=("depth", "name"))
    def model(params, x, depth, name):
        return functools.reduce(lambda x, _: layer(params[name], x), range(depth), x)

    assert count_flops(model, {"w": jnp.ones((16, 16), jnp.float32)}, X, 3, name="w").matmul == 3 * LAYER


def test_custom_derivatives_count_what_they_run():
    forward = jax.custom_jvp(layer)
    forward.defjvp(lambda primals, tangents: (layer(*primals), tangents[1]))
    backward = jax.custom_vjp(layer)
    backward.defvjp(lambda w, x: (layer(w, x), w), lambda w, g: (w, g @ w))
    counts = [count_flops(fn, W, X).matmul for fn in (forward, backward, with_gradients(backward))]
    assert counts == [LAYER, LAYER, 2 * LAYER]


def stack(block):
    return lambda ws, x: lax.scan(lambda x, w: (block(w, x), None), x, ws)[0]


def test_scans_count_their_length_times():
    assert count_flops(stack(stack(layer)), array(3, 7, 16, 16), X).matmul == 21 * LAYER
    assert count_flops(lambda w, x: lax.fori_loop(0, 5, lambda _, x: x @ w, x), W, X).matmul == 5 * LAYER


@pytest.mark.parametrize(("policy", "passes"), [(None, 4), (jax.checkpoint_policies.dots_saveable, 3)])
def test_recomputation_is_hardware_work_but_not_model_work(policy, passes):
    model = stack(jax.checkpoint(jax.jit(layer), policy=policy))
    count = count_flops(with_gradients(model), array(7, 16, 16), X)
    assert (count.matmul, count.hardware) == (3 * 7 * LAYER, passes * 7 * LAYER)
    assert count_flops(model, array(7, 16, 16), X).matmul == 7 * LAYER


def test_a_cond_counts_its_dearest_branch_and_says_so():
    def choose(other):
        return count_flops(lambda w, x: lax.cond(x[0, 0] > 0, layer, other, w, x), W, X)

    uneven, even = choose(lambda w, x: x @ w @ w), choose(lambda w, x: x @ w)
    assert (uneven.matmul, uneven.branches_differ) == (2 * LAYER, True)
    assert (even.matmul, even.branches_differ) == (LAYER, False)


@pytest.mark.parametrize(
    ("convolve", "channels", "multiply_adds"),
    [
        (functools.partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME"), 4, 12 * 12 * 4),
        (functools.partial(lax.conv_general_dilated, window_strides=(1, 1), padding="VALID"), 4, 10 * 10 * 4),
        (functools.partial(lax.conv_general_dilated, window_strides=(2, 2), padding="SAME"), 4, 6 * 6 * 4),
        (
            functools.partial(
                lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", feature_group_count=2
            ),
            2,
            12 * 12 * 2,
        ),
        (functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME"), 4, 12 * 12 * 4),
    ],
    ids=["same", "valid", "strided", "grouped", "transposed"],
)
def test_a_convolution_and_each_of_its_gradients_cost_the_same(convolve, channels, multiply_adds):
    def conv(kernel, image):
        return convolve(image, kernel, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    arguments = array(3, 3, channels, 6), array(5, 12, 12, 4)
    expected = 2 * 5 * 6 * 3 * 3 * multiply_adds
    assert count_flops(conv, *arguments).matmul == expected
    assert count_flops(with_gradients(conv), *arguments).matmul == 3 * expected


def test_a_ragged_product_sends_each_row_to_one_expert():
    def experts(w, x):
        return lax.ragged_dot(x, w, jnp.array([2, 5, 1], jnp.int32))

    assert count_flops(experts, array(3, 16, 16), X).matmul == LAYER
    assert count_flops(with_gradients(experts), array(3, 16, 16), X).matmul == 3 * LAYER


@pytest.mark.parametrize(
    ("columns", "check_vma", "copies"),
    [("model", True, 1), ("model", False, 1), (None, True, 4), (None, False, 4)],
)
def test_shard_map_counts_all_devices_and_replicas_only_as_hardware(columns, check_vma, copies):
    mesh = AbstractMesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    specs = {"in_specs": (P(None, columns), P("data")), "out_specs": P("data", columns)}
    count = count_flops(jax.shard_map(layer, mesh=mesh, check_vma=check_vma, **specs), W, X)
    assert (count.matmul, count.hardware) == (LAYER, copies * LAYER)


def looped(function):
    return lambda w, x: lax.fori_loop(0, 2, lambda _, w: function(w, x), w)


SQUARE = 2 * 16**3
REPLICAS = {
    "a whole operand": (lambda w, x: w @ w, SQUARE),
    "a sum": (lambda w, x: lax.psum(w * x[:1], "x") @ w, SQUARE),
    "a gathered array": (lambda w, x: lax.all_gather(x, "x", tiled=True) @ w, LAYER),
    "a scattered sum": (lambda w, x: lax.psum_scatter(w, "x", tiled=True) @ w, SQUARE),
    "a call": (jax.jit(lambda w, x: (x @ w, w @ w)), LAYER + SQUARE),
    "a loop": (looped(lambda w, x: w @ w + lax.psum(x, "x")[:1]), 2 * SQUARE),
    "a carry that comes to differ": (looped(lambda w, x: w @ w + x[:1]), 4 * 2 * SQUARE),
    "a branch": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: w, lambda: -w) @ w, 4 * SQUARE),
}


@pytest.mark.parametrize(("body", "flops"), REPLICAS.values(), ids=REPLICAS)
def test_replicas_are_found_without_check_vma(body, flops):
    mesh = AbstractMesh((4,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"), check_vma=False)
    assert count_flops(mapped, W, X).matmul == flops


def test_devices_that_pick_their_own_part_of_a_whole_operand_are_no_replicas():
    @jax.shard_map(mesh=AbstractMesh((4,), ("x",)), in_specs=P(), out_specs=P("x"), check_vma=False)
    def parts(w, x):
        return layer(w, lax.dynamic_slice_in_dim(x, 2 * lax.axis_index("x"), 2))

    assert count_flops(parts, W, X).matmul == LAYER


@pytest.mark.parametrize(
    ("opaque", "names"),
    [
        (lambda w: lax.while_loop(lambda w: w[0, 0] < 9, lambda w: w @ w, w), ("while",)),
        (lambda w: lax.while_loop(lambda w: w[0, 0] < 9, lambda w: w + 1, w), ()),
        (lambda w: jax.pure_callback(abs, W, w), ("pure_callback",)),
        (lambda w: jax.ffi.ffi_call("gemm", W)(w), ("ffi_call",)),
        (lambda w: lax.cummax(w), ()),
        (lambda w: w[jnp.searchsorted(w[0], w[1])][jnp.nonzero(w[0], size=16)], ()),
        (lambda w: jnp.linalg.solve(w, w), ("lu", "triangular_solve")),
    ],
)
def test_what_cannot_be_counted_is_named(opaque, names):
    count = count_flops(lambda w, x: layer(jax.jit(opaque)(w), x), W, X)
    assert (count.matmul, count.uncounted) == (LAYER, names)


def test_a_result_in_place_of_the_function_is_refused():
    with pytest.raises(InputError, match="give the function"):
        count_flops(jnp.ones(3))


@pytest.mark.parametrize(
    ("left", "right", "precision", "name"),
    [
        ("float32", "float32", None, "tf32"),
        ("float32", "float32", "high", "tf32"),
        ("float32", "float32", "highest", "float32"),
        ("float32", "float32", "BF16_BF16_F32_X3", "bfloat16"),
        ("float32", "float32", lax.DotAlgorithm("float16", "float16", "float32"), "float16"),
        ("bfloat16", "bfloat16", "highest", "bfloat16"),
        ("bfloat16", "float32", None, "tf32"),
        ("int8", "bfloat16", None, "bfloat16"),
        ("float8_e4m3fn", "float8_e5m2", None, "fp8"),
    ],
)
def test_a_product_is_filed_under_the_type_that_is_multiplied(left, right, precision, name):
    product = functools.partial(lax.dot, precision=precision, preferred_element_type="float32")
    count = count_flops(product, array(8, 16, dtype=left), array(16, 16, dtype=right))
    assert count.matmul_by_type == count.hardware_by_type == {name: LAYER}


def test_types_stay_apart_through_scans_and_recomputation():
    def block(w, x):
        return layer(w, layer(w.astype("bfloat16"), x.astype("bfloat16")).astype("float32"))

    with jax.default_matmul_precision("highest"):
        count = count_flops(with_gradients(stack(jax.checkpoint(block))), array(7, 16, 16), X)
    assert count.matmul_by_type == {"bfloat16": 21 * LAYER, "float32": 21 * LAYER}
    assert count.hardware_by_type == {"bfloat16": 28 * LAYER, "float32": 28 * LAYER}


def test_a_block_scaled_product_counts_as_a_product():
    a, b = array(3, 8, 64, dtype="float8_e4m3fn"), array(3, 16, 64, dtype="float8_e4m3fn")
    scales = array(3, 8, 2, dtype="float8_e8m0fnu"), array(3, 16, 2, dtype="float8_e8m0fnu")
    assert count_flops(jax.nn.scaled_matmul, a, b, *scales).matmul_by_type == {"fp8": 2 * 3 * 8 * 16 * 64}


@pytest.mark.parametrize("implementation", ["xla", "cudnn"])
def test_attention_has_the_same_model_flops_fused_or_not(implementation, monkeypatch):
    # Tracing needs no GPU, once these checks are out of the way.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)

    def attend(q, kv):
        return jax.nn.dot_product_attention(q, kv, kv, is_causal=True, implementation=implementation)

    q, kv = array(3, 128, 8, 64, dtype="bfloat16"), array(3, 256, 2, 64, dtype="bfloat16")
    scores = 2 * 3 * 8 * 128 * 256 * 64
    with jax.numpy_dtype_promotion("standard"):
        assert count_flops(attend, q, kv).matmul == 2 * scores
        count = count_flops(with_gradients(attend), q, kv)
    assert (count.matmul, count.uncounted) == (6 * scores, ())
    assert count.hardware == (7 if implementation == "cudnn" else 6) * scores


def test_a_flax_transformer_costs_what_the_usual_formula_says():
    vocabulary, width, layers, batch, length = 50, 16, 3, 2, 8

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(2)(nn.RMSNorm()(x))
            return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(x))), None

    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(vocabulary, width)
            scan = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": layers}
            return embed.attend(nn.scan(nn.remat(Block), **scan)()(embed(tokens), None)[0]).sum()

    tokens = array(batch, length, dtype="int32")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        variables = jax.eval_shape(Decoder().init, jax.eval_shape(jax.random.key, 0), tokens)
        count = count_flops(jax.value_and_grad(Decoder().apply), variables, tokens)
    weights = 12 * layers * width**2 + vocabulary * width
    assert count.matmul == batch * length * (6 * weights + 12 * layers * width * length)
    assert count.hardware > count.matmul
    assert count.uncounted == ()
