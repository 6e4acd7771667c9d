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
from jaxfront.io._columns import Block, Tabular, shown
from jaxfront.io._decoding import count_lines
from jaxfront.io._layout import Layout, infer_layout
from jaxfront.io._records import Record, is_blank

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
    notes: list[str],
) -> Tabular:
    """Returns the table in the text that `chunks` make up."""
    chunks = itertools.chain(chunks, ["\n"])  # The last row may lack its line end.
    head = ""
    while len(head) < _HEAD_CHARACTERS and (chunk := next(chunks, None)) is not None:
        head += chunk
    layout = infer_layout(head, delimiter=delimiter, header=header, known_names=known_names, notes=notes)
    body = itertools.chain([head[layout.start :]], chunks)
    line = 1 + count_lines(head[: layout.start])
    return Tabular(layout.names, layout.width, functools.partial(_blocks, body, line, layout, notes), notes)


def _blocks(
    chunks: Iterable[str], line: int, layout: Layout, notes: list[str], indices: Sequence[int]
) -> Iterator[Block]:
    pending = ""
    for chunk in chunks:
        pending += chunk
        end = layout.grammar.strict_end(pending)
        columns = _parse_with_arrow(pending[:end], layout) if end else None
        if columns is not None:
            yield Block(
                [columns[i] for i in indices], functools.partial(_locate, pending[:end], line, layout)
            )
            line, pending = line + count_lines(pending[:end]), pending[end:]
        columns, end = _parse_with_grammar(pending, line, layout, notes)
        yield Block([columns[i] for i in indices], functools.partial(_locate, pending[:end], line, layout))
        line, pending = line + count_lines(pending[:end]), pending[end:]
        if len(pending) > _LONGEST_ROW:
            break
    if pending:
        raise InputError(
            f"the row on line {line} ({shown(pending)}) has a quote that does not close where its cell ends, "
            f"or is over {_LONGEST_ROW:,} characters long; close the quote, and double those inside a cell."
        )


def _is_data(record: Record, layout: Layout) -> bool:
    return not is_blank(record.cells) and record.cells != layout.names


def _locate(text: str, line: int, layout: Layout, row: int) -> str:
    rows = (record for record in layout.grammar.records(text) if _is_data(record, layout))
    return f"line {line + count_lines(text[: next(itertools.islice(rows, row, None)).start])}"


def _parse_with_grammar(text: str, line: int, layout: Layout, notes: list[str]) -> tuple[list[pa.Array], int]:
    """Returns the columns of the whole records at the start of `text`, and where those end."""
    import pyarrow as pa

    # Some programs end the header, or else the rows, with a delimiter.
    least = (
        len(list(itertools.dropwhile(lambda name: not name, reversed(layout.names or [])))) or layout.width
    )
    repeat = "Skipped repeats of the header, such as joined files have."
    rows, end = [], 0
    for record in layout.grammar.records(text):
        cells, end = record.cells, record.end
        if not _is_data(record, layout):
            if cells == layout.names and repeat not in notes:
                notes.append(repeat)
        elif len(cells) < least or not is_blank(cells[layout.width :]):
            raise InputError(
                f"line {line + count_lines(text[: record.start])} "
                f"({shown(text[record.start : end].rstrip())}) has {len(cells)} cell(s) where the table has "
                f"{layout.width}; correct or remove it, quote cells that hold {layout.grammar.delimiter!r}, "
                "or set --delimiter."
            )
        else:
            rows.append(cells + [""] * (layout.width - len(cells)))
    return [pa.array([row[i] for row in rows], pa.string()) for i in range(layout.width)], end


def _parse_with_arrow(text: str, layout: Layout) -> list[pa.Array] | None:
    """Returns the columns of strictly quoted records, or None if some row needs the grammar's judgement."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    delimiter = layout.grammar.delimiter
    if len(delimiter.encode()) > 1:
        if '"' in text or _UNIT_SEPARATOR in text:
            return None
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
        return None
    columns = [column.combine_chunks() for column in table.columns]
    if layout.grammar.padding:
        columns = [pc.ascii_trim(column, layout.grammar.padding) for column in columns]
    blank = _has_row((pc.ascii_trim(column, " \t") for column in columns), [""] * layout.width)
    return None if blank or (layout.names and _has_row(columns, layout.names)) else columns


def _has_row(columns: Iterable[pa.Array], cells: Sequence[str]) -> bool:
    import pyarrow.compute as pc

    matches = True
    for column, cell in zip(columns, cells, strict=True):
        matches = pc.and_(matches, pc.equal(column, cell))
        if not pc.any(matches).as_py():
            return False
    return True
