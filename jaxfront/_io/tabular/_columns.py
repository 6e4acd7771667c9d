"""What every tabular format offers: named columns, read in blocks."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from jaxfront._errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

INDEX_NAME = re.compile(r"|index|rownames|unnamed\d+|indexlevel\d+")
"""The `name_key` of the row labels that pandas, R and spreadsheets add."""
# As a spreadsheet shows a long integer, or as `numpy.savetxt` writes one that is too long for a float64.
_ROUNDED_ID = r"^-?[0-9]([.,][0-9]{1,9}[eE]\+1[1-9]|[.,][0-9]+[eE]\+1[6-9])$"
_MOST_LISTED = 20
_SHOWN_CHARACTERS = 40


@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive rows. `locate` turns an index into them into a place in the file, such as "line 7"."""

    columns: Sequence[pa.Array]
    locate: Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class Tabular:
    """An open file of rows and columns.

    Attributes:
        names: The header's cells, or None if there is no header.
        width: The number of columns.
        blocks: Streams the columns at the given indices, once. Cells of a text file stay text.
        notes: What was skipped or inferred. Reading blocks may add to it.
        delimiter: What separates the cells, if this is text.
        types: The columns' types, if it is not.
        index_names: The columns that the file itself calls its index.
    """

    names: Sequence[str] | None
    width: int
    blocks: Callable[[Sequence[int]], Iterator[Block]]
    notes: list[str]
    delimiter: str | None = None
    types: Sequence[pa.DataType] | None = None
    index_names: Sequence[str] = ()

    def find(self, column: str | int, flag: str) -> int:
        """Returns the index of the column with this name or, failing that, this 1-based position."""
        wanted = str(column)
        if isinstance(column, str):
            for spelling in (str, str.strip, name_key):
                key = spelling(wanted)
                found = [i for i, name in enumerate(self.names or ()) if key and spelling(name) == key]
                if len(found) == 1:
                    return found[0]
                if found:
                    raise InputError(
                        f"{flag}={shown(wanted)} fits several columns ({self.listing(found)}); "
                        "give a position instead."
                    )
        positions = [str(i + 1) for i in range(self.width)]
        if wanted.strip() in positions:
            return positions.index(wanted.strip())
        raise InputError(
            f"there is no column {shown(wanted)}; set {flag} to one of these: "
            f"{self.listing(range(self.width))}."
        )

    def label(self, index: int) -> str:
        """Returns a column's name for a message, or its position if it has none."""
        name = self.names[index].strip() if self.names else ""
        return shown(name) if name else f"column {index + 1}"

    def listing(self, indices: Sequence[int]) -> str:
        """Returns these columns' positions and names for a message."""
        if self.names is None:
            return listed([str(i + 1) for i in indices]) + " (positions, as there is no header)"
        return listed([f"{i + 1} {shown(self.names[i])}" for i in indices])


def rounded_ids(names: pa.Array, label: str) -> list[str]:
    """Returns a message if some of these ids passed through a float before they were saved."""
    import pyarrow.compute as pc

    return [
        f"{label} holds ids such as {shown(name)}, which have been rounded as floats, so some may have "
        "merged; export the ids as integers or text."
        for name in names.filter(pc.match_substring_regex(names, _ROUNDED_ID))[:1].to_pylist()
    ]


def listed(items: Sequence[str]) -> str:
    """Returns the first of `items`, and how many more there are, for a message."""
    rest = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + rest


def name_key(name: str) -> str:
    """Returns what `user_id`, `userId` and ` User ID ` have in common."""
    return "".join(filter(str.isalnum, name.casefold()))


def shown(text: str) -> str:
    """Returns a user's text as it can stand in a one-line message."""
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")
