"""Decides from its first rows how a text table is written."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.files._text import count_lines
from jaxfront._io.tabular._columns import Expected, Tabular, TextFormat
from jaxfront._io.tabular.delimited._body import BodyParser
from jaxfront._io.tabular.delimited._dialect import (
    LONGEST_ROW,
    Dialect,
    Row,
    choose_dialect,
    usual_width,
    whole_lines,
)
from jaxfront._io.tabular.delimited._header import find_top, title_note

_HEAD_CHARACTERS = 1 << 20
_HEAD_LINES = 8
_ONE_NUMBER = re.compile(r"[-+]?([0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3})+),(?P<decimals>[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")


def open_delimited(chunks: Iterable[str], form: TextFormat, expected: Expected, notes: list[str]) -> Tabular:
    """Returns the table in the text that `chunks` make up. What `form` leaves open, the first rows decide."""
    rest = itertools.chain(chunks, ["\n"])  # The last row may lack its line end.
    head = _take_head(rest)
    lines = whole_lines(head)
    dialect, rows = _dialect_and_sample(lines, form, expected)
    if not rows:
        if head.strip(f' \t\r\n"{dialect.delimiter}'):
            raise InputError("its first row opens a quote that never closes, or never ends; correct it.")
        raise InputError("the file is empty; give one that has rows.")

    top, has_header = find_top(rows, form.header, expected)
    first = rows[top]
    if top:
        notes.append(title_note("".join(lines[: first.start]), first.start))
    first_lines = lines[first.start : first.stop]
    if dialect.delimiter != " ":  # The first row shows whether spaces are padding.
        as_written = next(Dialect(dialect.delimiter).rows(first_lines), first).cells
        dialect = dialect._replace(padded=any(cell != cell.strip(" \t") for cell in as_written))
    names = next(dialect.rows(first_lines), first).cells if has_header else None
    width = len(names) if names else usual_width(rows)

    lines_above = first.stop if has_header else first.start
    body = itertools.chain([head[sum(map(len, lines[:lines_above])) :]], rest)
    blocks = functools.partial(BodyParser(dialect, names, width).blocks, body, lines_above + 1)
    return Tabular(names, width, blocks, notes, delimiter=dialect.delimiter)


def _take_head(chunks: Iterator[str]) -> str:
    """Enough of the text to judge by."""
    head = ""
    for chunk in chunks:
        head += chunk
        if len(head) > LONGEST_ROW or (len(head) >= _HEAD_CHARACTERS and count_lines(head) >= _HEAD_LINES):
            break
    return head


def _dialect_and_sample(lines: list[str], form: TextFormat, expected: Expected) -> tuple[Dialect, list[Row]]:
    dialect = choose_dialect(lines, form.delimiter, expected)
    rows = dialect.sample(lines)
    commas_may_be_in_numbers = expected.numbers and form.delimiter is None and dialect.delimiter == ","
    if commas_may_be_in_numbers and _is_one_column(rows, lines, form.decimal):
        dialect = Dialect(";")
        rows = dialect.sample(lines)
    return dialect, rows


def _is_one_column(rows: Sequence[Row], lines: Sequence[str], decimal: str | None) -> bool:
    """`1,5` on every line is two columns or one, unless a header has two names. So is `1,050.5`."""
    pairs = [lines[row.start].strip() for row in rows if len(row.cells) > 1]
    if any(",0" in pair for pair in pairs) and all(map(_THOUSANDS.fullmatch, pairs)):
        return True  # No column has zeros in front. The cells, or `decimal`, then tell what the commas are.
    decimals = [match["decimals"] for pair in pairs if (match := _ONE_NUMBER.fullmatch(pair))]
    if not pairs or len(decimals) < len(pairs):
        return False
    if decimal:
        return decimal not in (".", "point")
    # A program writes a fixed number of decimals, or no zeros at their end.
    if len(set(map(len, decimals))) == 1 or not any(one[1:].endswith("0") for one in decimals):
        raise InputError(
            f"its lines, such as {shown(pairs[0])}, could each be two numbers or one with a decimal comma; "
            f"set {spell('delimiter', ',')} for two, or {spell('decimal', ',')} for one."
        )
    return False
