"""Traces a call of a user's function, and counts its FLOPs."""

from collections.abc import Callable, Collection, Sequence

import jax
from jax.tree_util import PyTreeDef

from jaxfront._core._errors import require_function
from jaxfront.cost._mfu.flops._arrays import is_array
from jaxfront.cost._mfu.flops._count import FlopCount
from jaxfront.cost._mfu.flops._jaxpr import count_jaxpr
from jaxfront.cost._mfu.flops._user_state import restoring_nnx_objects


def count_flops(fn: Callable[..., object], /, *args: object, **kwargs: object) -> FlopCount:
    """Counts the FLOPs of `fn(*args, **kwargs)` over all devices, without compiling or running it.

    As is usual for MFU, only products and convolutions count:

    - `dot_general`, `ragged_dot` and block-scaled products count exactly.
    - A convolution is output x kernel, without the zeros that a transposed convolution inserts.
    - cuDNN's fused attention counts as unfused attention does, masked scores included.
    - `jit`, `vmap`, `custom_jvp` and `custom_vjp` count what they hold.
    - `scan`, and `fori_loop` with fixed bounds, count their body times their length.
    - `cond`, `switch` and `pl.when` count their dearest branch.
    - What `jax.checkpoint` or cuDNN attention's backward pass recomputes is in `hardware` only.
    - `shard_map` counts its body times the devices. Replicas are in `hardware` only.
    - A Pallas kernel counts the `flops` of its `CostEstimate`, or else its body's products times its grid and
      threads. What it recomputes inside counts as model FLOPs.

    `uncounted` names a `while_loop` that holds products, callbacks, FFI calls, paged attention,
    factorisations, FFTs, sparse products, and another library's primitive whose name suggests a product. It
    also names a kernel that needs a `CostEstimate`: one whose grid or loops depend on data, whose threads
    take different branches, or that uses `tcgen05_mma` or a TPU pipeline.

    The count is of the program as written, even where the compiler later drops an unused product or turns a
    quantise-dequantise pattern into fp8. The experimental `jax_remat3` and `jax_custom_vjp3` are not tested.

    Args:
        fn: A function that `jax.jit` could trace.
        *args: Its arguments. Arrays may be `jax.ShapeDtypeStruct` objects of any size. All other leaves reach
            `fn` as they are.
        **kwargs: Likewise its keyword arguments.

    Example:
        >>> import jax
        >>> from jaxfront import cost
        >>> cost.count_flops(lambda x: x @ x, jax.ShapeDtypeStruct((8, 8), "float32")).matmul
        1024
    """
    require_function("fn", fn)
    leaves, structure = jax.tree.flatten((args, kwargs))
    with restoring_nnx_objects(fn):
        return count_call(fn, structure, leaves, [i for i, leaf in enumerate(leaves) if is_array(leaf)])


def count_call(
    fn: Callable[..., object], structure: PyTreeDef, leaves: Sequence[object], traced: Collection[int]
) -> FlopCount:
    """Counts a call on flattened `(args, kwargs)`, of which the leaves at the indices `traced` are traced."""

    def call(tracers: dict[int, jax.Array]) -> None:
        args, kwargs = jax.tree.unflatten(structure, [tracers.get(i, leaf) for i, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    return count_jaxpr(jax.make_jaxpr(call)({i: leaves[i] for i in traced}).jaxpr)
