"""The ids of one call, checked and copied into keys."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.embedding._batch._arguments import (
    Kind,
    by_feature,
    checked_array,
    for_features,
    host_array,
    integer_ids,
    label,
    refuse_truncated,
)
from jaxfront.embedding._batch._bags import Bags
from jaxfront.embedding._batch._distinct import padded_size
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE, Features, ids_of, is_wide
from jaxfront.embedding._types import PerFeature
from jaxfront.pallas.cache._layout import FEATURE, HIGH, KEY_WORDS

_Arrays = Mapping[str, np.ndarray]
_Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Query:
    """A copy of the user's ids as keys, one for each id, with tag 0 where masked.

    Attributes:
        shapes: The features' shapes, in the order of their names, which is that of `keys`. Ragged ones are
            padded.
        bags: For the features that have lengths or weights.
        is_bare: Whether the ids were one array, and no dictionary.
        wide: The features with their first id that 32 bits cannot hold.
    """

    keys: np.ndarray
    shapes: _Shapes
    bags: dict[str, Bags]
    is_bare: bool
    wide: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        features: Features,
        ids: PerFeature,
        mask: PerFeature | None = None,
        lengths: PerFeature | None = None,
        weights: PerFeature | None = None,
    ) -> Self:
        given = by_feature(ids)
        tags = {name: features.tag(name) for name in given}
        arrays = {
            name: integer_ids(given[name], label("ids", name)).astype(np.int64, copy=False)
            for name in sorted(given)
        }
        masks = {
            name: checked_array(value, label("mask", name), "bool", arrays[name].shape).astype(
                bool, copy=False
            )
            for name, value in for_features("mask", mask, given).items()
        }
        shapes, bags = _bags(arrays, masks, lengths, weights)
        for name, array in arrays.items():
            if isinstance(given[name], jax.Array):
                used = array[masks[name]] if name in masks else array
                refuse_truncated(given[name], used, label("ids", name), name in features.wide)

        keys = _keys(arrays, masks, tags, shapes)
        unsure = arrays.keys() - features.wide
        if unsure and not keys[:, HIGH].any():  # One pass settles it for most tables.
            unsure = set()
        wide = frozenset(name for name in unsure if (is_wide(arrays[name]) & masks.get(name, True)).any())
        return cls(keys, shapes, bags, not isinstance(ids, Mapping), wide)

    @property
    def features(self) -> list[str]:
        """Those that have any ids."""
        return [name for name, shape in self.shapes.items() if all(shape)]

    @property
    def ragged(self) -> _Shapes:
        """The shapes of the ragged features' lengths."""
        return {
            name: bags.lengths.shape for name, bags in sorted(self.bags.items()) if bags.lengths is not None
        }

    def parts(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Splits values, one for each key, by feature, and gives them the shapes of the ids."""
        parts = {}
        start = 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            parts[name] = values[start:stop].reshape(shape + values.shape[1:])
            start = stop
        return parts

    def mirror(self, values: np.ndarray) -> PyTree:
        """Gives values, one for each key, the structure and the shapes of the ids."""
        parts = self.parts(values)
        return parts[DEFAULT_FEATURE] if self.is_bare else parts

    def flatten(
        self, argument: str, values: PerFeature, dtype: Kind, each: tuple[int, ...] = ()
    ) -> np.ndarray:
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
            checked_array(given[name], label(argument, name), dtype, shape + each).reshape(-1, *each)
            for name, shape in self.shapes.items()
        ]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, *each), dtype), *parts], dtype=dtype, casting="unsafe")


def _keys(arrays: _Arrays, masks: _Arrays, tags: Mapping[str, int], shapes: _Shapes) -> np.ndarray:
    keys = np.zeros((sum(map(math.prod, shapes.values())), KEY_WORDS), np.uint32)
    start = 0
    for name, array in arrays.items():
        part = keys[start : start + array.size]
        ids_of(part)[:] = array.ravel()
        part[:, FEATURE] = masks[name].ravel() * np.uint32(tags[name]) if name in masks else tags[name]
        start += math.prod(shapes[name])
    return keys


def _bags(
    arrays: _Arrays, masks: _Arrays, lengths: PerFeature | None, weights: PerFeature | None
) -> tuple[_Shapes, dict[str, Bags]]:
    """Each feature's shape after padding, and the bags of those that have lengths or weights."""
    shapes = {name: array.shape for name, array in arrays.items()}
    bags = {}
    for name, value in for_features("lengths", lengths, arrays).items():
        counts, numbers = _ragged(value, arrays[name], masks.get(name), label("lengths", name))
        bags[name] = Bags(lengths=counts, numbers=numbers)
        shapes[name] = numbers.shape
    for name, value in for_features("weights", weights, arrays).items():
        value = checked_array(value, label("weights", name), "float32", arrays[name].shape)
        padded = np.zeros(shapes[name], np.float32)
        padded.reshape(-1)[: value.size] = value.ravel()
        bags[name] = bags.get(name, Bags())._replace(weights=padded)
    return shapes, bags


def _ragged(
    given: object, ids: np.ndarray, mask: np.ndarray | None, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """The `lengths` and the `numbers` of `Bags`."""
    lengths = checked_array(given, name, "int64", host_array(given, name).shape).astype(np.int64)
    if ids.ndim != 1:
        raise InputError(f"{name} is given for ids of shape {ids.shape}. Give the bags' ids in one row.")
    if (lengths < 0).any():
        raise InputError(f"{name} holds {lengths.min()}. Give each bag's number of ids.")
    total = sum(lengths.ravel().tolist())
    if total > len(ids) or (total < len(ids) and (mask is None or mask[total:].any())):
        raise InputError(
            f"{name} adds up to {total:,}, but there are {len(ids):,} ids. Put each id in a bag, or mask it."
        )
    numbers = np.full(padded_size(len(ids)), lengths.size, np.int32)
    numbers[:total] = np.repeat(np.arange(lengths.size), lengths.ravel())
    return lengths.astype(np.int32), numbers
