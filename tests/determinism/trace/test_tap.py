import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront.determinism import Recorder, diff, digest, tap
from jaxfront.determinism._trace import _interpreter

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


def bits(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


def names(fn, *args, **options):
    return list(jax.eval_shape(tap(fn, **options), *args)[1])


def random_variables(model):
    random = np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    return jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(8)(nn.RMSNorm(name="norm")(x)), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        scan = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        x, _ = scan(name="blocks")(x, None)
        head = nn.Dense(8, name="a_head")
        return head(head(x))


STACK = [
    *(f"blocks{layer}[{turn}]" for turn in range(2) for layer in ("/norm", "/Dense_0", ":0")),
    *("a_head", "a_head#2", "Stack"),
]


def test_linen_layers_come_once_and_in_call_order_under_grad_and_cached_jits():
    model = Stack()
    variables, apply = random_variables(model), jax.jit(model.apply)
    jax.eval_shape(apply, variables, X)

    def loss(variables):
        return apply(variables, X).var()

    assert names(apply, variables, X) == STACK
    assert names(jax.grad(loss), variables) == STACK
    assert list(jax.eval_shape(jax.grad(tap(loss), has_aux=True), variables)[1]) == STACK
    assert names(apply, variables, X, layers="norm") == ["blocks/norm[0]", "blocks/norm[1]"]
    assert "jaxfront_layer" not in str(jax.make_jaxpr(apply)(variables, X))


def test_diff_names_the_first_layer_that_differs(tmp_path):
    model = Stack()
    variables, tapped = random_variables(model), jax.jit(tap(model.apply))
    assert bits(tapped(variables, X)[0]) == bits(jax.jit(model.apply)(variables, X))
    for name in "ab":
        with Recorder(tmp_path / name) as log:
            log.record(0, tapped(variables, X)[1], requests=[5, 6, 7])
        variables = jax.tree.map(np.copy, variables)
        variables["params"]["blocks"]["Dense_0"]["bias"][1, 0] += 1e-3
    assert diff(tmp_path / "a", tmp_path / "b").first.tensor == "blocks/Dense_0[1]"


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tapping_keeps_a_fusion_across_layers(dtype):
    class Gate(nn.Module):
        def __call__(self, x):
            return x * jnp.sin(x)

    def fn(x):
        return (Gate().apply({}, x) + x).astype(np.float32)

    x = np.random.default_rng(0).normal(size=(5, 33)).astype(dtype)
    assert bits(jax.jit(tap(fn))(x)[0]) == bits(jax.jit(fn)(x))


@pytest.mark.slow
def test_tapping_changes_no_bit_of_a_gradient():
    model = Stack()
    variables = random_variables(model)

    def loss(variables):
        return model.apply(variables, X).var()

    tapped = jax.jit(jax.grad(tap(loss, layers="norm"), has_aux=True))
    assert bits(tapped(variables)[0]) == bits(jax.jit(jax.grad(loss))(variables))


class Double(nn.Module):
    def __call__(self, x):
        return x + x


def doubled(x):
    return Double().apply({}, x)


@pytest.mark.usefixtures("unoptimised")
def test_rows_of_a_vmap_come_first():
    _, layers = tap(jax.vmap(doubled, in_axes=1))(X.T)
    assert bits(layers["Double"].digest[1]) == bits(digest(X[1] + X[1]))


@pytest.mark.usefixtures("unoptimised")
def test_a_custom_derivative_is_kept():
    double = jax.custom_vjp(lambda x: doubled(x))
    double.defvjp(lambda x: (x + x, None), lambda _, g: (-g,))
    gradient, layers = jax.grad(tap(lambda x: double(x).sum()), has_aux=True)(X)
    np.testing.assert_array_equal(gradient, -np.ones_like(X))
    assert list(layers) == ["Double"]


@pytest.mark.usefixtures("unoptimised")
def test_a_while_loop_and_a_long_scan_give_one_entry_for_all_turns(monkeypatch):
    monkeypatch.setattr(_interpreter, "_MAX_SEPARATE_ITERATIONS", 1)

    @jax.jit
    @tap
    def fn(xs, turns):
        jax.lax.fori_loop(0, turns, lambda i, _: doubled(xs[i]), xs[0])
        jax.lax.map(doubled, xs)
        jax.lax.cond(turns > 5, doubled, abs, xs[0])

    layers, swapped = fn(X, 3)[1], fn(X[[1, 0, 2]], 3)[1]
    assert bits(layers["Double"]) == bits(layers["Double#2"])
    assert bits(layers["Double"].digest) != bits(swapped["Double"].digest)
    assert layers["Double"].max == 2 * X[2].max()
    assert not np.any(layers["Double#3"].digest)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="called no flax layer"):
        tap(jnp.sin)(X)
    with pytest.raises(ValueError, match="matches no layer; they have names like Double"):
        tap(doubled, layers="attention")(X)
    with pytest.raises(ValueError, match="give a regular expression"):
        tap(doubled, layers="(")
