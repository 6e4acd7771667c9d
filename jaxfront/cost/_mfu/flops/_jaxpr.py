"""Adds up the FLOPs of a jaxpr, through its calls, loops, branches, `shard_map`s and Pallas kernels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxfront.cost._mfu.flops._arrays import avals, is_array
from jaxfront.cost._mfu.flops._count import (
    FlopCount,
    add,
    dearest,
    from_types,
    repeat,
    scale,
    unknown_multiple,
    with_uncounted,
)
from jaxfront.cost._mfu.flops._products import product_type, product_work
from jaxfront.cost._mfu.flops._replication import Varying, axes_of, varying_axes
from jaxfront.cost._mfu.peaks._types import short_name

# Primitives that may multiply matrices where a jaxpr does not show it.
_OPAQUE = frozenset(
    {
        *("pure_callback", "io_callback", "buffer_callback", "call_exported", "call_tf"),
        *("cholesky", "lu", "qr", "geqrf", "geqp3", "householder_product", "ormqr", "triangular_solve"),
        *("eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal", "fft", "spsolve"),
        *("mosaic_gpu_p", "inline_mgpu", "conv", "mma", "wgmma", "wgmma_ref", "tcgen05_mma"),
    }
)
_OPAQUE_NAME_PARTS = (
    *("dot", "matmul", "matmat", "matvec", "gemm", "attention", "attn"),
    *("ffi_call", "_ffi", "custom_call", "kernel_call", "hi_primitive", "hijax"),
)
_KERNELS = ("pallas_call", "core_map", "mpmd_map")
_LOOPS_OF_UNKNOWN_LENGTH = ("while", "emit_pipeline", "parallel_loop")
# The name under which `jax.checkpoint` traces what the backward pass computes again.
_RECOMPUTED_SCOPE = "rematted_computation"


def count_jaxpr(jaxpr: core.Jaxpr) -> FlopCount:
    """Over all devices."""
    return _count(jaxpr, _ManualAxes({}, Varying(set)))


def count_device_kernels(jaxpr: core.Jaxpr) -> FlopCount:
    """What one device multiplies in compiled Pallas kernels. XLA cannot split one: it runs as traced."""
    counts = []
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        if name in _KERNELS:
            counts += [] if params.get("interpret") else [_count_kernel(equation)]
        elif inner := [count_device_kernels(body) for body in core.jaxprs_in_params(params)]:
            once = dearest(inner) if name == "cond" else add(inner)
            counts.append(repeat(once, params["length"] if name == "scan" else 1))
    return add(counts)


class _ManualAxes(NamedTuple):
    """The mesh axes of the enclosing `shard_map`s, and along which of them each variable differs."""

    sizes: Mapping[str, int]
    varying: Varying


def _count(jaxpr: core.Jaxpr, manual: _ManualAxes) -> FlopCount:
    counts = []
    for equation in jaxpr.eqns:
        count = _count_equation(equation, manual)
        if count.matmul and _RECOMPUTED_SCOPE in str(equation.source_info.name_stack):
            count = scale(count, model=0, hardware=1)
        counts.append(count)
    return add(counts)


def _count_equation(equation: core.JaxprEqn, manual: _ManualAxes) -> FlopCount:
    name = equation.primitive.name
    params = equation.params
    if (product := product_work(equation)) is not None:
        dtype = product_type(equation)
        count = from_types({dtype: 2 * product.multiply_adds}, {dtype: 2 * sum(product)})
        return _on_all_devices(count, equation, manual)
    if name in _KERNELS:
        return _on_all_devices(_count_kernel(equation), equation, manual)
    if name == "call_hi_primitive" and (expanded := _expand(equation)) is not None:
        return _on_all_devices(count_jaxpr(expanded), equation, manual)
    if name in _OPAQUE or any(part in name for part in _OPAQUE_NAME_PARTS):
        return FlopCount(uncounted=(name,))
    if name == "shard_map":
        axes = {axis: params["mesh"].shape[axis] for axis in params["newly_manual_axes"]}
        varying = varying_axes(equation, manual.varying)
        return _count(params["jaxpr"], _ManualAxes({**manual.sizes, **axes}, varying))
    if name == "custom_linear_solve":
        return _count(params["jaxprs"].solve, manual)
    inner = [_count(jaxpr, manual) for jaxpr in core.jaxprs_in_params(params)]
    if name == "scan":
        return repeat(inner[0], params["length"])
    if name == "cond":
        return dearest(inner)
    if len(inner) > 1 or name in _LOOPS_OF_UNKNOWN_LENGTH:
        return unknown_multiple(add(inner), name)
    return inner[0] if inner else FlopCount()


def _expand(equation: core.JaxprEqn) -> core.Jaxpr | None:
    """What a high-level primitive, such as `searchsorted`'s, stands for."""
    try:
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals(equation.invars)]
        expand = jax.make_jaxpr(lambda *args: equation.primitive.to_lojax(*args, **equation.params))
        return expand(*shapes).jaxpr
    except Exception:  # It may need a mesh axis, or take more than arrays. It is then named as uncounted.
        return None


def _count_kernel(equation: core.JaxprEqn) -> FlopCount:
    """A Pallas kernel on one device: its author's estimate, or else its body times the instances of it."""
    name = equation.primitive.name
    params = equation.params
    if name == "pallas_call":
        programs = [(params["jaxpr"], params["grid_mapping"].grid)]
    elif name == "core_map":
        programs = [(params["jaxpr"], params["mesh"].shape.values())]
    else:
        grids = [mesh.shape.values() for mesh in params["meshes"]]
        programs = list(zip(params["jaxprs"], grids, strict=True))
    counts = []
    for jaxpr, grid in programs:
        body = count_jaxpr(jaxpr)
        # Where a mesh's threads take different branches, the dearest times their number is far too much.
        known = all(isinstance(size, int) for size in grid)
        known &= name == "pallas_call" or not body.branches_differ
        counts.append(repeat(body, math.prod(grid)) if known else unknown_multiple(body, name))
    total = add(counts)
    if (estimate := params.get("cost_estimate")) is not None and estimate.flops > 0:
        flops = {_kernel_type(equation, [jaxpr for jaxpr, _ in programs]): estimate.flops}
        return from_types(flops, flops)
    return with_uncounted(total, name) if total.uncounted else total


def _kernel_type(equation: core.JaxprEqn, bodies: list[core.Jaxpr]) -> str:
    """The type of the kernel's largest product or, if it shows none, of its largest operand."""
    largest: tuple[int, str] | None = None
    while bodies:
        for inner in bodies.pop().eqns:
            bodies += core.jaxprs_in_params(inner.params)
            if (product := product_work(inner)) is not None:
                largest = max(largest or (0, ""), (product.multiply_adds, product_type(inner)))
    if largest:
        return largest[1]
    arrays = [aval for aval in avals([*equation.invars, *equation.outvars]) if is_array(aval)]
    dtype = max(arrays, key=lambda aval: math.prod(aval.shape)).dtype if arrays else jnp.dtype("float32")
    return "tf32" if dtype == jnp.float32 else short_name(dtype.name)


def _on_all_devices(count: FlopCount, equation: core.JaxprEqn, manual: _ManualAxes) -> FlopCount:
    """From one device's share. Along an axis on which nothing varies, the devices repeat each other."""
    varying = axes_of((*equation.invars, *equation.outvars), manual.varying)
    shards = math.prod(size for axis, size in manual.sizes.items() if axis in varying)
    return scale(count, model=shards, hardware=math.prod(manual.sizes.values()))
