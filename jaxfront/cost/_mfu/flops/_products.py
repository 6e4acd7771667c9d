"""The work in one equation that multiplies matrices, and the type in which it is done."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxfront.cost._mfu.flops._arrays import avals
from jaxfront.cost._mfu.peaks._types import short_name

_ALGORITHM_TYPES = {
    "ANY": "fp8",
    "F8E4M3FN": "fp8",
    "F16": "float16",
    "BF16": "bfloat16",
    "TF32": "tf32",
    "F32": "float32",
    "F64": "float64",
}


class ProductWork(NamedTuple):
    multiply_adds: int
    recomputed: int = 0  # Further multiply-adds, which the model does not need.


def product_work(equation: core.JaxprEqn) -> ProductWork | None:
    """None if the equation is no product, or if its shapes do not fix its work."""
    rule = _RULES.get(equation.primitive.name.removesuffix("_wrapper"))
    return rule(equation) if rule else None


def product_type(equation: core.JaxprEqn) -> str:
    """The name of the type that is multiplied, as in `FlopCount.matmul_by_type`."""
    precision = equation.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithm):
        return short_name(jnp.dtype(precision.lhs_precision_type).name)
    if isinstance(precision, jax.lax.DotAlgorithmPreset) and (
        name := _ALGORITHM_TYPES.get(precision.name.partition("_")[0])
    ):
        return name
    first = int(equation.primitive.name in ("mma", "wgmma", "wgmma_ref"))  # After the accumulator.
    dtypes = [aval.dtype for aval in avals(equation.invars[first : first + 2])]
    # Operands of unlike types are converted to the wider one.
    widest = max(dtypes, key=lambda dtype: (jnp.issubdtype(dtype, jnp.inexact), dtype.itemsize))
    highest = jax.lax.Precision.HIGHEST in (precision if isinstance(precision, tuple) else (precision,))
    return "tf32" if widest == jnp.float32 and not highest else short_name(widest.name)


def _shapes(equation: core.JaxprEqn, count: int) -> list[tuple[int, ...]]:
    return [aval.shape for aval in avals(equation.invars[:count])]


def _product(equation: core.JaxprEqn) -> ProductWork:
    (contracted, _), _ = equation.params["dimension_numbers"]
    (left,) = _shapes(equation, 1)
    return ProductWork(avals(equation.outvars)[0].size * math.prod(left[axis] for axis in contracted))


def _scaled_product(equation: core.JaxprEqn) -> ProductWork:
    (left,) = _shapes(equation, 1)
    return ProductWork(avals(equation.outvars)[0].size * left[-1])


def _ragged_product(equation: core.JaxprEqn) -> ProductWork:
    """Each element of the left operand meets one group of the right, along that one's free axes."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    bound = {*contracted, *batch, *numbers.rhs_group_dimensions}
    left, right = _shapes(equation, 2)
    return ProductWork(
        math.prod(left) * math.prod(size for axis, size in enumerate(right) if axis not in bound)
    )


def _convolution(equation: core.JaxprEqn) -> ProductWork:
    numbers = equation.params["dimension_numbers"]
    image, kernel, output = (
        [aval.shape[axis] for axis in axes]
        for aval, axes in zip(avals([*equation.invars, *equation.outvars]), numbers, strict=True)
    )
    # Along a spatial axis, any two of the image's, kernel's and output's indices fix the third, so the two
    # shortest bound the work. That is output x kernel for an ordinary layer, the same for both its
    # gradients, and leaves out the zeros that a transposed convolution inserts.
    taps = (math.prod(sorted(sizes)[:2]) for sizes in zip(image[2:], kernel[2:], output[2:], strict=True))
    batch, features = output[:2]
    input_features = kernel[1]
    return ProductWork(batch * features * input_features * math.prod(taps))


def _fused_attention(equation: core.JaxprEqn) -> ProductWork | None:
    """Masked scores count too, as they do in unfused attention, so that fusing leaves model FLOPs alone."""
    name = equation.primitive.name
    if "fp8" not in name and avals(equation.invars)[8].size:
        return None  # A page table, whose contents decide the keys.
    query, key, value = _shapes(equation, 3)
    layout = equation.params["layout"]
    keys = key[-2] if getattr(layout, "value", layout) else key[-3]  # BNTH or BTNH.
    scores = math.prod(query[:-1]) * keys
    forward = scores * (query[-1] + value[-1])
    return ProductWork(2 * forward, recomputed=scores * query[-1]) if "bwd" in name else ProductWork(forward)


def _tensor_core_product(equation: core.JaxprEqn) -> ProductWork | None:
    """A Mosaic GPU instruction. Its operands may be views, whose transforms follow the three of them."""
    operands = avals(equation.invars)
    leaves = operands[3:]
    views = []
    for aval, name in zip(operands, ("acc", "a"), strict=False):
        if (tree := equation.params.get(f"{name}_transforms_tree")) is not None:
            for transform in tree.unflatten(leaves[: tree.num_leaves]):
                if not hasattr(transform, "transform_type"):
                    return None
                aval = transform.transform_type(aval)
            leaves = leaves[tree.num_leaves :]
        views.append(aval.shape)
    accumulator, left = views
    return ProductWork(math.prod(accumulator) * left[-1])


_RULES: dict[str, Callable[[core.JaxprEqn], ProductWork | None]] = {
    "dot_general": _product,
    "scaled_dot": _product,
    "scaled_matmul": _scaled_product,
    "ragged_dot_general": _ragged_product,
    "conv_general_dilated": _convolution,
    "dot_product_attention_fwd": _fused_attention,
    "dot_product_attention_bwd": _fused_attention,
    "dot_product_attention_fp8_fwd": _fused_attention,
    "dot_product_attention_fp8_bwd": _fused_attention,
    "mma": _tensor_core_product,
    "wgmma_ref": _tensor_core_product,
}
