"""Checks the arguments of a call that takes ids, and copies them into keys."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront.embedding._batch._bags import Bags
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE, Features, ids_of, is_wide, padded_size
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS

_LEAST_UNWRAPPED = -(2**20)  # Markers such as -1 lie above it, and nearly all ids that wrapped round below.


def by_feature(tree: Any) -> dict[str, Any]:
    """A bare array belongs to the default feature."""
    return dict(tree) if isinstance(tree, Mapping) else {DEFAULT_FEATURE: tree}


def label(argument: str, feature: str) -> str:
    return argument if feature == DEFAULT_FEATURE else f"{argument}[{feature!r}]"


def for_features(argument: str, tree: Any, features: Mapping[str, Any]) -> dict[str, Any]:
    """An optional argument that has the structure of the ids, but may leave features out."""
    given = {name: value for name, value in by_feature(tree).items() if value is not None}
    if stray := given.keys() - features.keys():
        raise InputError(f"{label(argument, stray.pop())} has no ids. Give {argument} the structure of ids.")
    return given


def _host_array(value: Any, name: str) -> np.ndarray:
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


def integer_ids(value: Any, name: str) -> np.ndarray:
    """`value` as an array whose elements int64 can hold."""
    ids = _host_array(value, name)
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(
            f"{name} has type {ids.dtype}, but ids are int64 integers. Number or hash other values first: "
            "a float cannot hold every id."
        )
    if ids.size and ids.dtype.kind == "u" and int(ids.max()) >= 2**63:
        raise InputError(f"{name} holds {ids.max()}, past int64. To use all 64 bits, pass ids.view('int64').")
    return ids


def _refuse_truncated(given: jax.Array, ids: np.ndarray, name: str, has_wide_ids: bool) -> None:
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


def _checked(value: Any, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """An array of this shape, and of a type that may stand for `dtype`."""
    array = _host_array(value, name)
    kind = "f" if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype.kind
    if array.shape != shape or (
        array.size and kind not in {"bool": "b", "int64": "iu", "float32": "iuf"}[dtype]
    ):
        raise InputError(f"{name} is {array.dtype}{list(array.shape)}. Give {dtype}{list(shape)}.")
    return array


def _ragged(lengths: Any, ids: np.ndarray, mask: np.ndarray | None, name: str) -> Bags:
    lengths = _checked(lengths, name, "int64", _host_array(lengths, name).shape).astype(np.int64)
    if ids.ndim != 1:
        raise InputError(f"{name} is given for ids of shape {ids.shape}. Give the bags' ids in one row.")
    if (lengths < 0).any():
        raise InputError(f"{name} holds {lengths.min()}. Give each bag's number of ids.")
    total = sum(lengths.ravel().tolist())
    if total > len(ids) or (total < len(ids) and (mask is None or mask[total:].any())):
        raise InputError(
            f"{name} adds up to {total:,}, but there are {len(ids):,} ids. Put each id in a bag, or mask it."
        )
    numbers = np.full(padded_size(0, len(ids)), lengths.size, np.int32)
    numbers[:total] = np.repeat(np.arange(lengths.size), lengths.ravel())
    return Bags(lengths=lengths.astype(np.int32), numbers=numbers)


@dataclasses.dataclass(frozen=True)
class Request:
    """A copy of the user's ids as keys, one for each id, with tag 0 where masked."""

    keys: np.ndarray
    shapes: dict[str, tuple[int, ...]]
    """The features' shapes, in the order of their names, which is that of `keys`. Ragged ones are padded."""
    bags: dict[str, Bags]
    is_bare: bool
    wide: frozenset[str] = frozenset()
    """The features with their first id that 32 bits cannot hold."""

    @classmethod
    def of(
        cls, features: Features, ids: Any, mask: Any = None, lengths: Any = None, weights: Any = None
    ) -> Self:
        given = by_feature(ids)
        tags = {name: features.tag(name) for name in given}
        arrays = {
            name: integer_ids(given[name], label("ids", name)).astype(np.int64, copy=False)
            for name in sorted(given)
        }
        masks = {
            name: _checked(value, label("mask", name), "bool", arrays[name].shape).astype(bool, copy=False)
            for name, value in for_features("mask", mask, given).items()
        }
        bags = {
            name: _ragged(value, arrays[name], masks.get(name), label("lengths", name))
            for name, value in for_features("lengths", lengths, given).items()
        }
        shapes = {
            name: (bags[name].numbers if name in bags else array).shape for name, array in arrays.items()
        }
        for name, value in for_features("weights", weights, given).items():
            padded = np.zeros(shapes[name], np.float32)
            value = _checked(value, label("weights", name), "float32", arrays[name].shape)
            padded.reshape(-1)[: value.size] = value.ravel()
            bags[name] = bags.get(name, Bags())._replace(weights=padded)

        for name, array in arrays.items():
            if isinstance(given[name], jax.Array):
                used = array[masks[name]] if name in masks else array
                _refuse_truncated(given[name], used, label("ids", name), name in features.wide)

        keys, start = np.zeros((sum(map(math.prod, shapes.values())), KEY_WORDS), np.uint32), 0
        for name, array in arrays.items():
            part = keys[start : start + array.size]
            ids_of(part)[:] = array.ravel()
            part[:, FEATURE] = masks[name].ravel() * np.uint32(tags[name]) if name in masks else tags[name]
            start += math.prod(shapes[name])
        # One pass over the ids' high words settles it for most tables.
        unsure = names if (names := arrays.keys() - features.wide) and keys[:, 1].any() else ()
        wide = frozenset(name for name in unsure if (is_wide(arrays[name]) & masks.get(name, True)).any())
        return cls(keys, shapes, bags, not isinstance(ids, Mapping), wide)

    @property
    def features(self) -> list[str]:
        """Those that have any ids."""
        return [name for name, shape in self.shapes.items() if all(shape)]

    def parts(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Splits values, one for each key, by feature, and gives them the shapes of the ids."""
        parts, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            parts[name], start = values[start:stop].reshape(shape + values.shape[1:]), stop
        return parts

    def mirror(self, values: np.ndarray) -> Any:
        """Gives values, one for each key, the structure and the shapes of the ids."""
        parts = self.parts(values)
        return parts[DEFAULT_FEATURE] if self.is_bare else parts

    def flatten(self, argument: str, values: Any, dtype: str, each: tuple[int, ...] = ()) -> np.ndarray:
        """The reverse of `mirror`, for an argument that gives each id a value of shape `each`.

        One feature's values are not copied, and keep their type.
        """
        given = by_feature(values)
        if given.keys() != self.shapes.keys():
            raise InputError(
                f"{argument} has the features {list(given)} and the ids {list(self.shapes)}. "
                "Give both one structure."
            )
        parts = [
            _checked(given[name], label(argument, name), dtype, shape + each).reshape(-1, *each)
            for name, shape in self.shapes.items()
        ]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, *each), dtype), *parts], dtype=dtype, casting="unsafe")
