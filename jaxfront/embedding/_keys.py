"""Turns the user's ids into keys, and finds a batch's distinct keys."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfront._cache_layout import FEATURE, KEY_WORDS, WAYS
from jaxfront._errors import InputError
from jaxfront.cpu._index import empty_cells, place_keys

DEFAULT_FEATURE = ""

# Up to this many ids, a batch is padded as if all were distinct, so that its shape never changes.
_SMALL_BATCH = 8192


class Features:
    """The names behind feature tags. A tag is a hash of the name, so it needs no agreement between tables."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}

    def tag(self, name: Any) -> int:
        if not isinstance(name, str):
            raise InputError(f"The feature name {name!r} is not a string. Name features like 'user'.")
        tag = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little") or 1
        if self.names.setdefault(tag, name) != name:
            raise InputError(f"The features {self.names[tag]!r} and {name!r} hash alike. Rename one.")
        return tag


def by_feature(tree: Any) -> dict[str, Any]:
    """A bare array belongs to the default feature."""
    return dict(tree) if isinstance(tree, Mapping) else {DEFAULT_FEATURE: tree}


def label(argument: str, feature: str) -> str:
    return argument if feature == DEFAULT_FEATURE else f"{argument}[{feature!r}]"


def host_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} is being traced. Call the table outside jit, and pass the batch in.")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(
            f"{name} is ragged. Pad it to one shape, and leave the padding out with mask=."
        ) from error


def _int64_ids(value: Any, name: str) -> np.ndarray:
    ids = host_array(value, name)
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(
            f"{name} has type {ids.dtype}, but ids are int64 integers. Number or hash other values first: "
            "a float cannot hold every id."
        )
    if ids.size and ids.dtype.kind == "u" and int(ids.max()) >= 2**63:
        raise InputError(f"{name} holds {ids.max()}, past int64. To use all 64 bits, pass ids.view('int64').")
    return ids.astype(np.int64, copy=False)


def _mask(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    mask = host_array(value, name)
    if mask.shape != shape or (mask.size and mask.dtype != bool):
        raise InputError(
            f"{name} is {mask.dtype}{list(mask.shape)}. Give bool{list(shape)}, true where the id counts."
        )
    return mask.astype(bool, copy=False)


@dataclasses.dataclass(frozen=True)
class Request:
    """A copy of the user's ids as keys, one for each id, with tag 0 where masked."""

    keys: np.ndarray
    shapes: dict[str, tuple[int, ...]]
    """The features' shapes, in the order of their names, which is that of `keys`."""
    is_bare: bool

    @classmethod
    def of(cls, ids: Any, mask: Any, features: Features) -> "Request":
        given, masks = by_feature(ids), {} if mask is None else by_feature(mask)
        tags = {name: features.tag(name) for name in given}
        if stray := masks.keys() - given.keys():
            raise InputError(f"{label('mask', stray.pop())} has no ids. Give mask the structure of ids.")
        arrays = {name: _int64_ids(given[name], label("ids", name)) for name in sorted(given)}
        keys = np.empty((sum(array.size for array in arrays.values()), KEY_WORDS), np.uint32)
        start = 0
        for name, array in arrays.items():
            part = keys[start : start + array.size]
            ids_of(part)[:] = array.ravel()
            part[:, FEATURE] = tags[name]
            if masks.get(name) is not None:
                part[~_mask(masks[name], array.shape, label("mask", name)).ravel(), FEATURE] = 0
            start += array.size
        return cls(keys, {name: array.shape for name, array in arrays.items()}, not isinstance(ids, Mapping))

    def mirror(self, values: np.ndarray) -> Any:
        """Gives values, one for each key, the structure and the shapes of the ids."""
        parts, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + int(np.prod(shape))
            parts[name], start = values[start:stop].reshape(shape + values.shape[1:]), stop
        return parts[DEFAULT_FEATURE] if self.is_bare else parts


def ids_of(keys: np.ndarray) -> np.ndarray:
    """The keys' int64 ids, as a view."""
    return keys[:, :FEATURE].view(np.int64)[:, 0]


def padded_size(total: int, distinct: int) -> int:
    """A power of two that depends on this batch alone: a size that knew of earlier batches would change
    the shapes, and so the bits, after a resume."""
    return 1 << (max(WAYS, min(total, _SMALL_BATCH), distinct) - 1).bit_length()


class Distinct(NamedTuple):
    """Distinct keys in order of first appearance and how often each came, both padded with zeros."""

    keys: np.ndarray
    counts: np.ndarray
    positions: np.ndarray
    """Where each of the original keys went: past the end for one that was masked."""


def deduplicate(keys: np.ndarray) -> Distinct:
    distinct = np.zeros((padded_size(len(keys), len(keys)), KEY_WORDS), np.uint32)
    places, count = place_keys(empty_cells(len(keys)), distinct, 0, keys, True)
    size = padded_size(len(keys), count)
    places[places < 0] = size
    counts = np.bincount(places, minlength=size)[:size].astype(np.uint32)
    return Distinct(distinct[:size], counts, places.astype(np.int32))
