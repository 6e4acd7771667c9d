"""Infers a text file's delimiter, title and header from its first rows."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence

from jaxfront._errors import InputError
from jaxfront._io._text import count_lines
from jaxfront._io.tabular._columns import name_key, shown
from jaxfront._io.tabular._number_layout import is_value, numbers_are_names, only_clean_delimiter, squeezed
from jaxfront._io.tabular._records import Grammar, Record, is_blank

DELIMITERS = (",", "\t", ";", "::", "|")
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


def choose_delimiter(head: str, asked: str | None, *, known_names: Collection[str], numbers: bool) -> str:
    """Returns the delimiter that was `asked` for, or else that of the file that starts with `head`."""
    if asked is not None:
        return _checked(asked)
    return (numbers and _delimiter_of_numbers(head)) or _infer_delimiter(head, _keys(known_names))


def infer_layout(
    head: str,
    delimiter: str,
    *,
    header: bool | None,
    known_names: Collection[str],
    numbers: bool,
    notes: list[str],
) -> Layout:
    """Returns the layout of the file that starts with `head`, or refuses if it could have two.

    `known_names` are column names that the caller expects; they help to tell a header from data. So
    does `numbers`, which says that most cells are numbers.
    """
    known, grammar = _keys(known_names), Grammar(delimiter)
    rows = first_rows(head, grammar)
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
        if numbers:  # No known name marks the header, which may differ from the rows by a last delimiter.
            top = min(top, _first_full_row(list(map(_without_last_blank, rows))))
        if header is None and numbers:
            header = _heads_numbers(rows[top:], notes, line=_line(head, rows[top]))
        elif header is None:
            header = _is_header(rows[top:], known, line=_line(head, rows[top]))
            if not header:
                notes.append("Read the first row as data, not as column names; --header says otherwise.")
    if any(cell != cell.strip(" \t") for cell in rows[top].cells):
        grammar = Grammar(delimiter, padded=True)
        notes.append(f"Ignored the spaces round unquoted cells, as line {_line(head, rows[top])} has them.")
    first = next(grammar.records(head[rows[top].start : rows[top].end]), rows[top]).cells
    if header is False and not (
        _is_title_of_numbers(rows[:top], delimiter, len(first))
        if numbers
        else _is_title(rows[:top], rows[top:])
    ):
        return Layout(grammar, None, len(first), 0)
    if top:
        notes.append(
            f"Skipped the title above the {'rows' if header is False else 'header'} on line "
            f"{_line(head, rows[top])}: {shown(head[: rows[top].start].strip())}."
        )
    if header is False:
        return Layout(grammar, None, len(first), rows[top].start)
    return Layout(grammar, first, len(first), rows[top].end)


def _keys(names: Collection[str]) -> set[str]:
    return {name_key(name) for name in names} - {""}


def _checked(delimiter: str) -> str:
    delimiter = _DELIMITER_WORDS.get(delimiter.lower(), delimiter)
    if not delimiter or any(c in '"\r\n' or c.isalnum() for c in delimiter):
        raise InputError(
            f"--delimiter={shown(delimiter)} cannot separate cells; give one such as , ; :: tab or space."
        )
    return delimiter


def first_rows(head: str, grammar: Grammar) -> list[Record]:
    """Those that are not blank, and enough of them to judge by."""
    filled = (record for record in grammar.records(head) if not is_blank(record.cells))
    return list(itertools.islice(filled, _SAMPLE_ROWS))


def _line(head: str, record: Record) -> int:
    return 1 + count_lines(head[: record.start])


def usual_width(rows: Sequence[Record]) -> tuple[int, int]:
    """Returns the commonest number of cells above one, and how many rows have it."""
    widths = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _infer_delimiter(head: str, known: Collection[str]) -> str:
    """Prefers a delimiter that reveals known names, and then one that gives the most rows one width."""
    scores = {}
    for delimiter in DELIMITERS:
        rows = first_rows(head, Grammar(delimiter)) if delimiter in head else []
        scores[delimiter] = (_named_row(rows, known) is not None, usual_width(rows)[1])
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second] != (False, 0):
        raise InputError(f"both {best!r} and {second!r} could separate its cells; choose with --delimiter.")
    return best


def _delimiter_of_numbers(head: str) -> str | None:
    """Numbers may hold commas and may have only spaces between them, so the rows' widths are not enough."""
    tables = {}
    for delimiter in (*DELIMITERS, " "):
        text = "".join(squeezed([head])) if delimiter == " " else head
        rows = first_rows(text, Grammar(delimiter)) if delimiter in text else []
        width, count = usual_width(rows)
        if count and 2 * count >= len(rows):
            tables[delimiter] = [row.cells for row in rows if len(row.cells) == width]
    return only_clean_delimiter(tables)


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
    width, _ = usual_width(rows)
    return next((i for i, row in enumerate(rows[: _TITLE_ROWS + 1]) if _is_full(row, width)), 0)


def _without_last_blank(row: Record) -> Record:
    return row if row.cells[-1].strip() else row._replace(cells=row.cells[:-1])


def _is_title_of_numbers(rows: Sequence[Record], delimiter: str, width: int) -> bool:
    """Whether `rows` can be neither data, nor the name of one column that has decimal commas."""
    if all(row.cells[0].startswith("#") for row in rows):
        return True
    return (delimiter, width) != (",", 2) and not any(is_value(cell) for row in rows for cell in row.cells)


def _is_title(rows: Sequence[Record], beneath: Sequence[Record]) -> bool:
    """Whether `rows` start with words unlike any first cell `beneath`, and so are no damaged rows of data."""
    firsts = [row.cells[0].strip() for row in beneath]
    are_words, least = any(" " in cell for cell in firsts), min(map(_digits, firsts))

    def is_title(row: Record) -> bool:
        cell, width = row.cells[0].strip(), len(beneath[0].cells)
        is_phrase = " " in cell and not are_words and any(map(str.isalpha, cell))
        if len(row.cells) >= width and is_blank(row.cells[width:]):  # It could be read, if with gaps.
            return is_phrase and is_blank(row.cells[1:])
        is_word = any(map(str.isalpha, cell)) and _digits(cell) < least
        return is_phrase or is_word or cell.startswith(("#", "sep="))

    return bool(rows) and all(map(is_title, rows))


def without_title(head: str, end: int, notes: list[str]) -> str:
    """Blanks the lines before offset `end`, so that the rest keep their numbers."""
    if head[:end].strip():
        notes.append(
            f"Skipped the title above line {1 + count_lines(head[:end])}: {shown(head[:end].strip())}."
        )
    return "\n" * count_lines(head[:end]) + head[end:]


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
        raise _names_or_data(rows[0], line)
    return votes.pop()


def _heads_numbers(rows: Sequence[Record], notes: list[str], line: int) -> bool:
    """Whether the first row is a header, going by the columns that have numbers beneath it."""
    cells = [row.cells for row in rows]
    if (numbered := numbers_are_names(cells)) is None:
        raise _names_or_data(rows[0], line)
    if numbered:
        notes.append(f"Read line {line} as the columns' numbers, not as data; --noheader says otherwise.")
        return True
    columns = itertools.zip_longest(*cells, fillvalue="")
    tops = [
        first
        for first, *beneath in columns
        if first.strip() and 2 * sum(map(is_value, beneath)) >= len(beneath)
    ]
    votes = {not is_value(top) and any(map(str.isalpha, top)) for top in tops}
    if len(votes) > 1:
        raise _names_or_data(rows[0], line)
    return False not in votes


def _names_or_data(row: Record, line: int) -> InputError:
    return InputError(
        f"line {line} ({shown(', '.join(row.cells))}) could be column names or data; "
        "say which with --header or --noheader."
    )
