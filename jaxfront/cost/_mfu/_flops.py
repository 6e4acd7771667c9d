"""Counts the FLOPs of matrix products by walking a function's jaxpr.

XLA's own `cost_analysis` counts a scan's body once, counts recomputation as work, and is per device.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfront._core._errors import require_function
from jaxfront.cost._mfu._peaks import short_name
from jaxfront.cost._mfu._products import product_type, product_work
from jaxfront.cost._mfu._replication import Varying, axes_of, varying_axes
from jaxfront.cost._mfu._side_effects import keeping_nnx_objects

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlopCount:
    """The FLOPs of one call, over all devices. A multiply-add is two.

    Attributes:
        matmul: model FLOPs in products and convolutions: the numerator of MFU.
        hardware: the same with repeated work, which `jax.checkpoint` recomputes or `shard_map` replicates.
        uncounted: the operations whose FLOPs cannot be known and are missing from both figures.
        branches_differ: whether some `cond` has branches of unequal cost. The dearest one is counted.
        matmul_by_type: `matmul` by the name of the type that is multiplied. "float32" is float32 at the
            highest precision, and "tf32" is float32 that the device may round first, as it may by default.
        hardware_by_type: the same for `hardware`.
    """

    matmul: int = 0
    hardware: int = 0
    uncounted: tuple[str, ...] = ()
    branches_differ: bool = False
    matmul_by_type: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)
    hardware_by_type: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)


def count_flops(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FlopCount:
    """Counts the FLOPs in the products and convolutions of `fn(*args, **kwargs)`, without running it.

    Arrays among the arguments may be `jax.ShapeDtypeStruct`s. All other leaves reach `fn` as they are.

    >>> x = jax.ShapeDtypeStruct((8, 8), "float32")
    >>> count_flops(lambda x: x @ x, x).matmul
    1024
    """
    require_function("fn", fn)
    leaves, structure = jax.tree.flatten((args, kwargs))
    with keeping_nnx_objects(fn):
        return count_call(fn, structure, leaves, [i for i, leaf in enumerate(leaves) if is_array(leaf)])


def count_call(
    fn: Callable[..., Any], structure: Any, leaves: list[Any], traced: Collection[int]
) -> FlopCount:
    """Counts a call on flattened `(args, kwargs)`, of which the leaves at the places `traced` are traced."""

    def call(tracers: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(structure, [tracers.get(i, leaf) for i, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    return count_jaxpr(jax.make_jaxpr(call)({i: leaves[i] for i in traced}))


def count_jaxpr(jaxpr: Any) -> FlopCount:
    return _count(jaxpr, _Manual({}, Varying(set)))


def count_device_kernels(jaxpr: Any) -> FlopCount:
    """What one device multiplies in compiled Pallas kernels. XLA cannot split one: it runs as traced."""
    counts = []
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in _KERNELS:
            counts += [] if params.get("interpret") else [_count_kernel(equation)]
        elif inner := [count_device_kernels(body) for body in core.jaxprs_in_params(params)]:
            once = _dearest(inner) if name == "cond" else _add(inner)
            counts.append(_repeat(once, params["length"] if name == "scan" else 1))
    return _add(counts)


def is_array(leaf: object) -> bool:
    """Whether JAX can trace it. A batch may also hold NumPy arrays of text, dates or objects."""
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "OSTUMm":
        return False
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


class _Manual(NamedTuple):
    """The mesh axes of the enclosing `shard_map`s, and along which of them each variable differs."""

    sizes: Mapping[str, int]
    varying: Varying


def _count(jaxpr: Any, manual: _Manual) -> FlopCount:
    counts = []
    for equation in jaxpr.eqns:
        count = _count_equation(equation, manual)
        if count.matmul and _RECOMPUTED_SCOPE in str(equation.source_info.name_stack):
            count = _scale(count, 0, 1)
        counts.append(count)
    return _add(counts)


def _count_equation(equation: Any, manual: _Manual) -> FlopCount:
    name, params = equation.primitive.name, equation.params
    if (product := product_work(equation)) is not None:
        dtype = product_type(equation)
        count = _of({dtype: 2 * product.multiply_adds}, {dtype: 2 * sum(product)})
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
        return _count(params["jaxpr"], _Manual({**manual.sizes, **axes}, varying))
    if name == "custom_linear_solve":
        return _count(params["jaxprs"].solve, manual)
    inner = [_count(jaxpr, manual) for jaxpr in core.jaxprs_in_params(params)]
    if name == "scan":
        return _repeat(inner[0], params["length"])
    if name == "cond":
        return _dearest(inner)
    if len(inner) > 1 or name in _LOOPS_OF_UNKNOWN_LENGTH:
        return _unknown_multiple(_add(inner), name)
    return inner[0] if inner else FlopCount()


def _expand(equation: Any) -> Any:
    """What a high-level primitive, such as `searchsorted`'s, stands for."""
    try:
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
        return jax.make_jaxpr(lambda *args: equation.primitive.to_lojax(*args, **equation.params))(*shapes)
    except Exception:  # It may need a mesh axis, or take more than arrays. It is then named as uncounted.
        return None


def _count_kernel(equation: Any) -> FlopCount:
    """A Pallas kernel on one device: its author's estimate, or else its body times the instances of it."""
    name, params = equation.primitive.name, equation.params
    if name == "pallas_call":
        programs = [(params["jaxpr"], params["grid_mapping"].grid)]
    elif name == "core_map":
        programs = [(params["jaxpr"], params["mesh"].shape.values())]
    else:
        programs = [(j, m.shape.values()) for j, m in zip(params["jaxprs"], params["meshes"], strict=True)]
    counts = []
    for jaxpr, grid in programs:
        body = count_jaxpr(jaxpr)
        # Where a mesh's threads take different branches, the dearest times their number is far too much.
        known = all(isinstance(size, int) for size in grid)
        known &= name == "pallas_call" or not body.branches_differ
        counts.append(_repeat(body, math.prod(grid)) if known else _unknown_multiple(body, name))
    total = _add(counts)
    if (estimate := params.get("cost_estimate")) is not None and estimate.flops > 0:
        flops = {_kernel_type(equation, [jaxpr for jaxpr, _ in programs]): estimate.flops}
        return _of(flops, flops)
    return _naming(total, name) if total.uncounted else total


def _kernel_type(equation: Any, bodies: list[Any]) -> str:
    """The type of the kernel's largest product or, if it shows none, of its largest operand."""
    largest: tuple[int, str] | None = None
    while bodies:
        for inner in bodies.pop().eqns:
            bodies += core.jaxprs_in_params(inner.params)
            if (product := product_work(inner)) is not None:
                largest = max(largest or (0, ""), (product.multiply_adds, product_type(inner)))
    if largest:
        return largest[1]
    avals = [variable.aval for variable in (*equation.invars, *equation.outvars) if is_array(variable.aval)]
    dtype = max(avals, key=lambda aval: math.prod(aval.shape)).dtype if avals else jnp.dtype("float32")
    return "tf32" if dtype == jnp.float32 else short_name(dtype.name)


def _on_all_devices(count: FlopCount, equation: Any, manual: _Manual) -> FlopCount:
    """From one device's share. Along an axis on which nothing varies, the devices repeat each other."""
    varying = axes_of((*equation.invars, *equation.outvars), manual.varying)
    shards = math.prod(size for axis, size in manual.sizes.items() if axis in varying)
    return _scale(count, shards, math.prod(manual.sizes.values()))


def _of(model: Mapping[str, int], hardware: Mapping[str, int], like: Iterable[FlopCount] = ()) -> FlopCount:
    """A count of these FLOPs by type, with the caveats of the counts `like`."""
    like = list(like)
    return FlopCount(
        matmul=sum(model.values()),
        hardware=sum(hardware.values()),
        uncounted=tuple(sorted({name for count in like for name in count.uncounted})),
        branches_differ=any(count.branches_differ for count in like),
        matmul_by_type={name: flops for name, flops in sorted(model.items()) if flops},
        hardware_by_type={name: flops for name, flops in sorted(hardware.items()) if flops},
    )


def _add(counts: list[FlopCount]) -> FlopCount:
    model, hardware = Counter[str](), Counter[str]()
    for count in counts:
        model.update(count.matmul_by_type)
        hardware.update(count.hardware_by_type)
    return _of(model, hardware, counts)


def _dearest(branches: list[FlopCount]) -> FlopCount:
    model = max(branches, key=lambda count: count.matmul).matmul_by_type
    hardware = max(branches, key=lambda count: count.hardware).hardware_by_type
    differ = len({(count.matmul, count.hardware) for count in branches}) > 1
    return _of(model, hardware, [*branches, FlopCount(branches_differ=differ)])


def _scale(count: FlopCount, model: int, hardware: int) -> FlopCount:
    return _of(
        {name: flops * model for name, flops in count.matmul_by_type.items()},
        {name: flops * hardware for name, flops in count.hardware_by_type.items()},
        [count],
    )


def _repeat(count: FlopCount, times: int) -> FlopCount:
    return _scale(count, times, times)


def _naming(count: FlopCount, name: str) -> FlopCount:
    return _add([count, FlopCount(uncounted=(name,))])


def _unknown_multiple(count: FlopCount, name: str) -> FlopCount:
    """What `count` comes to when `name` runs it an unknown number of times."""
    return count if count == FlopCount() else _naming(FlopCount(uncounted=count.uncounted), name)
