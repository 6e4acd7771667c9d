"""Infers a text file's delimiter, title and header from its first rows."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence

from jaxfront._errors import InputError
from jaxfront.io._columns import name_key, shown
from jaxfront.io._decoding import count_lines
from jaxfront.io._records import Grammar, Record, is_blank

_DELIMITERS = (",", "\t", ";", "::", "|")
_DELIMITER_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_SAMPLE_ROWS = 200
_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# How much of a cell is digits. A header's cell has less than the cells beneath it.
_WORD, _MIXED, _NUMERIC = range(3)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read the rows, which begin at offset `start` of the text. `names` is None with no header."""

    grammar: Grammar
    names: list[str] | None
    width: int
    start: int


def infer_layout(
    head: str, *, delimiter: str | None, header: bool | None, known_names: Collection[str], notes: list[str]
) -> Layout:
    """Returns the layout of the file that starts with `head`, or refuses if it could have two.

    `known_names` are column names that the caller expects; they help to tell a header from data.
    """
    known = {name_key(name) for name in known_names} - {""}
    delimiter = _infer_delimiter(head, known) if delimiter is None else _checked(delimiter)
    grammar = Grammar(delimiter)
    rows = _sample(head, grammar)
    if not rows:
        if head.strip(f' \t\r\n"{delimiter}'):
            raise InputError("its first row opens a quote that never closes, or never ends; correct it.")
        raise InputError("the file is empty; give one that has rows.")

    top = _named_row(rows, known)
    if top is not None and sum(_is_full(row, len(rows[top].cells)) for row in rows[:top]) > 1:
        # One such row may be a title with a comma in it. More may well be data.
        if header is None:
            raise InputError(
                f"line {_line(head, rows[top])} looks like a header, but the rows above it look like data; "
                "remove them, or say what the first row is with --header or --noheader."
            )
        top = None
    if top is None:
        top = _first_full_row(rows)
        if header is None:
            header = _is_header(rows[top:], known, line=_line(head, rows[top]))
            if not header:
                notes.append("Read the first row as data, not as column names; --header says otherwise.")
    if any(cell != cell.strip(" \t") for cell in rows[top].cells):
        grammar = Grammar(delimiter, padded=True)
        notes.append(f"Ignored the spaces round unquoted cells, as line {_line(head, rows[top])} has them.")
    first = next(grammar.records(head[rows[top].start : rows[top].end]), rows[top]).cells
    if header is False:
        return Layout(grammar, None, len(first), 0)
    if top:
        notes.append(
            f"Skipped the title above the header on line {_line(head, rows[top])}: "
            f"{shown(head[: rows[top].start].strip())}."
        )
    return Layout(grammar, first, len(first), rows[top].end)


def _checked(delimiter: str) -> str:
    delimiter = _DELIMITER_WORDS.get(delimiter.lower(), delimiter)
    if not delimiter or any(c in '"\r\n' or c.isalnum() for c in delimiter):
        raise InputError(
            f"--delimiter={shown(delimiter)} cannot separate cells; give one such as , ; :: tab or space."
        )
    return delimiter


def _sample(head: str, grammar: Grammar) -> list[Record]:
    filled = (record for record in grammar.records(head) if not is_blank(record.cells))
    return list(itertools.islice(filled, _SAMPLE_ROWS))


def _line(head: str, record: Record) -> int:
    return 1 + count_lines(head[: record.start])


def _usual_width(rows: Sequence[Record]) -> tuple[int, int]:
    """Returns the commonest number of cells above one, and how many rows have it."""
    widths = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _infer_delimiter(head: str, known: Collection[str]) -> str:
    """Prefers a delimiter that reveals known names, and then one that gives the most rows one width."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = _sample(head, Grammar(delimiter)) if delimiter in head else []
        scores[delimiter] = (_named_row(rows, known) is not None, _usual_width(rows)[1])
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second] != (False, 0):
        raise InputError(f"both {best!r} and {second!r} could separate its cells; choose with --delimiter.")
    return best


def _named_row(rows: Sequence[Record], known: Collection[str]) -> int | None:
    """Finds a row with two known names. One alone could be an id, or a word of a title."""
    for index, row in enumerate(rows[: _TITLE_ROWS + 1]):
        if len({name_key(cell) for cell in row.cells}.intersection(known)) >= 2:
            return index
    return None


def _is_full(row: Record, width: int) -> bool:
    """A title is not: it has another width, or one cell that a spreadsheet has padded out."""
    return len(row.cells) == width and (width == 1 or not is_blank(row.cells[1:]))


def _first_full_row(rows: Sequence[Record]) -> int:
    width, _ = _usual_width(rows)
    return next((i for i, row in enumerate(rows[: _TITLE_ROWS + 1]) if _is_full(row, width)), 0)


def _digits(cell: str) -> int:
    return _NUMERIC if _NUMBER.fullmatch(cell) else _MIXED if any(map(str.isdigit, cell)) else _WORD


def _is_header(rows: Sequence[Record], known: Collection[str], line: int) -> bool:
    """Lets each column say whether its first cell is like those beneath it. They must not disagree."""
    votes = set()
    for cells in itertools.zip_longest(*(row.cells for row in rows), fillvalue=""):
        first, beneath = cells[0].strip(), {cell.strip() for cell in cells[1:]} - {""}
        if not first:
            continue
        if name_key(first) in known or _digits(first) < min(map(_digits, beneath), default=_WORD):
            votes.add(True)
        elif first in beneath or _digits(first) != _WORD:
            votes.add(False)
    if len(votes) != 1:
        raise InputError(
            f"line {line} ({shown(', '.join(rows[0].cells))}) could be column names or data; "
            "say which with --header or --noheader."
        )
    return votes.pop()
