"""Checks the plain and the invariant ops on the default device, in a few seconds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront.determinism import invariant
from jaxfront.determinism._checks._invariance import check_batch_invariance
from jaxfront.determinism._checks._repeatability import check_repeatability
from jaxfront.determinism._checks._verdict import Verdict

# A row alone, and a batch of several tiles with a ragged end. Each size costs a compilation of every op.
_BATCH_SIZES = (1, 67)
_WIDTH = 576


class _Op(NamedTuple):
    plain: Callable[..., Any]
    invariant: Callable[..., Any]
    row_shapes: list[tuple[int, ...]]
    weight_shapes: list[tuple[int, ...]]


def _rms_norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def _attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):  # JAX's own fails in 16 bits under strict promotion.
        return jax.nn.dot_product_attention(q, k, v)


_OPS = {
    "matmul": _Op(jnp.matmul, invariant.matmul, [(_WIDTH,)], [(_WIDTH, 200)]),
    "rms_norm": _Op(_rms_norm, invariant.rms_norm, [(_WIDTH,)], []),
    "layer_norm": _Op(jax.nn.standardize, invariant.layer_norm, [(_WIDTH,)], []),
    "softmax": _Op(jax.nn.softmax, invariant.softmax, [(_WIDTH,)], []),
    "log_softmax": _Op(jax.nn.log_softmax, invariant.log_softmax, [(_WIDTH,)], []),
    "attention": _Op(_attention, invariant.attention, [(1, 4, 32), (40, 2, 32), (40, 2, 32)], []),
}


def check_this_hardware(dtypes: Sequence[str]) -> dict[str, Any]:
    """The verdicts, as a JSON object. `ops` repeats those of the first type, and plain ops need not pass."""
    by_dtype = {dtype: {name: _check(op, dtype) for name, op in _OPS.items()} for dtype in dtypes}
    random = np.random.default_rng(0)
    x, w = (random.standard_normal((rows, 64), np.float32) for rows in (4096, 64))
    repeatable = check_repeatability(_sum_and_project, x, random.integers(8, size=len(x), dtype=np.int32), w)
    is_invariant = all(op["invariant"]["passed"] for ops in by_dtype.values() for op in ops.values())
    return {
        "passed": is_invariant and repeatable.passed,
        "dtype": dtypes[0],
        "batch_sizes": _BATCH_SIZES,
        "ops": by_dtype[dtypes[0]],
        "ops_by_dtype": by_dtype,
        "repeatable": _as_json(repeatable),
    }


def _check(op: _Op, dtype: str) -> dict[str, Any]:
    random = np.random.default_rng(0)
    shapes = [*((max(_BATCH_SIZES), *shape) for shape in op.row_shapes), *op.weight_shapes]
    args = [random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes]
    axes = (0,) * len(op.row_shapes) + (None,) * len(op.weight_shapes)
    return {
        kind: _as_json(
            check_batch_invariance(fn, *args, in_axes=axes, batch_sizes=_BATCH_SIZES, find_operation=False)
        )
        for kind, fn in (("plain", op.plain), ("invariant", op.invariant))
    }


def _sum_and_project(x: jax.Array, segments: jax.Array, w: jax.Array) -> jax.Array:
    """Without the flags, a GPU adds the segments with atomics and picks the product's kernel by timing."""
    return jax.ops.segment_sum(x @ w, segments, 8)


def _as_json(verdict: Verdict) -> dict[str, Any]:
    return {"passed": verdict.passed, "batch_size": verdict.batch_size, "reason": verdict.reason}
