"""Tells arrays from other leaves, and gives the shapes of a jaxpr's variables."""

from collections.abc import Iterable
from typing import Protocol, TypeGuard, cast

import jax
import numpy as np
from jax.extend import core

Variable = core.Var | core.Literal


class Shaped(Protocol):
    """An array, or what stands for one."""

    shape: tuple[int, ...]
    dtype: np.dtype


def is_array(leaf: object) -> TypeGuard[Shaped]:
    """Whether JAX can trace it. A batch may also hold NumPy arrays of text, dates or objects."""
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "OSTUMm":
        return False
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def avals(variables: Iterable[Variable]) -> list[jax.core.ShapedArray]:
    """The abstract values of variables that hold arrays, or references to arrays."""
    return [cast(jax.core.ShapedArray, variable.aval) for variable in variables]
