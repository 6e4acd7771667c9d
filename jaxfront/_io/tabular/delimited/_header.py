"""Where a text table starts, and whether its first row names the columns. What could be either is refused."""

import itertools
import re
from collections.abc import Collection, Sequence

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._columns import Expected, name_key
from jaxfront._io.tabular._numbers import is_value
from jaxfront._io.tabular.delimited._dialect import TITLE_ROWS, Row, named_row, usual_width

# How much of a cell is digits. A header's cell has less than the cells beneath it.
_WORD, _MIXED, _NUMBER = range(3)
_YEARS = range(1800, 2200)


def find_top(rows: Sequence[Row], header: bool | None, expected: Expected) -> tuple[int, bool]:
    """Returns the index of the first row below any title, and whether that row is a header."""
    known, numbers = expected.name_keys(), expected.numbers
    top = named_row(rows, known)
    if top is not None and sum(_is_full(row.cells, len(rows[top].cells)) for row in rows[:top]) > 1:
        # One such row may be a title with a comma in it. More may well be data.
        if header is None:
            raise InputError(
                f"line {rows[top].start + 1} looks like a header, but the rows above it look like data; "
                f"remove them, or say what the first row is with {_either()}."
            )
        top = None
    if top is None:
        top = _first_full_row(rows) if usual_width(rows) > 1 else _top_of_one_column(rows, known)
        if header is None:
            header = _is_header(rows[top:], known, numbers)
    if header is False and not all(_is_title(row.cells, rows[top:], numbers) for row in rows[:top]):
        return 0, False
    return top, header is not False


def _either() -> str:
    return f"{spell('header', True)} or {spell('header', False)}"


def _is_full(cells: Sequence[str], width: int) -> bool:
    """A title is not: it has another width, or one cell that a spreadsheet has padded out."""
    return len(cells) == width and (width == 1 or any(map(str.strip, cells[1:])))


def _is_phrase(cell: str) -> bool:
    has_words = " " in cell.strip() and any(map(str.isalpha, cell)) and not is_value(cell)
    return has_words or cell.startswith("sep=")  # Excel's line that names the delimiter


def _first_full_row(rows: Sequence[Row]) -> int:
    # The header may differ from the rows by a delimiter at the end of the line.
    shortened = [row if row.cells[-1].strip() else row._replace(cells=row.cells[:-1]) for row in rows]
    tops: list[int] = []
    for table in (rows, shortened):
        width = usual_width(table)
        full = (index for index, row in enumerate(table[: TITLE_ROWS + 1]) if _is_full(row.cells, width))
        tops += itertools.islice(full, int(width > 1))
    return min(tops, default=0)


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
    first, width = cells[0].strip(), len(beneath[0].cells)
    if numbers:
        return first.startswith("#") or not any(map(is_value, cells))
    firsts = [row.cells[0].strip() for row in beneath]
    is_phrase = _is_phrase(" ".join(cells)) and not any(" " in cell for cell in firsts)
    if len(cells) >= width > 1 and not "".join(cells[width:]).strip():  # It could be read, if with gaps.
        return is_phrase and not "".join(cells[1:]).strip()
    is_word = any(map(str.isalpha, first)) and _digits(first) < min(map(_digits, firsts))
    return is_word or first.startswith("#") or (is_phrase and _digits(first) != _NUMBER)


def _digits(cell: str) -> int:
    if is_value(cell):
        return _NUMBER
    if not any(map(str.isdigit, cell)):
        return _WORD
    return _MIXED if any(map(str.isalpha, cell)) else _NUMBER


def _is_header(rows: Sequence[Row], known: Collection[str], numbers: bool) -> bool:
    """Lets each column say whether its first cell is like those beneath it. They must not disagree."""
    stripped = ([cell.strip() for cell in row.cells] for row in rows)
    columns = list(itertools.zip_longest(*stripped, fillvalue=""))
    if not (votes := _counted_names(columns, numbers)):
        vote = _vote_of_numbers if numbers else _vote_of_ids
        for first, *beneath in columns:
            votes |= {True} if name_key(first) in known else vote(first, beneath) if first else set()
    if len(votes) == 1:
        return votes.pop()
    if numbers and not votes:
        return True
    raise InputError(
        f"line {rows[0].start + 1} ({shown(', '.join(rows[0].cells))}) could be column names or data; "
        f"say which with {_either()}."
    )


def _vote_of_numbers(first: str, beneath: Sequence[str]) -> set[bool]:
    if 2 * sum(map(is_value, beneath)) < len(beneath):
        return set()
    return {not is_value(first) and any(map(str.isalpha, first))}


def _vote_of_ids(first: str, beneath: Sequence[str]) -> set[bool]:
    own, others = _digits(first), sorted(map(_digits, filter(None, beneath)))
    if others and own < others[0]:
        return {True}
    is_usual = own != _WORD and (not others or own >= others[len(others) // 2])
    return {False} if is_usual or first in beneath else set()


def _counted_names(columns: Sequence[Sequence[str]], numbers: bool) -> set[bool]:
    """The votes on a first row that could number the columns: pandas's 0, 1, 2, R's V1, V2, or years."""
    matches = [re.fullmatch(r"(\D*)([0-9]{1,9})", column[0]) for column in columns]
    numbered = [(match, column) for match, column in zip(matches, columns, strict=True) if match]
    prefixes = {match[1] for match, _ in numbered}
    if len(prefixes) != 1 or sum(is_value(column[0]) for column in columns) > len(numbered):
        return set()
    start = int(numbered[0][0][2])
    counts = all(int(match[2]) == number for number, (match, _) in enumerate(numbered, start))
    beneath = [cell for _, column in numbered for cell in column[1:]]
    if prefix := prefixes.pop():
        is_unlike = bool(beneath) and not any(cell.startswith(prefix) for cell in beneath)
        are_names = any(map(str.isalpha, prefix)) and len(numbered) == len(columns) > 1
        return {True} if are_names and counts and start <= 1 and is_unlike else set()

    none_whole = bool(beneath) and not any(cell.lstrip("+-").isdecimal() for cell in beneath)
    is_above_index = not columns[0][0] and bool(beneath) and all(columns[0][1:])
    if (counts and start == 0 and none_whole) or (is_above_index and (counts or none_whole)):
        return {True}
    like_names = counts and (start == 0 or (numbers and start in _YEARS))
    like_names |= numbers and none_whole and len(columns[0]) > 2
    return {True, False} if like_names and len(numbered) > 1 else set()
