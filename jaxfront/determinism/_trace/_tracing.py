"""Tracing functions whose arguments are not all arrays, and past JAX's caches."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import jax
import numpy as np

from jaxfront._core._errors import InputError, require_function
from jaxfront._core._types import PyTree
from jaxfront.determinism._types import Array, Function

# Takes the place of an array among a skeleton's leaves.
_ARRAY = object()


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    structure: jax.tree_util.PyTreeDef
    leaves: list[object]

    def fill(self, arrays: Sequence[Array]) -> PyTree:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            self.structure, [next(remaining) if x is _ARRAY else x for x in self.leaves]
        )


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def split_arrays(tree: PyTree) -> tuple[list[Array], Skeleton]:
    """The arrays of `tree`, and the rest: flags, names and Python numbers, which need not be traced."""
    leaves, structure = jax.tree.flatten(tree)
    rest = [_ARRAY if is_array(x) else x for x in leaves]
    return [x for x in leaves if is_array(x)], Skeleton(structure, rest)


def flatten_call(fn: Function, args: tuple[PyTree, ...]) -> tuple[list[Array], Function]:
    """The arrays of `args` and then those of `fn`, and the call as a function of them.

    A model's weights become arguments, as they are in use: XLA may compile other code for constants.
    """
    require_function("fn", fn)
    if inspect.ismethod(fn):
        fn = jax.tree_util.Partial(fn.__func__, fn.__self__)
    arrays, skeleton = split_arrays((args, fn))
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise InputError("An argument is being traced; run the check outside jit, grad and vmap.")

    def call(*arrays: Array) -> PyTree:
        args, fn = skeleton.fill(arrays)
        return fn(*args)

    return arrays, call


def separate_traces(label: str) -> AbstractContextManager[object]:
    """Within this block, jitted functions reuse only the traces that were made under the same `label`."""
    return _cache_key()(label)


@functools.cache
def _cache_key() -> Callable[[str], AbstractContextManager[object]]:
    return jax.make_user_context()
