"""A table as the four arrays that DeepRec also exchanges."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.embedding._batch._arguments import by_feature
from jaxfront.embedding._batch._query import Query
from jaxfront.embedding._types import PerFeature

_COUNTERS = ("frequencies", "versions")
# The counters that we handed out, by their name and `id`. No others are known to be what their place says.
_EXPORTED = weakref.WeakValueDictionary[tuple[str, int], np.ndarray]()


class ExportedArrays(NamedTuple):
    """What `Table.export_arrays` returns. Each field has the structure of the ids.

    DeepRec's own order has the versions before the frequencies.

    Attributes:
        keys: The int64 ids.
        values: Their float32 rows.
        frequencies: How many times each was looked up for training, repeats included.
        versions: The table's step as of each row's last change: its arrival, a write or an update.
    """

    keys: PyTree
    values: PyTree
    frequencies: PyTree
    versions: PyTree


def exported(keys: PyTree, values: PyTree, *counters: PyTree) -> ExportedArrays:
    for name, counter in zip(_COUNTERS, counters, strict=True):
        _EXPORTED.update({(name, id(array)): array for array in by_feature(counter).values()})
    return ExportedArrays(keys, values, *counters)


class Counters(NamedTuple):
    """The frequencies and the versions as `import_arrays` got them: without names, or by name."""

    unnamed: Sequence[PerFeature | None]
    frequencies: PerFeature | None
    versions: PerFeature | None

    def columns(self, query: Query, step: int) -> dict[str, np.ndarray]:
        """The keys' values, by their names in the index's entries.

        It follows DeepRec, which stores an empty array for what it did not record, and -1 for no version.
        """
        frequencies, versions = self._named()
        columns = {}
        for column, argument, given, least in [
            ("frequency", "frequencies", frequencies, 0),
            ("version", "versions", versions, -1),
        ]:
            if given is None or _is_missing(given):
                continue
            values = query.flatten(argument, given, "int64").astype(np.int64)
            if len(bad := values[(values < least) | (values >= 2**62)]):
                raise InputError(f"{argument} holds {bad[0]}. Give whole numbers from {least} to 2**62 - 1.")
            columns[column] = np.where(values < 0, step, values)
        return columns

    def _named(self) -> tuple[PerFeature | None, PerFeature | None]:
        unnamed, frequencies, versions = self
        if not unnamed:
            return frequencies, versions
        if len(unnamed) == 1 and frequencies is None and versions is not None:
            return unnamed[0], versions
        is_ours = all(
            _is_missing(each) or _is_exported(name, each)
            for name, each in zip(_COUNTERS, unnamed, strict=False)
        )
        if not is_ours or len(unnamed) > 2 or frequencies is not None or versions is not None:
            raise InputError(
                "import_arrays cannot tell frequencies from versions by their place: DeepRec exports (keys, "
                "values, versions, frequencies), and export_arrays the last two the other way round. Name "
                "them: import_arrays(keys, values, frequencies=..., versions=...)."
            )
        return unnamed[0], unnamed[1] if len(unnamed) == 2 else None


def _is_missing(counter: PerFeature | None) -> bool:
    return counter is None or all(np.size(array) == 0 for array in by_feature(counter).values())


def _is_exported(name: str, counter: PerFeature | None) -> bool:
    return all((name, id(array)) in _EXPORTED for array in by_feature(counter).values())
