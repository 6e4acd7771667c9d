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

INDEX_NAME = re.compile(r"|index|rownames|unnamed\d+|indexlevel\d+")
"""The `name_key` of the row labels that pandas, R and spreadsheets add."""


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
    """Consecutive rows. `locate` turns an index into them into a place in the file, such as "line 7"."""

    columns: Sequence[pa.Array]
    locate: Callable[[int], str]

    def filter(self, keep: np.ndarray) -> Block:
        """The rows where `keep` is true."""
        rows = keep.nonzero()[0]
        return Block([column.take(rows) for column in self.columns], lambda row: self.locate(int(rows[row])))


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
                        f"{spell(option, wanted):.80} fits several columns ({self.listing(found)}); "
                        "give a position instead."
                    )
        positions = [str(i + 1) for i in range(self.width)]
        if wanted.strip() in positions:
            return positions.index(wanted.strip())
        raise InputError(
            f"there is no column {shown(wanted)}; set {spell(option)} to one of these: "
            f"{self.listing(range(self.width))}."
        )

    def places_of(self, first: Tabular, indices: Sequence[int]) -> Sequence[int]:
        """Where this shard has these columns of the `first`: by name, where both have names."""
        if self.width == first.width and (not (self.names and first.names) or self.names == first.names):
            return indices
        places = {name: index for index, name in enumerate(self.names or ())}
        if not first.names or len(places) != self.width or sorted(places) != sorted(first.names):
            raise InputError(
                f"its columns ({self.listing(range(self.width))}) are not the first shard's "
                f"({first.listing(range(first.width))}); give shards of one table."
            )
        return [places[first.names[index]] for index in indices]

    def data_columns(self) -> list[int]:
        """All but those that label the rows."""
        return [
            index
            for index, name in enumerate(self.names or ["data"] * self.width)
            if name not in self.index_names and not INDEX_NAME.fullmatch(name_key(name))
        ]

    def label(self, index: int) -> str:
        """Returns a column's name for a message, or its position if it has none."""
        name = self.names[index].strip() if self.names else ""
        return shown(name) if name else f"column {index + 1}"

    def listing(self, indices: Sequence[int]) -> str:
        """Returns these columns' positions and names for a message."""
        if self.names is None:
            return listed([str(i + 1) for i in indices]) + " (positions, as there is no header)"
        return listed([f"{i + 1} {shown(self.names[i])}" for i in indices])


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    """Whether each cell of text holds the regular expression."""
    import pyarrow.compute as pc

    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def name_key(name: str) -> str:
    """Returns what `user_id`, `userId` and ` User ID ` have in common."""
    return "".join(filter(str.isalnum, name.casefold()))
