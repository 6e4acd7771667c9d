"""Streams the rows of delimited text.

`Grammar` defines what the text means. Arrow's parser is far faster, but it lets a stray quote swallow rows
and knows no line numbers, so it gets only the stretches on which the two agree.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from jaxfront._errors import InputError
from jaxfront._io._text import count_lines
from jaxfront._io.tabular._columns import Block, Tabular, shown
from jaxfront._io.tabular._layout import Layout, choose_delimiter, infer_layout
from jaxfront._io.tabular._number_layout import squeezed
from jaxfront._io.tabular._records import Record, is_blank

if TYPE_CHECKING:
    import pyarrow as pa

_HEAD_CHARACTERS = 1 << 20
_LONGEST_ROW = 1 << 24
_UNIT_SEPARATOR = "\x1f"


def open_delimited(
    chunks: Iterable[str],
    *,
    delimiter: str | None,
    header: bool | None,
    known_names: Collection[str],
    numbers: bool,
    notes: list[str],
) -> Tabular:
    """Returns the table in the text that `chunks` make up."""
    chunks = itertools.chain(chunks, ["\n"])  # The last row may lack its line end.
    head = _head(chunks)
    delimiter = choose_delimiter(head, delimiter, known_names=known_names, numbers=numbers)
    if numbers and delimiter == " ":
        chunks = squeezed(itertools.chain([head], chunks))
        head = _head(chunks)
    layout = infer_layout(
        head, delimiter, header=header, known_names=known_names, numbers=numbers, notes=notes
    )
    body = itertools.chain([head[layout.start :]], chunks)
    line = 1 + count_lines(head[: layout.start])
    blocks = functools.partial(_blocks, body, line, layout, notes)
    return Tabular(layout.names, layout.width, blocks, notes, delimiter=delimiter)


def _head(chunks: Iterator[str]) -> str:
    head = ""
    while len(head) < _HEAD_CHARACTERS and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head


def _blocks(
    chunks: Iterable[str], line: int, layout: Layout, notes: list[str], indices: Sequence[int]
) -> Iterator[Block]:
    pending, warned = "", False
    for chunk in chunks:
        pending += chunk
        for fast in (True, False):
            columns, end = (
                _parse_with_arrow(pending, layout)
                if fast
                else _parse_with_grammar(pending, line, layout, notes)
            )
            text, pending = pending[:end], pending[end:]
            lines = count_lines(text)
            if columns:
                locate = functools.partial(_locate, text, line, layout)
                may_span_lines = lines > len(columns[0]) and '"' in text
                if not warned and may_span_lines and (row := _row_holding_rows(columns, layout)) is not None:
                    warned = True
                    notes.append(
                        f"A quoted cell on {locate(row)} runs over several lines and holds what looks like "
                        "a row; it was read as one cell, so check its quotes."
                    )
                yield Block([columns[i] for i in indices], locate)
            line += lines
        if len(pending) > _LONGEST_ROW:
            break
    if pending:
        raise InputError(
            f"the row on line {line} ({shown(pending)}) has a quote that does not close where its cell ends, "
            f"or is over {_LONGEST_ROW:,} characters long; close the quote, and double those inside a cell."
        )


def _row_holding_rows(columns: Sequence[pa.Array], layout: Layout) -> int | None:
    """Finds where two stray quotes may have paired up, which no grammar can tell from one long cell."""
    import pyarrow.compute as pc

    for column in columns:
        delimiters = pc.count_substring(column, layout.grammar.delimiter)
        suspect = pc.and_(pc.match_substring(column, "\n"), pc.greater_equal(delimiters, layout.width - 1))
        if (row := pc.index(suspect, True).as_py()) >= 0:
            return row
    return None


def _is_data(record: Record, layout: Layout) -> bool:
    return not is_blank(record.cells) and record.cells != layout.names


def _locate(text: str, line: int, layout: Layout, row: int) -> str:
    rows = (record for record in layout.grammar.records(text) if _is_data(record, layout))
    return f"line {line + count_lines(text[: next(itertools.islice(rows, row, None)).start])}"


def _parse_with_grammar(text: str, line: int, layout: Layout, notes: list[str]) -> tuple[list[pa.Array], int]:
    """Returns the columns of the whole records at the start of `text`, if any has data, and their end."""
    import pyarrow as pa

    # Some programs end the header, or else the rows, with a delimiter.
    least = (
        len(list(itertools.dropwhile(lambda name: not name, reversed(layout.names or [])))) or layout.width
    )
    repeat = "Skipped repeats of the header, such as joined files have."
    empty = "Skipped rows whose cells are all empty."
    rows, end = [], 0
    for record in layout.grammar.records(text):
        cells, end = record.cells, record.end
        if not _is_data(record, layout):
            if cells == layout.names and repeat not in notes:
                notes.append(repeat)
            elif cells != layout.names and len(cells) > 1 and empty not in notes:
                notes.append(empty)
        elif len(cells) < least or not is_blank(cells[layout.width :]):
            raise InputError(
                f"line {line + count_lines(text[: record.start])} "
                f"({shown(text[record.start : end].rstrip())}) has {len(cells)} cell(s) where the table has "
                f"{layout.width}; correct or remove it, quote cells that hold {layout.grammar.delimiter!r}, "
                "or set --delimiter."
            )
        else:
            rows.append(cells[: layout.width] + [""] * (layout.width - len(cells)))
    return [pa.array(column, pa.string()) for column in zip(*rows, strict=True)], end


def _parse_with_arrow(text: str, layout: Layout) -> tuple[list[pa.Array], int]:
    """Likewise for the strictly quoted records, but takes none if one is ragged, blank or the header."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    end = layout.grammar.strict_end(text)
    text, delimiter = text[:end], layout.grammar.delimiter
    if len(delimiter.encode()) > 1:
        if '"' in text or _UNIT_SEPARATOR in text:
            return [], 0
        text, delimiter = text.replace(delimiter, _UNIT_SEPARATOR), _UNIT_SEPARATOR
    data = b"\n" + text.encode()  # Arrow would take a leading U+FEFF for a byte-order mark.
    names = [str(i) for i in range(layout.width)]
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
    columns = [column.combine_chunks() for column in table.columns]
    if layout.grammar.padding:
        columns = [pc.ascii_trim(column, layout.grammar.padding) for column in columns]
    blank = _has_row((pc.ascii_trim(column, " \t") for column in columns), [""] * layout.width)
    return ([], 0) if blank or (layout.names and _has_row(columns, layout.names)) else (columns, end)


def _has_row(columns: Iterable[pa.Array], cells: Sequence[str]) -> bool:
    import pyarrow.compute as pc

    matches = True
    for column, cell in zip(columns, cells, strict=True):
        matches = pc.and_(matches, pc.equal(column, cell))
        if not pc.any(matches).as_py():
            return False
    return True
