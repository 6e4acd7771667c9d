"""The faults here are planted, so that the tests hold on any hardware. `# cause` marks the line to name."""

import linecache
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from jaxfront.determinism import check_batch_invariance, invariant
from jaxfront.determinism._checks import _locate, _row_values
from jaxfront.determinism._trace import _probe

X = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)


def drift(x, rows, least=2):
    """Off by an ulp or so in a batch of `least` rows or more."""
    return x * np.float32(1 + 2**-22 * (rows >= least))  # cause


def check(fn, *args, **options):
    return check_batch_invariance(fn, *(args or [X]), **{"batch_sizes": [1, 3]} | options)


def assert_blames(verdict, primitive):
    operation = verdict.operation
    assert not verdict
    assert (operation.primitive, operation.file) == (primitive, __file__), str(verdict)
    assert "# cause" in linecache.getline(__file__, operation.line), str(verdict)


@pytest.mark.usefixtures("unoptimised")
def test_the_plain_call_names_the_operation_its_line_and_the_size():
    x = np.random.default_rng(0).normal(size=(14, 3)).astype(np.float32)
    verdict = check_batch_invariance(lambda x: -drift(abs(x), len(x), least=11), x)
    assert_blames(verdict, "mul")
    assert (verdict.batch_size, verdict.depends_on, verdict.operation.confirmed) == (11, "size", True)
    assert "return x * np.float32" in str(verdict)
    with pytest.raises(AssertionError, match=r"mul at test_invariance.py:\d+ is the first .* size 11\."):
        assert verdict


@pytest.mark.usefixtures("unoptimised")
def test_it_passes_pytrees_with_weights_flags_keys_and_other_axes():
    def fn(weights, batch, mode):
        x = batch["x"].T + weights[None]
        seeds = jax.random.key_data(batch["keys"])
        return {"x": x[None], "merged": x.T.reshape(-1), "seeds": seeds, "total": x.sum() * len(mode)}

    batch = {"x": X.T, "keys": jax.random.split(jax.random.key(0), 4)}
    verdict = check(fn, X[0], batch, "text", in_axes=(None, {"x": -1, "keys": 0}, None))
    assert verdict
    assert (verdict.batch_sizes, verdict.unchecked) == ((1, 3), ("total",))
    assert "total" in verdict.reason


def in_scan(x):
    def layer(h, turn):
        h = abs(h) - 0.5
        return lax.cond(turn == 2, lambda: drift(h, len(x)), lambda: h), None

    return lax.scan(layer, x, jnp.arange(4))[0]


def in_while(x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, drift(-c[1], len(x))), (0, x))[1]


def in_calls(x):
    inner = jax.custom_jvp(jax.jit(lambda h: drift(h, len(h))))
    inner.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return jax.checkpoint(lambda h: -inner(h))(abs(x))


def in_backward_pass(x):
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (h, None), lambda _, g: (drift(g, len(g)),))
    return jax.grad(jax.checkpoint(lambda h: (identity(h) ** 2).sum()))(x)  # cause


def on_a_merged_axis(x):
    return drift(abs(x.T.reshape(-1)), len(x)).reshape(5, -1).T


def in_padded_tiles(x):
    tiles = jnp.pad(x, ((0, -len(x) % 2), (0, 0)), constant_values=1).reshape(-1, 2, 5)
    return lax.map(lambda tile: drift(-tile, len(x)), tiles).reshape(-1, 5)[: len(x)]


def in_the_row_s_own_branch(x):
    def row(r):
        return lax.switch(
            (r[0] > X[0, 0] - 0.1).astype(int) + (r[0] > X[0, 0] + 0.1).astype(int),
            [lambda: r, lambda: drift(r, len(x)), lambda: r],
        )

    return lax.map(row, x)


def after_a_difference_that_fades(x):
    scale = 2.0 ** len(x)
    return drift(lax.optimization_barrier(x * scale) / scale, len(x))


def in_shard_map(x):
    mesh = jax.make_mesh((1,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.P("rows")
    return jax.shard_map(lambda h: drift(h, len(h)), mesh=mesh, in_specs=spec, out_specs=spec)(x)


@pytest.mark.parametrize(
    ("fn", "turns"),
    [
        (in_scan, (2,)),
        (in_while, (0,)),
        (in_calls, ()),
        (in_backward_pass, ()),
        (on_a_merged_axis, ()),
        (in_padded_tiles, (0,)),
        (in_the_row_s_own_branch, (0,)),
        (after_a_difference_that_fades, ()),
        (in_shard_map, (0,)),
    ],
)
@pytest.mark.usefixtures("unoptimised")
def test_it_finds_the_cause(fn, turns):
    verdict = check(fn)
    assert_blames(verdict, "mul")
    assert verdict.operation.turns == turns


def only_in_batches(x):
    if len(x) > 1:
        x = lax.reduce_precision(x.T, 8, 10).T  # cause
    return abs(x)


def only_alone(x):
    if len(x) == 1:
        x = lax.reduce_precision(x, 8, 10)  # cause
    return abs(x)


def centred(x):
    total = abs(x).sum(axis=0, keepdims=True)  # cause
    return x - total


def by_place(x):
    return abs(x) + jnp.arange(len(x), dtype=x.dtype)[:, None]  # cause


def mirrored(x):
    x = abs(x)[::-1]  # cause
    return -x


@pytest.mark.parametrize(
    ("fn", "primitive", "depends_on", "sizes"),
    [
        (only_in_batches, "reduce_precision", "size", [1, 3]),
        (only_alone, "reduce_precision", "size", [1, 3]),
        (centred, "reduce_sum", "neighbours", [3]),
        (by_place, "add", "place", [1, 3]),
        (mirrored, "rev", "neighbours", [1, 3]),
    ],
)
@pytest.mark.usefixtures("unoptimised")
def test_it_tells_kinds_of_dependence_apart(fn, primitive, depends_on, sizes):
    verdict = check(fn, batch_sizes=sizes)
    assert_blames(verdict, primitive)
    assert verdict.depends_on == depends_on


@pytest.mark.usefixtures("unoptimised")
def test_a_cached_trace_gets_the_line_of_its_own_call():
    def fn(x):
        x = jnp.maximum(jnp.clip(x, -9.0, 9.0), -9.0)
        return jnp.clip(x, -9.0, 0.1 * len(x))  # cause

    assert_blames(check(fn), "min")


def differs(fn):
    return not np.array_equal(np.concatenate([fn(jnp.asarray(row[None])) for row in X]), fn(jnp.asarray(X)))


def test_it_sees_a_difference_that_only_fusion_makes():
    def fn(x):
        square = x * x
        # Without the copy through integers, XLA contracts the product and the sum into one rounding.
        if len(x) > 1:
            square = lax.bitcast_convert_type(abs(lax.bitcast_convert_type(square, np.int32)), np.float32)
        x = square + x  # cause
        return abs(x)

    if not differs(jax.jit(fn)):
        pytest.skip("this machine has no fused multiply-add")
    assert not differs(fn)
    verdict = check(fn)
    assert_blames(verdict, "add")
    assert verdict.operation.confirmed


def test_it_ignores_a_difference_that_compiling_removes():
    def fn(x):
        return jax.jit(lambda x: x * x + x)(x) if len(x) > 1 else x * x + x

    if not differs(fn):
        pytest.skip("this machine has no fused multiply-add")
    assert not differs(jax.jit(fn))
    assert check(fn)
    assert_blames(check(lambda x: drift(abs(fn(x)), len(x))), "mul")


@pytest.mark.usefixtures("unoptimised")
def test_a_stateful_nnx_model_is_checked_as_it_is_and_left_alone():
    model = nnx.BatchNorm(5, rngs=nnx.Rngs(0))
    assert check(model, batch_sizes=[3], find_operation=False).depends_on == "neighbours"
    assert not np.any(model.mean[...])


@pytest.mark.usefixtures("unoptimised")
def test_a_function_that_does_not_repeat_is_not_blamed_on_its_batch():
    random = np.random.default_rng(0)

    def fn(x):
        return jax.pure_callback(lambda x: random.random(x.shape, np.float32), jax.typeof(x), x)

    assert check(fn, find_operation=False).depends_on == "run"


@pytest.mark.usefixtures("unoptimised")
def test_beyond_the_memory_limit_it_claims_only_the_last_operation(monkeypatch):
    monkeypatch.setattr(_row_values, "_MAX_NBYTES", 0)
    verdict = check(lambda x: -drift(x, len(x)))
    assert re.match(r"neg at \S+, or one that feeds it, is the first .* size 3\.", verdict.reason)


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (abs, [X[:1]], {}, "1 row; give at least two"),
        (abs, [X], {"in_axes": None}, "No argument has a batch axis"),
        (abs, [X], {"batch_sizes": [1]}, "compares nothing"),
        (abs, [X], {"batch_sizes": [0, 2]}, "batch size is 0"),
        (abs, [X], {"in_axes": 2}, "axis 2 for 'args/0'"),
        (abs, [X], {"in_axes": (0, 0)}, "does not fit"),
        (abs, [np.ones_like(X)], {}, "every row the same output"),
        (lambda x: {"x": x, "bad": x * np.nan}, [X], {}, "'bad' is all NaN"),
        (jnp.sum, [X], {}, "No output of fn has a batch axis"),
        (lambda x: x @ x.T, [X], {}, "rows cannot be told apart"),
        (lambda x: [x] * len(x), [X], {}, "return one structure"),
        (jnp.matmul, [X, X.T], {}, "'args/0' has 4 and 'args/1' has 5"),
        (jnp.matmul, [X[:, :4], X[:, :4]], {}, "cannot be traced at batch size 1"),
        (X, [X], {}, "give the function"),
    ],
)
@pytest.mark.usefixtures("unoptimised")
def test_what_would_prove_nothing_is_refused(fn, args, options, message):
    with pytest.raises(ValueError, match=message):
        check(fn, *args, **options)


@pytest.mark.usefixtures("unoptimised")
def test_it_blames_only_what_follows_an_invariant_op():
    def fn(x, w):
        return drift(invariant.matmul(x, w), len(x))

    assert_blames(check(fn, X, X.T, in_axes=(0, None), batch_sizes=[1, 35]), "mul")


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_it_watches_less_when_watching_changes_the_bits(monkeypatch):
    observe = _probe.Probe.observe

    def disturbing(self, address, counters, eqn, results):
        observe(self, address, counters, eqn, results)
        if address in self.watched and eqn.primitive.name == fragile:
            results[0] += np.float32(1)

    monkeypatch.setattr(_probe.Probe, "observe", disturbing)
    for fragile, expected in ("abs", ("neg", True, True)), ("neg", ("mul", False, False)):  # noqa: B007
        operation = check(lambda x: -drift(abs(x), len(x))).operation
        assert (operation.primitive, operation.fused, operation.confirmed) == expected


@pytest.mark.usefixtures("unoptimised")
def test_a_pass_names_the_outputs_that_could_not_have_differed():
    x = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    verdict = check_batch_invariance(lambda x: {"hidden": x, "logits": x @ jnp.zeros((3, 2))}, x)
    assert verdict.reason.endswith("The same for every row, which hides differences: logits.")


@pytest.mark.usefixtures("unoptimised")
def test_a_suspect_is_confirmed_though_watching_what_follows_it_changes_the_output(monkeypatch):
    def upset_by_watched_products(probe, program, perturbation):
        seen = _row_values.observe(probe, program, perturbation)
        seen.is_faithful &= all(
            program.nodes[address].primitive != "dot_general" for address in probe.watched
        )
        return seen

    monkeypatch.setattr(_locate, "observe", upset_by_watched_products)
    x = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
    operation = check_batch_invariance(lambda x: (x * len(x)) @ np.eye(4, dtype=np.float32) + 1, x).operation
    assert (operation.primitive, operation.confirmed, operation.fused) == ("mul", True, False)
