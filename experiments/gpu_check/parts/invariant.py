"""The invariant ops against float64 and in other batches, and what else a run needs to repeat."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from experiments.gpu_check.report import Report, require, require_close, require_same_bits
from experiments.gpu_check.workloads import normal
from jaxfront import determinism
from jaxfront.determinism import invariant


class _Arithmetic(NamedTuple):
    dtype: str
    precision: str
    tolerance: float


_ARITHMETICS = {
    "float32": _Arithmetic("float32", "highest", 1e-5),
    "TF32": _Arithmetic("float32", "default", 5e-3),
    "bfloat16": _Arithmetic("bfloat16", "default", 2e-2),
}


class _Op(NamedTuple):
    """The arguments are a batch of each of `row_shapes`, and then one of each of `weight_shapes`."""

    function: Callable[..., jax.Array]
    in_float64: Callable[..., np.ndarray]
    row_shapes: list[tuple[int, ...]]
    weight_shapes: list[tuple[int, ...]]


def _rms_norm(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)


def _softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _attention(query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
    scores = np.einsum("btnh,bsnh->bnts", query, key) / np.sqrt(query.shape[-1])
    return np.einsum("bnts,bsnh->btnh", _softmax(scores), value)


def _ops(width: int, keys: int) -> dict[str, _Op]:
    row, cache = (width,), (keys, 4, 32)
    return {
        "matmul": _Op(invariant.matmul, np.matmul, [row], [(width, 200)]),
        "attention": _Op(invariant.attention, _attention, [(1, 4, 32), cache, cache], []),
        "rms_norm": _Op(invariant.rms_norm, _rms_norm, [row], []),
        "layer_norm": _Op(
            invariant.layer_norm, lambda x: _rms_norm(x - x.mean(-1, keepdims=True)), [row], []
        ),
        "softmax": _Op(invariant.softmax, _softmax, [row], []),
        "log_softmax": _Op(invariant.log_softmax, lambda x: np.log(_softmax(x)), [row], []),
    }


def _check_op(op: _Op, arithmetic: _Arithmetic, batch: int) -> float:
    """Returns the error against float64."""
    shapes = [*((batch, *shape) for shape in op.row_shapes), *op.weight_shapes]
    dtype = jnp.dtype(arithmetic.dtype)
    arguments = [normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]
    rows, weights = arguments[: len(op.row_shapes)], arguments[len(op.row_shapes) :]
    function = jax.jit(op.function)

    def of_rows(picked: slice) -> np.ndarray:
        with jax.default_matmul_precision(arithmetic.precision):
            return np.asarray(function(*(array[picked] for array in rows), *weights))

    whole = of_rows(slice(None))
    alone = np.concatenate([of_rows(slice(row, row + 1)) for row in range(batch)])
    require_same_bits("each row alone", alone, whole)
    require_same_bits("the batch reversed", of_rows(slice(None, None, -1))[::-1], whole)
    expected = op.in_float64(*(array.astype(np.float64) for array in arguments))
    return require_close("against float64", whole, expected, arithmetic.tolerance)


def _check_decoding(tokens: int) -> None:
    query, key, value = (normal(1, tokens, 4, 32, seed=seed) for seed in range(3))
    attend = jax.jit(functools.partial(invariant.attention, is_causal=True))

    def at(positions: np.ndarray) -> Any:
        return attend(query[:, positions], key, value, query_positions=positions[None])

    positions = np.arange(tokens, dtype=np.int32)
    decoded = np.concatenate([at(position) for position in positions[:, None]], 1)
    require_same_bits("a token at a time", decoded, at(positions))


def _check_repeating(rows: int) -> None:
    """Without the commands' flags, a GPU adds segments with atomics and picks products by timing them."""
    segments = np.random.default_rng(0).integers(8, size=rows, dtype=np.int32)
    verdict = determinism.check_repeatability(
        lambda x, w, segments: jax.ops.segment_sum(x @ w, segments, 8),
        normal(rows, 64),
        normal(64, 64),
        segments,
        find_operation=False,
    )
    require(verdict, str(verdict))


def main(report: Report) -> None:
    batch, width, keys = report.size((67, 4096, 200), toy=(3, 8, 4))
    for kind in report.size(list(_ARITHMETICS), toy=["float32"]):
        for name, op in _ops(width, keys).items():
            with report.check(f"{name} in {kind} is right, and the same in any batch"):
                report.note(**{f"error of {name} in {kind}": _check_op(op, _ARITHMETICS[kind], batch)})
    with report.check("attention gives the same bits in prefill and decode"):
        _check_decoding(keys)
    with report.check("a scatter and a product repeat over runs and compilations"):
        _check_repeating(report.size(4096, toy=16))
    with report.check("a digest on the device is the host's"):
        x = normal(batch, width)
        require_same_bits("the digest", jax.jit(determinism.digest)(x), determinism.digest(x))
