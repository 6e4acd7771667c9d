"""What a table's being one of numbers tells about its delimiter and its header."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxfront._io.tabular._numbers import NUMBER

Rows = Sequence[Sequence[str]]

_VALUE = re.compile(rf"{NUMBER.pattern}|\[[^\]]*\]|(?i:[-+]?(nan|inf(inity)?))")
_YEARS = range(1800, 2200)
_SPARE_SPACES = re.compile(r" (?:(?<![^ \r\n] ) *| *(?=[\r\n]))")


def is_value(cell: str) -> bool:
    """Whether a cell is a number or a list."""
    return _VALUE.fullmatch(cell.strip()) is not None


def squeezed(chunks: Iterable[str]) -> Iterator[str]:
    """Text that ends in a line end, with one space where several line its columns up."""
    held = ""
    for chunk in chunks:
        text = held + chunk
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        yield _SPARE_SPACES.sub("", text[:end])
        held = text[end:]


def only_clean_delimiter(tables: Mapping[str, Rows]) -> str | None:
    """Of the delimiters that split the text into `tables`, the only one that leaves no cells joined.

    Split at its commas, `1,5;2,5` has the cell `5;2`. Split at its semicolons, it has only numbers.
    """

    def joins(cell: str, rival: str) -> bool:
        # Any text may have spaces.
        return rival in cell and not is_value(cell) and (rival != " " or all(map(is_value, cell.split())))

    def is_clean(delimiter: str) -> bool:
        rows, rivals = tables[delimiter], tables.keys() - {delimiter}
        joined = sum(any(joins(cell, rival) for rival in rivals for cell in row) for row in rows)
        return 2 * joined < len(rows) and any(map(is_value, rows[-1]))

    clean = list(filter(is_clean, tables))
    return clean[0] if len(clean) == 1 else None


def numbers_are_names(rows: Rows) -> bool | None:
    """Whether the first row's numbers name the columns: pandas's 0, 1, 2, or years. None if it is unclear."""
    first = [cell.strip() for cell in rows[0]]
    numbered = [i for i, cell in enumerate(first) if is_value(cell)]
    if not numbered or not all(first[i].isdecimal() and len(first[i]) < 10 for i in numbered):
        return False
    if not first[0] and len(rows) > 1 and all(row[0].strip() for row in rows[1:]):
        return True  # The corner above an index.
    start = int(first[numbered[0]])
    counts = [int(first[i]) for i in numbered] == list(range(start, start + len(numbered)))
    beneath = [row[i].strip() for row in rows[1:] for i in numbered if i < len(row)]
    fractions = bool(beneath) and not any(cell.lstrip("+-").isdecimal() for cell in beneath)
    if counts and start == 0 and fractions:
        return True
    like_names = (counts and (start == 0 or start in _YEARS)) or (fractions and len(rows) > 2)
    return None if like_names and len(numbered) > 1 else False
