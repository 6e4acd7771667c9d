"""Tracing functions whose arguments are not all arrays, and past JAX's caches."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from jaxfront._core._errors import InputError, require_function

_ARRAY = object()


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    structure: Any
    leaves: list[Any]

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return self.structure.unflatten([next(remaining) if x is _ARRAY else x for x in self.leaves])


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def take_arrays(tree: Any) -> tuple[list[Any], Skeleton]:
    """The arrays of `tree`, and the rest: flags, names and Python numbers, which need not be traced."""
    leaves, structure = jax.tree.flatten(tree)
    rest = [_ARRAY if is_array(x) else x for x in leaves]
    return [x for x in leaves if is_array(x)], Skeleton(structure, rest)


def take_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[list[Any], Callable[..., Any]]:
    """The arrays of `args` and then those of `fn`, and the call as a function of them.

    A model's weights become arguments, as they are in use: XLA may compile other code for constants.
    """
    require_function("fn", fn)
    if inspect.ismethod(fn):
        fn = jax.tree_util.Partial(fn.__func__, fn.__self__)
    arrays, skeleton = take_arrays((args, fn))
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise InputError("An argument is being traced; run the check outside jit, grad and vmap.")

    def call(*arrays: Any) -> Any:
        args, fn = skeleton.fill(arrays)
        return fn(*args)

    return arrays, call


def separate_traces(label: object) -> AbstractContextManager[Any]:
    """Within this block, jitted functions reuse only the traces that were made under the same `label`."""
    return _cache_key()(label)


@functools.cache
def _cache_key() -> Any:
    return jax.make_user_context()
