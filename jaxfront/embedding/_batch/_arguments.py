"""Checks the arrays that users pass, which come bare or by feature."""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront._core._types import PyTree
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE

Kind = Literal["bool", "int64", "float32"]

_NUMPY_KINDS = {"bool": "b", "int64": "iu", "float32": "iuf"}
_LEAST_UNWRAPPED = -(2**20)  # Markers such as -1 lie above it, and nearly all ids that wrapped round below.


def by_feature(tree: PyTree) -> dict[str, PyTree]:
    """A bare array belongs to the default feature."""
    return dict(tree) if isinstance(tree, Mapping) else {DEFAULT_FEATURE: tree}


def label(argument: str, feature: str) -> str:
    """What errors call one feature's part of an argument."""
    return argument if feature == DEFAULT_FEATURE else f"{argument}[{feature!r}]"


def for_features(argument: str, tree: PyTree, features: Mapping[str, object]) -> dict[str, PyTree]:
    """An optional argument that has the structure of the ids, but may leave features out."""
    given = {name: value for name, value in by_feature(tree).items() if value is not None}
    if stray := given.keys() - features.keys():
        raise InputError(f"{label(argument, stray.pop())} has no ids. Give {argument} the structure of ids.")
    return given


def host_array(value: object, name: str) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} is being traced. Call the table outside jit, and pass the batch in.")
    if is_spread(value):
        raise InputError(f"{name} is sharded over the processes. Give each its own part, as a NumPy array.")
    if np.ma.is_masked(value):
        raise InputError(f"{name} is a masked array. Give its data, and mask=~array.mask to a lookup.")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(
            f"{name} is ragged. Pad it to one shape and give mask=, or join its parts and give lengths=."
        ) from error


def integer_ids(value: object, name: str) -> np.ndarray:
    """`value` as an array whose elements int64 can hold."""
    ids = host_array(value, name)
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(
            f"{name} has type {ids.dtype}, but ids are int64 integers. Number or hash other values first: "
            "a float cannot hold every id."
        )
    if ids.size and ids.dtype.kind == "u" and int(ids.max()) >= 2**63:
        raise InputError(f"{name} holds {ids.max()}, past int64. To use all 64 bits, pass ids.view('int64').")
    return ids


def refuse_truncated(given: jax.Array, ids: np.ndarray, name: str, has_wide_ids: bool) -> None:
    """Refuses a JAX array with signs that its `ids` had 64 bits, which JAX cuts to 32 without a word."""
    if given.dtype.itemsize != 4 or jax.config.jax_enable_x64 or not ids.size:
        return
    if len(wrapped := ids[(ids < _LEAST_UNWRAPPED) | (ids >= 2**31)]):
        sign = f"it holds {wrapped[0]}"
    elif has_wide_ids:
        sign = "the table has 64-bit ids of this feature"
    else:
        return
    raise InputError(
        f"{name} is a JAX array of {given.dtype}, and {sign}, so JAX may have cut its ids to 32 bits. Keep "
        "64-bit ids in NumPy arrays all the way. If these are whole, pass numpy.asarray(ids)."
    )


def checked_array(value: object, name: str, dtype: Kind, shape: tuple[int, ...]) -> np.ndarray:
    """An array of this shape, and of a type that may stand for `dtype`."""
    array = host_array(value, name)
    kind = "f" if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype.kind
    if array.shape != shape or (array.size and kind not in _NUMPY_KINDS[dtype]):
        raise InputError(f"{name} is {array.dtype}{list(array.shape)}. Give {dtype}{list(shape)}.")
    return array
