"""Keys: an id with its feature's tag, as `jaxfront.pallas.cache._layout` lays them out."""

import hashlib
from collections.abc import Iterable

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.pallas.cache._layout import FEATURE

DEFAULT_FEATURE = ""


def feature_tag(name: str) -> int:
    """A hash of the name, so that it needs no agreement between tables. It is never 0."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little") or 1


class Features:
    """The names behind feature tags. It refuses two names that share one.

    Attributes:
        known: The features that the table was ever trained on or written to.
        wide: Those that were given an id that 32 bits cannot hold.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self.known: set[str] = set()
        self.wide: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        """Adds to `known`."""
        for name in names:
            self.tag(name)
            self.known.add(name)

    def require(self, names: Iterable[str]) -> None:
        """Refuses a feature that the table has never had. One that has had none cannot tell a misspelling."""
        for name in names if self.known else ():
            if name not in self.known:
                what = "no ids without a feature" if name == DEFAULT_FEATURE else f"no feature {name!r}"
                raise InputError(
                    f"The table has {what}. Give ids by one of {sorted(self.known)}, or add the feature "
                    f"first with table.lookup({{{name!r}: []}})."
                )

    def note_wide(self, ids: np.ndarray, tags: np.ndarray) -> None:
        """Adds to `wide` the features of stored keys."""
        found = np.unique(tags[is_wide(ids)]).tolist()
        self.wide.update(self._names[tag] for tag in found if tag in self._names)

    def tag(self, name: object) -> int:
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
