"""Counts the FLOPs of matrix products by walking a function's jaxpr.

XLA's own `cost_analysis` counts a scan's body once, counts recomputation as work, and is per device.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.extend import core

from jaxfront._errors import InputError

# Primitives that may multiply matrices where a jaxpr does not show it.
_OPAQUE = frozenset(
    {
        *("pallas_call", "ffi_call", "pure_callback", "io_callback", "buffer_callback", "call_exported"),
        *("cholesky", "lu", "qr", "geqrf", "geqp3", "householder_product", "ormqr", "triangular_solve"),
        *("eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal", "fft"),
    }
)
_OPAQUE_NAME_PARTS = ("dot", "matmul", "attention", "hi_primitive", "hijax")
# The name under which `jax.checkpoint` traces what the backward pass computes again.
_RECOMPUTED_SCOPE = "rematted_computation"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlopCount:
    """The FLOPs of one call, over all devices. A multiply-add is two.

    Attributes:
        matmul: model FLOPs in products and convolutions: the numerator of MFU.
        hardware: the same with repeated work, which `jax.checkpoint` recomputes or `shard_map` replicates.
        uncounted: the operations whose FLOPs cannot be known and are missing from both figures.
        branches_differ: whether some `cond` has branches of unequal cost. The dearest one is counted.
    """

    matmul: int = 0
    hardware: int = 0
    uncounted: tuple[str, ...] = ()
    branches_differ: bool = False


def count_flops(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FlopCount:
    """Counts the FLOPs in the products and convolutions of `fn(*args, **kwargs)`, without running it.

    Arrays among the arguments may be `jax.ShapeDtypeStruct`s. All other leaves reach `fn` as they are.

    >>> x = jax.ShapeDtypeStruct((8, 8), "float32")
    >>> count_flops(lambda x: x @ x, x).matmul
    1024
    """
    if not callable(fn):
        raise InputError(f"fn is a {type(fn).__name__}; give the function itself, then its arguments.")
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(traced: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    return _count(jax.make_jaxpr(call)(arrays), {})


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _count(jaxpr: Any, varying_axes: Mapping[str, int]) -> FlopCount:
    """`varying_axes` are the sizes of the enclosing manual mesh axes for which JAX tracks replication."""
    counts = []
    for equation in jaxpr.eqns:
        count = _count_equation(equation, varying_axes)
        if _RECOMPUTED_SCOPE in str(equation.source_info.name_stack):
            count = dataclasses.replace(count, matmul=0)
        counts.append(count)
    return _combine(counts, sum)


def _count_equation(equation: core.JaxprEqn, varying_axes: Mapping[str, int]) -> FlopCount:
    name, params = equation.primitive.name, equation.params
    if name in _MULTIPLY_ADDS:
        flops = 2 * _MULTIPLY_ADDS[name](equation)
        varying = _aval(equation.outvars[0]).manual_axis_type.varying
        shards = math.prod(size for axis, size in varying_axes.items() if axis in varying)
        return FlopCount(matmul=flops * shards, hardware=flops * math.prod(varying_axes.values()))
    if name in _OPAQUE or any(part in name for part in _OPAQUE_NAME_PARTS):
        return FlopCount(uncounted=(name,))
    if name == "shard_map":
        axes = {axis: params["mesh"].shape[axis] for axis in params["newly_manual_axes"]}
        if params["check_vma"]:
            return _count(params["jaxpr"], {**varying_axes, **axes})
        return _repeat(_count(params["jaxpr"], varying_axes), math.prod(axes.values()))
    if name == "custom_linear_solve":
        return _count(params["jaxprs"].solve, varying_axes)
    inner = [_count(jaxpr, varying_axes) for jaxpr in core.jaxprs_in_params(params)]
    if name == "scan":
        return _repeat(inner[0], params["length"])
    if name == "cond":
        dearest = _combine(inner, max)
        differ = len({(count.matmul, count.hardware) for count in inner}) > 1
        return dataclasses.replace(dearest, branches_differ=dearest.branches_differ or differ)
    total = _combine(inner, sum)
    if len(inner) > 1 and total != FlopCount():
        # A while loop, or something else whose parts run an unknown number of times.
        return FlopCount(uncounted=tuple(sorted({name, *total.uncounted})))
    return total


def _combine(counts: list[FlopCount], reduce: Callable[[Iterable[int]], int]) -> FlopCount:
    return FlopCount(
        matmul=reduce(count.matmul for count in counts),
        hardware=reduce(count.hardware for count in counts),
        uncounted=tuple(sorted({name for count in counts for name in count.uncounted})),
        branches_differ=any(count.branches_differ for count in counts),
    )


def _repeat(count: FlopCount, times: int) -> FlopCount:
    return dataclasses.replace(count, matmul=count.matmul * times, hardware=count.hardware * times)


def _aval(variable: Any) -> Any:
    return variable.aval


def _product(equation: core.JaxprEqn) -> int:
    (contracted, _), _ = equation.params["dimension_numbers"]
    left = _aval(equation.invars[0]).shape
    return _aval(equation.outvars[0]).size * math.prod(left[axis] for axis in contracted)


def _ragged_product(equation: core.JaxprEqn) -> int:
    """Each element of the left operand meets one group of the right, along that one's free axes."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    bound = {*contracted, *batch, *numbers.rhs_group_dimensions}
    left, right = map(_aval, equation.invars[:2])
    return left.size * math.prod(size for axis, size in enumerate(right.shape) if axis not in bound)


def _convolution(equation: core.JaxprEqn) -> int:
    numbers = equation.params["dimension_numbers"]
    image, kernel, output = (
        [_aval(variable).shape[axis] for axis in axes]
        for variable, axes in zip([*equation.invars, *equation.outvars], numbers, strict=True)
    )
    # Along a spatial axis, any two of the image's, kernel's and output's indices fix the third, so the two
    # shortest bound the work. That is output x kernel for an ordinary layer, the same for both its
    # gradients, and leaves out the zeros that a transposed convolution inserts.
    taps = (math.prod(sorted(sizes)[:2]) for sizes in zip(image[2:], kernel[2:], output[2:], strict=True))
    return output[0] * output[1] * kernel[1] * math.prod(taps)


_MULTIPLY_ADDS = {
    "dot_general": _product,
    "ragged_dot_general": _ragged_product,
    "conv_general_dilated": _convolution,
}
