"""Starts the cache's kernels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxfront._core._errors import InputError
from jaxfront.pallas._mosaic import Ref, interpret_params, pl, plgpu
from jaxfront.pallas.cache._lanes import KEYS, InterpretedMemory, Memory
from jaxfront.pallas.cache._layout import KEY_WORDS, PLANES, WAYS, Tick

_MOST_BUCKETS = 2**31 // WAYS


def check_arguments(directory: jax.Array, keys: jax.Array, words: jax.Array) -> None:
    """A kernel would read past the end of an array of any other shape or type."""
    arrays = directory, keys, words
    shapes = (PLANES, *directory.shape[1:2], WAYS), (*words.shape, KEY_WORDS), (words.size,)
    if any(
        array.shape != shape or array.dtype != jnp.uint32 for array, shape in zip(arrays, shapes, strict=True)
    ):
        given = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
        raise InputError(
            f"The cache's kernels take uint32 arrays of [{PLANES}, buckets, {WAYS}], [n, {KEY_WORDS}] and "
            f"[n], not {given}."
        )
    if not 0 < directory.shape[1] <= _MOST_BUCKETS:
        raise InputError(
            f"Slots are int32, so a cache has 1 to {_MOST_BUCKETS:,} buckets, not {directory.shape[1]:,}."
        )


def launch(
    body: Callable[..., None],
    tick: Tick,
    operands: tuple[object, ...],
    *,
    name: str,
    groups: int,
    out_type: jax.ShapeDtypeStruct | tuple[()] = (),
    interpret: bool,
) -> jax.Array:
    """Runs `body(memory, tick, *operands, *outputs)` on enough blocks for `groups` groups of lanes.

    An operand may be a tuple of arrays. The body gets a ref in the place of each array.
    """
    arrays, structure = jax.tree.flatten(operands)

    def kernel(stamp: Ref, now: Ref, *refs: Ref) -> None:
        memory = InterpretedMemory() if interpret else Memory()
        inputs, outputs = refs[: len(arrays)], refs[len(arrays) :]
        body(memory, Tick(stamp[0], now[0]), *jax.tree.unflatten(structure, inputs), *outputs)

    return plgpu.kernel(
        kernel,
        out_type=out_type,
        grid=(pl.cdiv(groups, KEYS),),
        grid_names=("block",),
        kernel_name=name,
        interpret=interpret_params(interpret),
    )(*(jnp.asarray(word, jnp.uint32).reshape(1) for word in tick), *arrays)
