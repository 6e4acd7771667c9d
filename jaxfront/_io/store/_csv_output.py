"""Writes results as CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import atomic_write

if TYPE_CHECKING:
    import pyarrow as pa

Column: TypeAlias = "Sequence[object] | np.ndarray | pa.Array"

_BLOCK_ROWS = 1 << 16
# Text that has apostrophes before a formula gets one more too, or the rule could not be undone.
_FORMULA = re.compile(r"'*(?!-[0-9]+(\.[0-9]+)?\Z)(\s*[-+=@]|[\t\r])")
# Where the comma is the decimal mark, a spreadsheet splits a line at semicolons, unless they are in quotes.
_INNER_FORMULA = re.compile(r"[;\t]\s*[-+=@]")


def write_csv(path: str | os.PathLike[str], columns: Mapping[str, Column]) -> None:
    """Writes a header and the columns' rows to `path` atomically, as UTF-8 with no byte-order mark.

    Text that a spreadsheet would run gets an apostrophe before it: text that, after any apostrophes of its
    own, starts with a tab, a carriage return or, spaces aside, one of `= + - @`, and is not a plain negative
    number. To undo this, drop the first apostrophe of a cell that fits the same description.
    """
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"The columns have lengths {lengths}; give one or more of the same length.")
    with atomic_write(Path(path)) as file:
        file.write(_encoded([[name] for name in columns]))
        for start in range(0, max(lengths.values()), _BLOCK_ROWS):
            file.write(_encoded([column[start : start + _BLOCK_ROWS] for column in columns.values()]))


def read_text_column(path: Path, name: str) -> pa.Array:
    """A column of one of our CSV files, with the text that `write_csv` was given."""
    import pyarrow as pa

    try:
        with path.open(newline="", encoding="utf-8") as file:
            cells = [row[name] for row in csv.DictReader(file)]
        return pa.array([cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells])
    except (csv.Error, KeyError, TypeError, UnicodeError):
        raise InputError(f"{path} has been edited or damaged. Use an intact copy.") from None


def _encoded(columns: Sequence[Column]) -> bytes:
    rows = list(zip(*map(_cells, columns), strict=True))
    text = io.StringIO()
    # The default line end, CRLF, is what makes every Python version quote both CR and LF in a cell.
    csv.writer(text).writerows(rows)
    if _INNER_FORMULA.search(text.getvalue()):
        text = io.StringIO()
        for row in rows:
            is_risky = any(isinstance(cell, str) and _INNER_FORMULA.search(cell) for cell in row)
            csv.writer(text, quoting=csv.QUOTE_NONNUMERIC if is_risky else csv.QUOTE_MINIMAL).writerow(row)
    return text.getvalue().encode()


def _cells(column: Column) -> list[object]:
    values = column.to_pylist() if hasattr(column, "to_pylist") else column
    return [f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value for value in values]
