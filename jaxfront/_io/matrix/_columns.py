"""Decides which columns of a table are a matrix's dimensions."""

from __future__ import annotations

import collections
import re
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._errors import InputError
from jaxfront._io.matrix._rows import Reading
from jaxfront._io.tabular._columns import INDEX_NAME, Tabular, name_key, shown

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLE_ROWS = 200
# Names of columns that say which row this is, or which class it has: `id`, `user_id`, `userId`, `label`.
_KEY_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|uid|key|label|class|target|cluster))|.*[a-z]I[dD]")
# What was meant as a number, if perhaps none: `$1,200`, `(5)`, `12%`, `NA`. To drop it would hide a fault.
_MEANT_AS_NUMBER = r"(?i)^[^\pL\pN]*(\d[\d.,'’\pZ]*(e[-+]?\d+)?|nan?|n/a|null|none|inf(inity)?)?[^\pL\pN]*$"  # noqa: RUF001
# Few measurements are written like `007`, and a float64 cannot hold every integer of 16 digits or more.
_LIKE_AN_ID = r"^\s*(0[0-9]+|-?[1-9][0-9]{16,19}|9[0-9]{15})\s*$"
_WHOLE = r"^\s*-?[0-9]+\s*$"
_LIST = r"^\s*\[\s*([-+.\d]|nan|inf)[^\]]*\]\s*$"


def is_text(kind: pa.DataType) -> bool:
    import pyarrow as pa

    return kind in (pa.string(), pa.large_string())


def is_number(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)


def _is_list(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def plain(column: pa.Array) -> pa.Array:
    """The values behind a dictionary, or behind an extension type such as Arrow's tensors."""
    import pyarrow as pa

    if isinstance(column, pa.DictionaryArray):
        return column.dictionary_decode()
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def holds_lists(column: pa.Array) -> bool:
    """Whether a cell is a whole vector."""
    if is_text(column.type):
        return re.match(_LIST, column[0].as_py() or "") is not None
    return _is_list(column.type)


def selected(table: Tabular, reading: Reading) -> list[int]:
    """The columns that `select` names, each by name, by position from 1, or as `first:last`."""
    names, indices = table.names or (), []
    for part in reading.selected(names):
        first, colon, last = part.partition(":")
        if not colon or part in names:
            indices.append(table.find(part, "--select"))
            continue
        start = table.find(first, "--select") if first.strip() else 0
        stop = table.find(last, "--select") + 1 if last.strip() else table.width
        if stop <= start:
            raise InputError(f"in --select, the range {part!r} runs backwards; give first:last.")
        indices += range(start, stop)
    if twice := [index for index, count in collections.Counter(indices).items() if count > 1]:
        raise InputError(f"{table.label(twice[0])} is in --select twice; give each column once.")
    return indices


def by_type(table: Tabular) -> list[int]:
    """The columns that are worth reading when none are selected. In text, any may hold numbers."""
    if table.types is None:
        return list(range(table.width))
    kinds = [getattr(kind, "storage_type", kind) for kind in table.types]
    lists = [i for i, kind in enumerate(kinds) if _is_list(kind) and is_number(kind.value_type)]
    return _one_at_most(table, lists) or _some(table, [i for i, kind in enumerate(kinds) if is_number(kind)])


def by_content(table: Tabular, top: dict[int, pa.Array]) -> list[int]:
    """The one column of vectors or else those of numbers, judged by their `top` rows, without the keys."""
    top = {index: plain(column[:_SAMPLE_ROWS]) for index, column in top.items()}
    chosen = _one_at_most(table, [index for index, column in top.items() if holds_lists(column)])
    if not chosen:
        chosen = _some(table, [i for i, column in top.items() if _is_dimension(table, i, column)])
        if len(chosen) > 1 and _counts_rows(top[chosen[0]]):
            raise InputError(
                f"{table.label(chosen[0])} counts the rows, so it could be an index or a dimension; give the "
                f"dimensions with --select, such as '{chosen[1] + 1}:' for all from column {chosen[1] + 1}."
            )
        _note_ids(table, {index: top[index] for index in chosen})
    if others := sorted(set(range(table.width)) - set(chosen)):
        did, these = ("Took only", chosen) if len(chosen) < len(others) else ("Left out", others)
        table.notes.append(f"{did} these columns: {table.listing(these)}; --select chooses others.")
    return chosen


def _one_at_most(table: Tabular, lists: list[int]) -> list[int]:
    if len(lists) > 1:
        raise InputError(f"several columns hold vectors ({table.listing(lists)}); choose with --select.")
    return lists


def _some(table: Tabular, numbers: list[int]) -> list[int]:
    if not numbers:
        hint = "" if table.types else " If the cells are split wrongly, set --delimiter."
        raise InputError(
            "no column holds numbers, other than keys; choose from these with --select: "
            f"{table.listing(range(table.width))}.{hint}"
        )
    return numbers


def _is_dimension(table: Tabular, index: int, column: pa.Array) -> bool:
    import pyarrow.compute as pc

    name = table.names[index].strip() if table.names else None
    if name in table.index_names:
        return False
    # A nameless column is an index only where pandas and R put one.
    if (
        name is not None
        and (name or index == 0)
        and (INDEX_NAME.fullmatch(name_key(name)) or _KEY_NAME.fullmatch(name))
    ):
        return False
    if not is_text(column.type):
        return True
    if not name and not pc.max(pc.utf8_length(pc.utf8_trim_whitespace(column))).as_py():
        return False  # What a delimiter at the end of each row leaves.
    return 2 * pc.sum(pc.match_substring_regex(column, _MEANT_AS_NUMBER)).as_py() >= len(column)


def _note_ids(table: Tabular, top: dict[int, pa.Array]) -> None:
    """Looks for a column of ids that no name gives away. As a dimension, it would decide every distance."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = {i: column.cast(pa.string()) for i, column in top.items() if re.match(_WHOLE, str(column[0]))}
    whole = [i for i in cells if pc.all(pc.match_substring_regex(cells[i], _WHOLE)).as_py()]
    for index in whole:
        if len(top) < 2 or len(cells[index].unique()) < len(cells[index]):
            continue
        odd = cells[index].filter(pc.match_substring_regex(cells[index], _LIKE_AN_ID))
        if len(odd) or (whole == [next(iter(top))] and len(cells[index]) > 2):
            example = shown((odd if len(odd) else cells[index])[0].as_py())
            table.notes.append(
                f"Read {table.label(index)} as a dimension; if its distinct whole numbers, such as "
                f"{example}, are ids, leave it out with --select."
            )
            return


def _counts_rows(column: pa.Array) -> bool:
    cells = [str(cell).strip() for cell in column.to_pylist()]
    return len(cells) > 2 and any(cells == list(map(str, np.arange(len(cells)) + first)) for first in (0, 1))
