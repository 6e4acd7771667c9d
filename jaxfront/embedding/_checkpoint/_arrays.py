"""A table as the four arrays that DeepRec also exchanges."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.embedding._batch._request import Request, by_feature

_COUNTERS = ("frequencies", "versions")
# The counters that we handed out, by their name and `id`. No others are known to be what their place says.
_EXPORTED = weakref.WeakValueDictionary[tuple[str, int], np.ndarray]()


class ExportedArrays(NamedTuple):
    """Each has the structure of the ids. DeepRec's own order has the versions before the frequencies."""

    keys: Any
    values: Any
    frequencies: Any
    versions: Any


def exported(keys: Any, values: Any, *counters: Any) -> ExportedArrays:
    for name, counter in zip(_COUNTERS, counters, strict=True):
        _EXPORTED.update({(name, id(array)): array for array in by_feature(counter).values()})
    return ExportedArrays(keys, values, *counters)


def _is_missing(counter: Any) -> bool:
    return counter is None or all(np.size(array) == 0 for array in by_feature(counter).values())


def _is_exported(name: str, counter: Any) -> bool:
    return all((name, id(array)) in _EXPORTED for array in by_feature(counter).values())


def by_name(placed: Sequence[Any], frequencies: Any, versions: Any) -> tuple[Any, Any]:
    """The frequencies and the versions, of which those in `placed` were given without their names."""
    if not placed:
        return frequencies, versions
    if len(placed) == 1 and frequencies is None and versions is not None:
        return placed[0], versions
    is_ours = all(
        _is_missing(each) or _is_exported(name, each) for name, each in zip(_COUNTERS, placed, strict=False)
    )
    if not is_ours or len(placed) > 2 or frequencies is not None or versions is not None:
        raise InputError(
            "import_arrays cannot tell frequencies from versions by their place: DeepRec exports (keys, "
            "values, versions, frequencies), and export_arrays the last two the other way round. Name them: "
            "import_arrays(keys, values, frequencies=..., versions=...)."
        )
    return placed[0], placed[1] if len(placed) == 2 else None


def imported_columns(request: Request, frequencies: Any, versions: Any, step: int) -> dict[str, np.ndarray]:
    """Follows DeepRec, which stores an empty array for what it did not record, and -1 for no version."""
    columns = {}
    for column, argument, given, least in [
        ("frequency", "frequencies", frequencies, 0),
        ("version", "versions", versions, -1),
    ]:
        if _is_missing(given):
            continue
        values = request.flatten(argument, given, "int64").astype(np.int64)
        if len(bad := values[(values < least) | (values >= 2**62)]):
            raise InputError(f"{argument} holds {bad[0]}. Give whole numbers from {least} to 2**62 - 1.")
        columns[column] = np.where(values < 0, step, values)
    return columns
