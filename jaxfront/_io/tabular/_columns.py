"""What every tabular format offers: named columns, read in blocks."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import listed, shown

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

Locate = Callable[[int], str]
"""Turns the index of a row in a block into its place in the file, such as "line 7"."""

# What pandas, R and spreadsheets call the row labels that they add.
_INDEX_NAME = re.compile(r"|index|rownames|unnamed\d+|indexlevel\d+")


class TextFormat(NamedTuple):
    """How a text file is written. The file must show what is None."""

    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    header: bool | None = None


class Expected(NamedTuple):
    """What the caller knows of a table, which helps to tell its delimiter and its header.

    Attributes:
        names: What its columns may be called.
        numbers: Whether most cells are numbers.
        least_width: The fewest columns that are of use.
    """

    names: Collection[str] = ()
    numbers: bool = False
    least_width: int = 1

    def name_keys(self) -> set[str]:
        return {name_key(name) for name in self.names} - {""}


@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive rows of some columns."""

    columns: Sequence[pa.Array]
    locate: Locate

    @property
    def rows(self) -> int:
        return len(self.columns[0])

    def filter(self, keep: np.ndarray) -> Block:
        """The rows where `keep` is true."""
        rows = keep.nonzero()[0]
        return Block([column.take(rows) for column in self.columns], lambda row: self.locate(int(rows[row])))

    def slice(self, start: int, rows: int) -> Block:
        columns = [column.slice(start, rows) for column in self.columns]
        return Block(columns, lambda row: self.locate(start + row))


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
        index_names: The columns that the file itself calls its index, and the keys of partitions.
    """

    names: Sequence[str] | None
    width: int
    blocks: Callable[[Sequence[int]], Iterator[Block]]
    notes: list[str]
    delimiter: str | None = None
    types: Sequence[pa.DataType] | None = None
    index_names: Sequence[str] = ()

    def find(self, column: str | int, option: str) -> int:
        """The index of the column with this name or, failing that, this position from 1.

        Case, spaces and punctuation are forgiven, unless a column has the very name.
        """
        wanted = str(column)
        if isinstance(column, str):
            for spelling in (str, str.strip, name_key):
                key = spelling(wanted)
                found = [i for i, name in enumerate(self.names or ()) if key and spelling(name) == key]
                if len(found) == 1:
                    return found[0]
                if found:
                    raise InputError(
                        f"{spell(option, wanted):.80} fits several columns ({self.listing(found)}); "
                        "give a position instead."
                    )
        positions = [str(i + 1) for i in range(self.width)]
        if wanted.strip() in positions:
            return positions.index(wanted.strip())
        raise InputError(
            f"there is no column {shown(wanted)}; set {spell(option)} to one of these: {self.listing()}."
        )

    def named(self, keys: Collection[str]) -> list[int]:
        """The columns whose `name_key` is one of `keys`."""
        return [index for index, name in enumerate(self.names or ()) if name_key(name) in keys]

    def only(self, candidates: Sequence[int], what: str, option: str) -> int:
        """The one candidate for the column of `what`. With none or several, the user must set `option`."""
        if len(candidates) != 1:
            raise InputError(
                f"the column of {what} is not clear; set {spell(option)} to one of these: {self.listing()}."
            )
        return candidates[0]

    def places_of(self, first: Tabular, indices: Sequence[int]) -> Sequence[int]:
        """Where this shard has these columns of the `first`: by name, where both have names."""
        if self.width == first.width and (not (self.names and first.names) or self.names == first.names):
            return indices
        places = {name: index for index, name in enumerate(self.names or ())}
        if not first.names or len(places) != self.width or sorted(places) != sorted(first.names):
            raise InputError(
                f"its columns ({self.listing()}) are not the first shard's ({first.listing()}); give shards "
                "of one table."
            )
        return [places[first.names[index]] for index in indices]

    def data_columns(self) -> list[int]:
        """All but those that label the rows."""
        return [
            index
            for index, name in enumerate(self.names or ["data"] * self.width)
            if name not in self.index_names and not is_index_name(name)
        ]

    def label(self, index: int) -> str:
        """Returns a column's name for a message, or its position if it has none."""
        name = self.names[index].strip() if self.names else ""
        return shown(name) if name else f"column {index + 1}"

    def listing(self, indices: Sequence[int] | None = None) -> str:
        """Returns the positions and names of these columns, or of all, for a message."""
        indices = range(self.width) if indices is None else indices
        if self.names is None:
            return listed([str(i + 1) for i in indices]) + " (positions, as there is no header)"
        return listed([f"{i + 1} {shown(self.names[i])}" for i in indices])


def name_key(name: str) -> str:
    """Returns what `user_id`, `userId` and ` User ID ` have in common."""
    return "".join(filter(str.isalnum, name.casefold()))


def is_index_name(name: str) -> bool:
    """Whether a column of this name only labels the rows."""
    return _INDEX_NAME.fullmatch(name_key(name)) is not None
