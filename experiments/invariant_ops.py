"""Times the invariant ops beside plain JAX, on the shapes of one layer of SmolLM2-135M.

    python -m experiments.invariant_ops [--dtypes=float32,bfloat16]

Each time is the median of interleaved repeats. The plain time is that of the fastest plain form tried. A call
goes through several layers' weights or caches, so that they come from memory as they do in a model.

The plain product is the faster of two operand orders, and plain attention has its cache laid out heads first.
Each invariant call is a loop of its own, so the ops also take longer to compile.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax
from jax.typing import DTypeLike

from experiments.turns import seconds_in_turns
from jaxfront.determinism import invariant

_DTYPES = flags.DEFINE_list("dtypes", ["float32", "bfloat16"], "The types to time.")
_REPEATS = flags.DEFINE_integer("repeats", 15, "Timed calls of each form.", lower_bound=1)

_WIDTH, _GATE_AND_UP, _VOCABULARY = 576, 3072, 49152
_HEADS, _KEY_HEADS, _HEAD, _CACHE = 9, 3, 64, 128

# A name, the number of layers, and for each form a function and its arguments. The invariant form is first.
_Case = tuple[str, int, list[tuple[Callable, Sequence[jax.Array]]]]


def _normal(dtype: DTypeLike, *shape: int) -> jax.Array:
    return jnp.array(np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype))


def _layers(fn: Callable) -> Callable:
    def run(x: jax.Array, stack: list) -> jax.Array:
        for arrays in stack:
            x = fn(x, *arrays)
        return x

    return jax.jit(run)


def _matmul_cases(dtype: DTypeLike) -> Iterator[_Case]:
    def dot(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
        return lax.dot_general(a, b, (((1,), (axis,)), ((), ())), preferred_element_type=jnp.float32)

    def weights_on_the_left(x: jax.Array, w: jax.Array) -> jax.Array:
        columns = lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])
        return lax.optimization_barrier(dot(w, columns, 0)).T

    def chained(fn: Callable) -> Callable:
        return _layers(lambda x, w: lax.optimization_barrier(fn(x, w).astype(dtype))[:, :_WIDTH] / 24)

    w = _normal(dtype, _GATE_AND_UP, _WIDTH)
    out_in, in_out = ([[w.reshape(shape).copy()] for _ in range(8)] for shape in (w.shape, w.shape[::-1]))
    for rows in 1, 8, 32, 256:
        x = _normal(dtype, rows, _WIDTH)
        yield (
            f"matmul, {rows} rows",
            len(out_in),
            [
                (chained(functools.partial(invariant.matmul, transpose_w=True)), (x, out_in)),
                (chained(lambda x, w: dot(x, w, 0)), (x, in_out)),
                (chained(weights_on_the_left), (x, out_in)),
            ],
        )


def _attention_cases(dtype: DTypeLike) -> Iterator[_Case]:
    def plain(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
        """Takes a cache with heads before keys, which spares it a transposition."""
        grouped = q.reshape(*q.shape[:2], _KEY_HEADS, -1, _HEAD)
        scores = jnp.einsum("btkgh,bksh->bktgs", grouped, k, preferred_element_type=jnp.float32) / 8
        visible = jnp.arange(k.shape[2]) <= positions[:, None, :, None, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)).astype(dtype)
        y = jnp.einsum("bktgs,bksh->btkgh", weights, v, preferred_element_type=jnp.float32)
        return y.reshape(q.shape).astype(dtype)

    def ours(
        q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array, **options: tuple[int, int, int]
    ) -> jax.Array:
        return invariant.attention(q, k, v, is_causal=True, query_positions=positions, **options)

    for name, batch, queries, keys, count, options in [
        ("decode, 8 x 128 keys", 8, 1, _CACHE, 8, {}),
        ("decode, 32 x 128 keys", 32, 1, _CACHE, 8, {}),
        ("prefill, 4 x 128 tokens", 4, _CACHE, _CACHE, 2, {}),
        ("prefill, 1,024 tokens", 1, 1024, 1024, 1, {}),
        ("prefill, 1,024 tokens, tile=(2, 32, 64)", 1, 1024, 1024, 1, {"tile": (2, 32, 64)}),
    ]:
        q, cache = (
            _normal(dtype, batch, queries, _HEADS, _HEAD),
            _normal(dtype, batch, keys, _KEY_HEADS, _HEAD),
        )
        positions = jnp.tile(jnp.arange(keys - queries, keys), (batch, 1))
        forms = [
            (_layers(fn), (q, [[c.copy(), c.copy(), positions] for _ in range(count)]))
            for fn, c in [(functools.partial(ours, **options), cache), (plain, cache.swapaxes(1, 2))]
        ]
        yield f"attention, {name}", count, forms


def _row_cases(dtype: DTypeLike) -> Iterator[_Case]:
    def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        return (y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-6) * scale).astype(dtype)

    def log_softmax(x: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(x.astype(jnp.float32)).astype(dtype)

    arguments = _normal(dtype, 32, _WIDTH), [[_normal(dtype, _WIDTH)]] * 8
    yield "rms_norm, 32 rows", 8, [(_layers(fn), arguments) for fn in (invariant.rms_norm, rms_norm)]
    logits = [_normal(dtype, 32, _VOCABULARY)]
    yield "log_softmax, 32 rows", 1, [(jax.jit(fn), logits) for fn in (invariant.log_softmax, log_softmax)]


def main(_: list[str]) -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; milliseconds for one layer")
    for dtype in _DTYPES.value:
        for cases in _matmul_cases, _attention_cases, _row_cases:
            for name, count, forms in cases(jnp.dtype(dtype)):
                calls = (functools.partial(fn, *arguments) for fn, arguments in forms)
                ours, *plain = np.median(seconds_in_turns(calls, _REPEATS.value), axis=0) / count * 1e3
                ratio = ours / min(plain)
                print(
                    f"{dtype:9}{name:52}invariant {ours:7.3f}  plain {min(plain):7.3f}  {ratio:.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    app.run(main)
