"""Keys: their features' tags, and the distinct ones of a batch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.embedding._host._hash_table import number_distinct
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, WAYS, feature_tag

DEFAULT_FEATURE = ""

# Up to this many ids, a batch is padded as if all were distinct, so that its shape never changes.
SMALL_BATCH = 8192


class Features:
    """The names behind feature tags. It refuses two names that share one.

    Attributes:
        own: The features that the table was ever trained on or written to.
        wide: Those that were given an id that 32 bits cannot hold.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self.own: set[str] = set()
        self.wide: set[str] = set()

    def adopt(self, names: Iterable[str]) -> None:
        for name in names:
            self.tag(name)
            self.own.add(name)

    def require(self, names: Iterable[str]) -> None:
        """Refuses a feature that the table has never had. One that has had none cannot tell a misspelling."""
        for name in names if self.own else ():
            if name not in self.own:
                what = "no ids without a feature" if name == DEFAULT_FEATURE else f"no feature {name!r}"
                raise InputError(
                    f"The table has {what}. Give ids by one of {sorted(self.own)}, or add the feature first "
                    f"with table.lookup({{{name!r}: []}})."
                )

    def note_wide(self, ids: np.ndarray, tags: np.ndarray) -> None:
        """Adds to `wide` the features of stored keys."""
        found = np.unique(tags[is_wide(ids)]).tolist()
        self.wide.update(self._names[tag] for tag in found if tag in self._names)

    def tag(self, name: Any) -> int:
        if not isinstance(name, str):
            raise InputError(f"The feature name {name!r} is not a string. Name features like 'user'.")
        tag = feature_tag(name)
        if self._names.setdefault(tag, name) != name:
            raise InputError(f"The features {self._names[tag]!r} and {name!r} hash alike. Rename one.")
        return tag


def is_wide(ids: np.ndarray) -> np.ndarray:
    return (ids < -(2**31)) | (ids >= 2**32)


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
