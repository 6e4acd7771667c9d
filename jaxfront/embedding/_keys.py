"""Keys: their features' tags, and the distinct ones of a batch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxfront._cache_layout import FEATURE, KEY_WORDS, WAYS, feature_tag
from jaxfront._errors import InputError
from jaxfront.cpu._index import number_distinct

DEFAULT_FEATURE = ""

# Up to this many ids, a batch is padded as if all were distinct, so that its shape never changes.
SMALL_BATCH = 8192


class Features:
    """The names behind feature tags. It refuses two names that share one.

    Attributes:
        own: The features that the table was ever trained on or written to.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self.own: set[str] = set()

    def adopt(self, names: Iterable[str]) -> None:
        for name in names:
            self.tag(name)
            self.own.add(name)

    def tag(self, name: Any) -> int:
        if not isinstance(name, str):
            raise InputError(f"The feature name {name!r} is not a string. Name features like 'user'.")
        tag = feature_tag(name)
        if self._names.setdefault(tag, name) != name:
            raise InputError(f"The features {self._names[tag]!r} and {name!r} hash alike. Rename one.")
        return tag


def ids_of(keys: np.ndarray) -> np.ndarray:
    """The keys' int64 ids, as a view."""
    return keys[:, :FEATURE].view(np.int64)[:, 0]


def padded_size(total: int, distinct: int) -> int:
    """A power of two that depends on this batch alone: a size that knew of earlier batches would change
    the shapes, and so the bits, after a resume."""
    return 1 << (max(WAYS, min(total, SMALL_BATCH), distinct) - 1).bit_length()


class Distinct(NamedTuple):
    """Distinct keys in order of first appearance and how often each came, both padded with zeros."""

    keys: np.ndarray
    counts: np.ndarray
    positions: np.ndarray
    """Where each of the original keys went: past the end for one that was masked."""


def deduplicate(keys: np.ndarray) -> Distinct:
    most = padded_size(0, len(keys))
    distinct, counts = np.zeros((most, KEY_WORDS), np.uint32), np.zeros(most, np.uint32)
    positions = np.empty(len(keys), np.int32)
    size = padded_size(
        len(keys), number_distinct(keys, np.zeros(2 * most, np.uint32), distinct, counts, positions)
    )
    positions[positions < 0] = size
    return Distinct(distinct[:size], counts[:size], positions)
