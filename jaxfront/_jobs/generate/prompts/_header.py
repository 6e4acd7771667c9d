"""Tells a table of prompts from plain lines.

A line of plain text may hold any delimiter and any quote, whatever the file is called. So text is a table
only by its header or an option, and text that could be either is refused. A header counts by itself if it has
`id`, or a name for prompts beside `seed`, an index or a tab. In a file named `.csv` or `.tsv`, the name for
prompts is enough.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from jaxfront._io._messages import shown
from jaxfront._io.tabular._columns import is_index_name, name_key
from jaxfront._io.tabular.delimited._dialect import DELIMITERS, Dialect

PROMPT_NAMES = frozenset({"prompt", "prompts"})
OTHER_PROMPT_NAMES = frozenset({"text", "question", "instruction", "query"})
ID_NAMES = frozenset({"id", "promptid", "requestid"})
NO_DELIMITER = "\x1f"
"""No text has it, so each row is one cell, with its quotes undone."""

_TITLE_ROWS = 3
# One or two words that do not end as a sentence or a label does.
_COLUMN_NAME = re.compile(r"\s*(\w[\w.-]*( \S+)?(?<![.!?:,]))?\s*")


class Header(NamedTuple):
    """A row that has a name for prompts or ids, on a `line` that counts from 0, and the rows round it."""

    delimiter: str
    line: int
    cells: list[str]
    above: list[list[str]]
    beneath: list[list[str]]

    @property
    def keys(self) -> set[str]:
        return set(map(name_key, self.cells))


def find_header(lines: list[str], names: Collection[str]) -> Header | None:
    """The widest of the first rows that has one of `names` as a cell."""
    found = []
    for delimiter in (NO_DELIMITER, *DELIMITERS):
        rows = Dialect(delimiter).sample(lines)
        for index, (cells, line, _) in enumerate(rows[: _TITLE_ROWS + 1]):
            above = [row.cells for row in rows[:index]]
            beneath = [row.cells for row in rows[index + 1 :] if row.cells != cells]
            # A sentence may well have the word between two commas.
            fits = len(cells) == 1 or 2 * sum(len(row) > 1 for row in beneath) >= len(beneath)
            if fits and any(name_key(cell) in names for cell in cells):
                found.append(Header(delimiter, line, cells, above, beneath))
    return max(found, key=lambda header: len(header.cells), default=None)


def could_be_header(header: Header) -> bool:
    """False for prompts such as `Question:`, `Text, please` or `Question|Why`."""
    if not all(_COLUMN_NAME.fullmatch(cell) or is_index_name(cell) for cell in header.cells):
        return False
    if len(header.cells) == 1:
        return not header.above or header.keys <= PROMPT_NAMES
    is_label = any(cells[0] == header.cells[0] for cells in header.beneath)
    is_prose = header.cells[1].startswith(" ") and header.keys.isdisjoint(PROMPT_NAMES | ID_NAMES)
    return not is_label and not is_prose


def is_surely_header(header: Header, has_table_name: bool) -> bool:
    """For one that `could_be_header`."""
    width = len(header.cells)
    if width == 1:
        return has_table_name
    if any(len(cells) == width and "".join(cells[1:]).strip() for cells in header.above):
        return False
    if not header.keys.isdisjoint(ID_NAMES | {"seed"}):
        return True
    is_regular = {len(cells) for cells in header.beneath} == {width}
    return is_regular and (has_table_name or is_index_name(header.cells[0]) or header.delimiter == "\t")


def sign_of_table(lines: list[str]) -> str | None:
    """Why a file with a table's name, and with no header that we know, may be a table all the same."""
    if delimiters := splitting_delimiters(lines):
        return f"most lines hold {delimiters[0]!r}"
    for number, line in enumerate(lines, 1):
        if line.startswith('"'):
            return f"line {number} starts with a quote"
    return first_line_as_name(lines)


def first_line_as_name(lines: list[str]) -> str | None:
    """Says so if the first line could name a column."""
    first = next(line for line in lines if line.strip())
    return f"{shown(first)} could be a column's name" if _COLUMN_NAME.fullmatch(first.strip('"')) else None


def splitting_delimiters(lines: list[str]) -> list[str]:
    """Those that are outside the quotes in most of the first rows."""
    samples = {delimiter: Dialect(delimiter).sample(lines) for delimiter in DELIMITERS}
    return [d for d, rows in samples.items() if 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)]
