"""Streams the rows beneath the header.

Arrow's parser is far faster than the `csv` module, but it lets a stray quote swallow rows and knows no line
numbers. So it gets only the stretches of regular rows, on which the two agree.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.files._text import count_lines
from jaxfront._io.tabular._columns import Block
from jaxfront._io.tabular.delimited._dialect import LONGEST_ROW, QUOTED, Dialect, Row, whole_lines

if TYPE_CHECKING:
    import pyarrow as pa

# Each block costs some microseconds a column, so a wide table gets longer ones.
_BLOCK_CHARACTERS_PER_COLUMN = 1 << 10
_UNIT_SEPARATOR = "\x1f"  # Stands in for a delimiter of several bytes, since Arrow takes one.
_BYTE_ORDER_MARK = "\ufeff"


class _Parsed(NamedTuple):
    """The rows in a text's first `length` characters. There are no `columns` if no row has data."""

    columns: Sequence[pa.Array] = ()
    length: int = 0


@dataclasses.dataclass(frozen=True)
class BodyParser:
    """`names` is None if there is no header."""

    dialect: Dialect
    names: list[str] | None
    width: int

    def blocks(self, chunks: Iterable[str], line: int, indices: Sequence[int]) -> Iterator[Block]:
        """`line` is the number of the first line in `chunks`."""
        pending = ""
        for chunk in _joined(chunks, min(self.width * _BLOCK_CHARACTERS_PER_COLUMN, LONGEST_ROW)):
            pending += chunk
            for parse in (self._parse_with_arrow, self._parse_with_csv):
                columns, end = parse(pending, line)
                text, pending = pending[:end], pending[end:]
                lines = count_lines(text)
                if columns:
                    if lines > len(columns[0]) and '"' in text:
                        self._refuse_paired_quotes(text, line)
                    yield Block([columns[i] for i in indices], functools.partial(self._locate, text, line))
                line += lines
            if len(pending) > LONGEST_ROW:
                break
        if pending:
            raise InputError(
                f"the row on line {line} ({shown(pending)}) has a quote that does not close where its cell "
                f"ends, or is over {LONGEST_ROW:,} characters long; close the quote, and double those inside "
                "a cell."
            )

    def _is_data(self, row: Row) -> bool:
        """Joined files repeat their header, each perhaps with its byte-order mark."""
        if row.is_blank():
            return False
        first = row.cells[0]
        bare = (
            first.removeprefix(_BYTE_ORDER_MARK).strip('"') if first.startswith(_BYTE_ORDER_MARK) else first
        )
        return self.names is None or bare != self.names[0] or row.cells[1:] != self.names[1:]

    def _locate(self, text: str, line: int, index: int) -> str:
        rows = filter(self._is_data, self.dialect.rows(whole_lines(text)))
        return f"line {line + next(itertools.islice(rows, index, None)).start}"

    def _refuse_paired_quotes(self, text: str, line: int) -> None:
        """Two stray quotes make one cell of the rows between them. Then every line has a row's delimiters."""
        delimiter, padded = self.dialect
        is_prose = f"{delimiter} " in text and not padded
        counts = (one.count(delimiter) for one in io.StringIO(text, newline="") if one.strip())
        if self.width == 1 or is_prose or any(count != self.width - 1 for count in counts):
            return
        for row in self.dialect.rows(whole_lines(text)):
            if row.stop - row.start > 1:
                raise InputError(
                    f"lines {line + row.start} to {line + row.stop - 1} could be one row with a quoted cell, "
                    "or several with a stray quote at each end; remove the stray quotes or, if it is one "
                    "row, save the table as Parquet."
                )

    def _parse_with_csv(self, text: str, line: int) -> _Parsed:
        """Takes all the whole rows at the start of `text`."""
        import pyarrow as pa

        # Some programs end the header, or else the rows, with a delimiter.
        least = max((count for count, name in enumerate(self.names or (), 1) if name), default=self.width)
        lines = whole_lines(text)
        kept = []
        stop = 0
        for row in self.dialect.rows(lines):
            cells, stop = row.cells, row.stop
            if not self._is_data(row):
                continue
            if len(cells) < least or "".join(cells[self.width :]).strip(" \t"):
                raise InputError(
                    f"line {line + row.start} ({shown(lines[row.start].rstrip())}) has {len(cells)} cell(s) "
                    f"where the table has {self.width}; correct or remove it, quote cells that hold "
                    f"{self.dialect.delimiter!r}, or set {spell('delimiter')}."
                )
            kept.append(cells[: self.width] + [""] * (self.width - len(cells)))
        columns = [pa.array(column, pa.string()) for column in zip(*kept, strict=True)]
        return _Parsed(columns, sum(map(len, lines[:stop])))

    def _parse_with_arrow(self, text: str, line: int) -> _Parsed:
        """Takes the strictly quoted rows at the start, but none if one is ragged, blank or the header."""
        import pyarrow as pa
        import pyarrow.compute as pc
        from pyarrow import csv

        end = self._strict_end(text)
        text = text[:end]
        delimiter, padded = self.dialect
        if delimiter == " " and padded:
            text = "\n".join(" ".join(filter(None, one.split(" "))) for one in re.split("[\r\n]", text))
        elif len(delimiter.encode()) > 1:
            text = text.replace(delimiter, _UNIT_SEPARATOR)
            delimiter = _UNIT_SEPARATOR
        data = text.encode()
        names = [str(i) for i in range(self.width)]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return _Parsed()
        if not table.num_rows:
            return _Parsed(length=end)
        columns = [column.chunk(0) for column in table.combine_chunks().itercolumns()]
        if padded and delimiter != " ":
            columns = [pc.ascii_trim(column, " \t") for column in columns]
        has_blank = _has_row((pc.ascii_trim(column, " \t") for column in columns), [""] * self.width)
        if has_blank or (self.names and _has_row(columns, self.names)):
            return _Parsed()
        return _Parsed(columns, end)

    def _strict_end(self, text: str) -> int:
        """The length of the leading whole rows that every parser reads alike."""
        delimiter, padded = self.dialect
        is_replaced = len(delimiter.encode()) > 1
        if _BYTE_ORDER_MARK in text or (is_replaced and _UNIT_SEPARATOR in text):
            return 0
        if '"' not in text:
            return max(text.rfind("\n"), text.rfind("\r")) + 1
        if padded or is_replaced:
            return 0
        between = re.escape(delimiter)
        cell = rf'(?:{QUOTED}|(?!")[^{between}\r\n]*+)'
        rows = re.match(rf"(?>{cell}(?:{between}{cell})*(?:\r\n?|\n))*", text)
        return rows.end() if rows else 0


def _joined(chunks: Iterable[str], least: int) -> Iterator[str]:
    """The same text, in pieces of at `least` so many characters."""
    held = ""
    for chunk in chunks:
        if len(held := held + chunk) >= least:
            yield held
            held = ""
    yield held


def _has_row(columns: Iterable[pa.Array], cells: Sequence[str]) -> bool:
    import pyarrow.compute as pc

    matches = True
    for column, cell in zip(columns, cells, strict=True):
        matches = pc.and_(matches, pc.equal(column, cell))
        if not pc.any(matches).as_py():
            return False
    return True
