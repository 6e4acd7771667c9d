"""Where a text table starts, and whether its first row names the columns. What could be either is refused.

A title may have up to 20 rows. The first row beneath it is a header if it holds names that the reader knows,
or words above numbers, and is data if it looks like the rows beneath it. Each column votes, and the votes
must agree. A first row of `0,1,2` above fractions is pandas's header, but other whole numbers that count
upwards could be either.
"""

import enum
import itertools
import re
from collections.abc import Collection, Sequence

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._columns import Expected, name_key
from jaxfront._io.tabular._numbers import is_value
from jaxfront._io.tabular.delimited._dialect import TITLE_ROWS, Row, named_row, usual_width

_YEARS = range(1800, 2200)


class _Digits(enum.IntEnum):
    """How much of a cell is digits. A header's cell has less than the cells beneath it."""

    NONE = 0
    SOME = 1
    ALL = 2


class _Vote(enum.Flag):
    """What the first row could be."""

    ABSTAIN = 0
    HEADER = 1
    DATA = 2


def find_top(rows: Sequence[Row], header: bool | None, expected: Expected) -> tuple[int, bool]:
    """Returns the index of the first row below any title, and whether that row is a header."""
    known = expected.name_keys()
    top = named_row(rows, known)
    if top is not None and sum(_is_full(row.cells, len(rows[top].cells)) for row in rows[:top]) > 1:
        # One such row may be a title with a comma in it. More may well be data.
        if header is None:
            raise InputError(
                f"line {rows[top].start + 1} looks like a header, but the rows above it look like data; "
                f"remove them, or say what the first row is with {header_options()}."
            )
        top = None
    if top is None:
        top = _first_full_row(rows) if usual_width(rows) > 1 else _top_of_one_column(rows, known)
        if header is None:
            header = _is_header(rows[top:], known, expected.numbers)
    if header is False and not all(_is_title(row.cells, rows[top:], expected.numbers) for row in rows[:top]):
        return 0, False
    return top, header is not False


def header_options() -> str:
    """The two ways to say what the first row is, for a message."""
    return f"{spell('header', True)} or {spell('header', False)}"


def title_note(title: str, lines: int) -> str:
    return f"Skipped the title above line {lines + 1}: {shown(title.strip())}."


def _is_full(cells: Sequence[str], width: int) -> bool:
    """A title is not: it has another width, or one cell that a spreadsheet has padded out."""
    return len(cells) == width and (width == 1 or any(map(str.strip, cells[1:])))


def _has_letter(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def _is_phrase(cell: str) -> bool:
    has_words = " " in cell.strip() and _has_letter(cell) and not is_value(cell)
    return has_words or cell.startswith("sep=")  # Excel's line that names the delimiter


def _digits(cell: str) -> _Digits:
    if is_value(cell):
        return _Digits.ALL
    if not any(map(str.isdigit, cell)):
        return _Digits.NONE
    return _Digits.SOME if _has_letter(cell) else _Digits.ALL


def _first_full_row(rows: Sequence[Row]) -> int:
    # The header may differ from the rows by a delimiter at the end of the line.
    shortened = [row if row.cells[-1].strip() else row._replace(cells=row.cells[:-1]) for row in rows]
    full: list[int] = []
    for table in (rows, shortened):
        if (width := usual_width(table)) > 1:
            full += [index for index, row in enumerate(table[: TITLE_ROWS + 1]) if _is_full(row.cells, width)]
    return min(full, default=0)


def _top_of_one_column(rows: Sequence[Row], known: Collection[str]) -> int:
    """Here a title has the table's width. Only its words tell it from cells that have none."""
    texts = [" ".join(row.cells) for row in rows]
    are_phrases = [_is_phrase(text) and name_key(text) not in known for text in texts]
    top = are_phrases.index(False) if False in are_phrases else 0
    if not 0 < top <= TITLE_ROWS or (any(are_phrases[top:]) and name_key(texts[top]) not in known):
        return 0
    last = rows[top - 1].cells
    is_name = len(last) == 1 and not last[0].startswith("#") and is_value(rows[top].cells[0])
    return top - 1 if is_name else top


def _is_title(cells: Sequence[str], beneath: Sequence[Row], numbers: bool) -> bool:
    """Whether a row above a table with no header is surely no damaged row of that table."""
    first = cells[0].strip()
    if numbers:
        return first.startswith("#") or not any(map(is_value, cells))
    first_column = [row.cells[0].strip() for row in beneath]
    is_phrase = _is_phrase(" ".join(cells)) and not any(" " in cell for cell in first_column)
    width = len(beneath[0].cells)
    if len(cells) >= width > 1 and not "".join(cells[width:]).strip():  # It could be read, if with gaps.
        return is_phrase and not "".join(cells[1:]).strip()
    is_word = _has_letter(first) and _digits(first) < min(map(_digits, first_column))
    return is_word or first.startswith("#") or (is_phrase and _digits(first) != _Digits.ALL)


def _is_header(rows: Sequence[Row], known: Collection[str], numbers: bool) -> bool:
    stripped = ([cell.strip() for cell in row.cells] for row in rows)
    columns = list(itertools.zip_longest(*stripped, fillvalue=""))
    votes = _vote_on_counting(columns, numbers)
    if not votes:
        for first, *beneath in columns:
            if name_key(first) in known:
                votes |= _Vote.HEADER
            elif first:
                votes |= _vote_of_numbers(first, beneath) if numbers else _vote_of_ids(first, beneath)
    if votes == _Vote.DATA:
        return False
    if votes == _Vote.HEADER or (numbers and not votes):
        return True
    raise InputError(
        f"line {rows[0].start + 1} ({shown(', '.join(rows[0].cells))}) could be column names or data; "
        f"say which with {header_options()}."
    )


def _vote_of_numbers(first: str, beneath: Sequence[str]) -> _Vote:
    if 2 * sum(map(is_value, beneath)) < len(beneath):
        return _Vote.ABSTAIN
    return _Vote.HEADER if _has_letter(first) and not is_value(first) else _Vote.DATA


def _vote_of_ids(first: str, beneath: Sequence[str]) -> _Vote:
    own = _digits(first)
    others = sorted(map(_digits, filter(None, beneath)))
    if others and own < others[0]:
        return _Vote.HEADER
    is_usual = own != _Digits.NONE and (not others or own >= others[len(others) // 2])
    return _Vote.DATA if is_usual or first in beneath else _Vote.ABSTAIN


def _vote_on_counting(columns: Sequence[Sequence[str]], numbers: bool) -> _Vote:
    """The vote on a first row that could number the columns: pandas's 0, 1, 2, R's V1, V2, or years."""
    prefixes: set[str] = set()
    firsts: list[int] = []
    beneath: list[str] = []
    for column in columns:
        if match := re.fullmatch(r"(\D*)([0-9]{1,9})", column[0]):
            prefixes.add(match[1])
            firsts.append(int(match[2]))
            beneath += column[1:]
    if len(prefixes) != 1 or sum(is_value(column[0]) for column in columns) > len(firsts):
        return _Vote.ABSTAIN
    start = firsts[0]
    counts_up = firsts == list(range(start, start + len(firsts)))

    if prefix := prefixes.pop():
        are_names = _has_letter(prefix) and len(firsts) == len(columns) > 1 and counts_up and start <= 1
        are_unlike_beneath = beneath and not any(cell.startswith(prefix) for cell in beneath)
        return _Vote.HEADER if are_names and are_unlike_beneath else _Vote.ABSTAIN

    no_whole_beneath = bool(beneath) and not any(cell.lstrip("+-").isdecimal() for cell in beneath)
    has_index = not columns[0][0] and bool(beneath) and all(columns[0][1:])
    if (counts_up and start == 0 and no_whole_beneath) or (has_index and (counts_up or no_whole_beneath)):
        return _Vote.HEADER
    could_be_names = counts_up and (start == 0 or (numbers and start in _YEARS))
    stands_out = numbers and no_whole_beneath and len(columns[0]) > 2
    return _Vote.HEADER | _Vote.DATA if len(firsts) > 1 and (could_be_names or stands_out) else _Vote.ABSTAIN
