"""Streams the rows of delimited text.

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
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.files._text import count_lines
from jaxfront._io.tabular._columns import Block, Expected, Tabular, TextFormat
from jaxfront._io.tabular.delimited._dialect import (
    LONGEST_ROW,
    QUOTED,
    Dialect,
    Row,
    choose_dialect,
    usual_width,
)
from jaxfront._io.tabular.delimited._header import find_top

if TYPE_CHECKING:
    import pyarrow as pa

_HEAD_CHARACTERS, _HEAD_LINES = 1 << 20, 8
# Each block costs some microseconds a column, so a wide table gets longer ones.
_BLOCK_CHARACTERS_PER_COLUMN = 1 << 10
_ONE_NUMBER = re.compile(r"[-+]?([0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3})+),(?P<decimals>[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_UNIT_SEPARATOR = "\x1f"
_MARK = "\ufeff"


def open_delimited(chunks: Iterable[str], form: TextFormat, expected: Expected, notes: list[str]) -> Tabular:
    """Returns the table in the text that `chunks` make up. What `form` leaves open, the first rows decide."""
    chunks = itertools.chain(chunks, ["\n"])  # The last row may lack its line end.
    head = ""
    for chunk in chunks:
        head += chunk
        if len(head) > LONGEST_ROW or (len(head) >= _HEAD_CHARACTERS and count_lines(head) >= _HEAD_LINES):
            break
    lines = _whole_lines(head)
    dialect = choose_dialect(lines, form.delimiter, expected)
    rows = dialect.sample(lines)
    may_be_pairs = expected.numbers and form.delimiter is None and dialect.delimiter == ","
    if may_be_pairs and _is_one_column(rows, lines, form.decimal):
        dialect = Dialect(";")
        rows = dialect.sample(lines)
    if not rows:
        if head.strip(f' \t\r\n"{dialect.delimiter}'):
            raise InputError("its first row opens a quote that never closes, or never ends; correct it.")
        raise InputError("the file is empty; give one that has rows.")

    top, has_header = find_top(rows, form.header, expected)
    first = rows[top]
    if top:
        title = "".join(lines[: first.start]).strip()
        notes.append(f"Skipped the title above line {first.start + 1}: {shown(title)}.")
    own_lines = lines[first.start : first.stop]
    if dialect.delimiter != " ":  # The first row shows whether spaces are padding.
        as_written = next(Dialect(dialect.delimiter).rows(own_lines), first).cells
        dialect = dialect._replace(padded=any(cell != cell.strip(" \t") for cell in as_written))
    names = next(dialect.rows(own_lines), first).cells if has_header else None
    table = _Table(dialect, names, len(names) if names else usual_width(rows))
    above = first.stop if has_header else first.start
    body = itertools.chain([head[sum(map(len, lines[:above])) :]], chunks)
    blocks = functools.partial(table.blocks, body, above + 1)
    return Tabular(table.names, table.width, blocks, notes, delimiter=dialect.delimiter)


def _whole_lines(text: str) -> list[str]:
    lines = io.StringIO(text, newline="").readlines()
    return lines if text.endswith(("\n", "\r")) else lines[:-1]


def _is_one_column(rows: Sequence[Row], lines: Sequence[str], decimal: str | None) -> bool:
    """`1,5` on every line is two columns or one, unless a header has two names. So is `1,050.5`."""
    pairs = [lines[row.start].strip() for row in rows if len(row.cells) > 1]
    if any(",0" in pair for pair in pairs) and all(map(_THOUSANDS.fullmatch, pairs)):
        return True  # No column has zeros in front. The cells, or `decimal`, then tell what the commas are.
    decimals = [match["decimals"] for pair in pairs if (match := _ONE_NUMBER.fullmatch(pair))]
    # A program writes a fixed number of decimals, or no zeros at their end.
    is_regular = len(set(map(len, decimals))) == 1 or not any(one[1:].endswith("0") for one in decimals)
    if not pairs or len(decimals) < len(pairs) or not (is_regular or decimal) or decimal in (".", "point"):
        return False
    if decimal is None:
        raise InputError(
            f"its lines, such as {shown(pairs[0])}, could each be two numbers or one with a decimal comma; "
            f"set {spell('delimiter', ',')} for two, or {spell('decimal', ',')} for one."
        )
    return True


@dataclasses.dataclass(frozen=True)
class _Table:
    """`names` is None if there is no header."""

    dialect: Dialect
    names: list[str] | None
    width: int

    def blocks(self, chunks: Iterable[str], line: int, indices: Sequence[int]) -> Iterator[Block]:
        """`line` is the number of the first line in `chunks`."""
        pending = ""
        for chunk in _joined(chunks, min(self.width * _BLOCK_CHARACTERS_PER_COLUMN, LONGEST_ROW)):
            pending += chunk
            for parse in (self._parse_regular, self._parse_any):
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
        bare = first.removeprefix(_MARK).strip('"') if first.startswith(_MARK) else first
        return self.names is None or bare != self.names[0] or row.cells[1:] != self.names[1:]

    def _locate(self, text: str, line: int, index: int) -> str:
        rows = filter(self._is_data, self.dialect.rows(_whole_lines(text)))
        return f"line {line + next(itertools.islice(rows, index, None)).start}"

    def _refuse_paired_quotes(self, text: str, line: int) -> None:
        """Two stray quotes make one cell of the rows between them. Then every line has a row's delimiters."""
        delimiter, padded = self.dialect
        is_prose = f"{delimiter} " in text and not padded
        counts = (one.count(delimiter) for one in io.StringIO(text, newline="") if one.strip())
        if self.width == 1 or is_prose or any(count != self.width - 1 for count in counts):
            return
        for row in self.dialect.rows(_whole_lines(text)):
            if row.stop - row.start > 1:
                raise InputError(
                    f"lines {line + row.start} to {line + row.stop - 1} could be one row with a quoted cell, "
                    "or several with a stray quote at each end; remove the stray quotes or, if it is one "
                    "row, save the table as Parquet."
                )

    def _parse_any(self, text: str, line: int) -> tuple[list[pa.Array], int]:
        """Returns the columns of the whole rows at the start of `text`, if any has data, and their end."""
        import pyarrow as pa

        # Some programs end the header, or else the rows, with a delimiter.
        least = max((count for count, name in enumerate(self.names or (), 1) if name), default=self.width)
        lines, kept, stop = _whole_lines(text), [], 0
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
        return columns, sum(map(len, lines[:stop]))

    def _parse_regular(self, text: str, line: int) -> tuple[list[pa.Array], int]:
        """Likewise for the strictly quoted rows, but takes none if one is ragged, blank or the header."""
        import pyarrow as pa
        import pyarrow.compute as pc
        from pyarrow import csv

        end = self._strict_end(text)
        text, (delimiter, padded) = text[:end], self.dialect
        if delimiter == " " and padded:
            text = "\n".join(" ".join(filter(None, one.split(" "))) for one in re.split("[\r\n]", text))
        elif len(delimiter.encode()) > 1:
            text, delimiter = text.replace(delimiter, _UNIT_SEPARATOR), _UNIT_SEPARATOR
        data, names = text.encode(), [str(i) for i in range(self.width)]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return [], 0
        if not table.num_rows:
            return [], end
        columns = [column.chunk(0) for column in table.combine_chunks().itercolumns()]
        if padded and delimiter != " ":
            columns = [pc.ascii_trim(column, " \t") for column in columns]
        has_blank = _has_row((pc.ascii_trim(column, " \t") for column in columns), [""] * self.width)
        return ([], 0) if has_blank or (self.names and _has_row(columns, self.names)) else (columns, end)

    def _strict_end(self, text: str) -> int:
        """The length of the leading whole rows that every parser reads alike."""
        delimiter, padded = self.dialect
        is_replaced = len(delimiter.encode()) > 1
        if _MARK in text or (is_replaced and _UNIT_SEPARATOR in text):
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
