"""Checks the plain and the invariant ops on the default device, in a few seconds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism import invariant
from jaxfront.determinism._checks._invariance import check_batch_invariance
from jaxfront.determinism._checks._repeatability import check_repeatability
from jaxfront.determinism._checks._verdict import Verdict

# A row alone, and a batch of several tiles with a ragged end. Each size costs a compilation of every op.
_BATCH_SIZES = (1, 67)
_WIDTH = 576
_DTYPES = ("float32", "bfloat16", "float16")


class _Op(NamedTuple):
    plain: Callable[..., jax.Array]
    invariant: Callable[..., jax.Array]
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceCheck:
    """What `check_device` found.

    Attributes:
        batch_sizes: the sizes at which each op was tried.
        invariant: the verdict on each invariant op, as `invariant[dtype][op]`.
        plain: the same for their plain counterparts, which need not pass.
        repeatable: whether a product and a scatter gave the same bits in every run and compilation.
    """

    batch_sizes: tuple[int, ...]
    invariant: dict[str, dict[str, Verdict]]
    plain: dict[str, dict[str, Verdict]]
    repeatable: Verdict

    @property
    def passed(self) -> bool:
        """Whether every invariant op kept its bits, and the runs repeated."""
        verdicts = [verdict for ops in self.invariant.values() for verdict in ops.values()]
        return all(verdict.passed for verdict in [*verdicts, self.repeatable])


def check_device(dtypes: Sequence[str] = ("float32", "bfloat16")) -> DeviceCheck:
    """Checks the invariant ops and their plain counterparts on the default device, as `jaxfront doctor` does.

    It takes a few seconds for each type. The check in float32 is the sharpest, since rounding to 16 bits
    hides most differences.

    Args:
        dtypes: the names of the floating-point types to check.

    Raises:
        InputError: if `dtypes` is empty or holds another name.
    """
    if not dtypes or not set(dtypes) <= set(_DTYPES):
        raise InputError(f"dtypes is {dtypes!r}; give a list of any of {', '.join(_DTYPES)}.")
    return DeviceCheck(
        batch_sizes=_BATCH_SIZES,
        invariant={
            dtype: {name: _check_op(op.invariant, op, dtype) for name, op in _OPS.items()} for dtype in dtypes
        },
        plain={
            dtype: {name: _check_op(op.plain, op, dtype) for name, op in _OPS.items()} for dtype in dtypes
        },
        repeatable=_check_repeats(),
    )


def _check_op(fn: Callable[..., jax.Array], op: _Op, dtype: str) -> Verdict:
    random = np.random.default_rng(0)
    shapes = [*((max(_BATCH_SIZES), *shape) for shape in op.row_shapes), *op.weight_shapes]
    args = [random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes]
    axes = (0,) * len(op.row_shapes) + (None,) * len(op.weight_shapes)
    return check_batch_invariance(fn, *args, in_axes=axes, batch_sizes=_BATCH_SIZES, find_operation=False)


def _check_repeats() -> Verdict:
    random = np.random.default_rng(0)
    x = random.standard_normal((4096, 64), np.float32)
    w = random.standard_normal((64, 64), np.float32)
    segments = random.integers(8, size=len(x), dtype=np.int32)
    return check_repeatability(_sum_and_project, x, segments, w)


def _sum_and_project(x: jax.Array, segments: jax.Array, w: jax.Array) -> jax.Array:
    """Without the flags, a GPU adds the segments with atomics and picks the product's kernel by timing."""
    return jax.ops.segment_sum(x @ w, segments, 8)
