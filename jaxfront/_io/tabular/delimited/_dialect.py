"""How a text file sets its cells apart. The `csv` module splits them.

Each of the `DELIMITERS` is tried on the first 200 rows, and one must win.
"""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io.tabular._columns import Expected, name_key
from jaxfront._io.tabular._numbers import is_value

LONGEST_ROW = 1 << 24
TITLE_ROWS = 20
# The atomic group stands in for a possessive one, which loses its place before Python 3.11.5.
QUOTED = r'"(?>[^"]*+(?:""[^"]*+)*)"'
DELIMITERS = (",", "\t", ";", "::", "|")
_DELIMITER_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 20_000
_FEWEST_SAMPLE_ROWS = 8


class Row(NamedTuple):
    """The cells of `lines[start:stop]`."""

    cells: list[str]
    start: int
    stop: int

    def is_blank(self) -> bool:
        return not "".join(self.cells).strip(" \t")


class Dialect(NamedTuple):
    """RFC 4180 with any delimiter. If `padded`, spaces round a cell are layout and not part of it."""

    delimiter: str
    padded: bool = False

    def rows(self, lines: Sequence[str]) -> Iterator[Row]:
        """Yields the rows, up to the first with a quote that does not close where its cell ends."""
        # The module takes one character, and no text holds this one.
        between = self.delimiter if len(self.delimiter) == 1 else "\0"
        source = (line.replace(self.delimiter, between) for line in itertools.chain(lines, [""]))
        reader = csv.reader(source, delimiter=between, skipinitialspace=self.padded, strict=not self.padded)
        start = 0
        while start < len(lines):
            users_limit = csv.field_size_limit(LONGEST_ROW)
            try:
                cells = next(reader)
            except csv.Error:
                if reader.line_num > start + 1:
                    return
                cells = self._unquoted(lines[start])
            finally:
                csv.field_size_limit(users_limit)
            if (stop := reader.line_num) > len(lines):
                return
            if between != self.delimiter:
                cells = [cell.replace(between, self.delimiter) for cell in cells]
            yield Row(self._trimmed(cells, "".join(lines[start:stop])) if self.padded else cells, start, stop)
            start = stop

    def _unquoted(self, line: str) -> list[str]:
        """Files that never quote hold cells like `"Weird Al" Live`. Closed on its line, that hides no row."""
        cells = line.rstrip("\r\n").split(self.delimiter)
        return [cell[1:-1].replace('""', '"') if re.fullmatch(QUOTED, cell) else cell for cell in cells]

    def _trimmed(self, cells: list[str], text: str) -> list[str]:
        def is_quoted(cell: str) -> bool:
            return '"' + cell.replace('"', '""') + '"' in text

        if self.delimiter == " " and cells and not cells[-1] and not text.rstrip().endswith('"'):
            cells = cells[:-1]
        if " " not in text and "\t" not in text:
            return cells
        return [cell if (bare := cell.strip(" \t")) == cell or is_quoted(cell) else bare for cell in cells]

    def sample(self, lines: Sequence[str]) -> list[Row]:
        """The first rows that are not blank: enough to judge by, and few if they are wide."""
        rows: list[Row] = []
        for row in itertools.filterfalse(Row.is_blank, self.rows(lines)):
            rows.append(row)
            if len(rows) >= min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(row.cells), _FEWEST_SAMPLE_ROWS)):
                break
        return rows


_SPACES = Dialect(" ", padded=True)


def whole_lines(text: str) -> list[str]:
    """The lines that have their line end, with it."""
    lines = io.StringIO(text, newline="").readlines()
    return lines if text.endswith(("\n", "\r")) else lines[:-1]


def usual_width(rows: Sequence[Row]) -> int:
    """The number of cells that most rows have, from the first such row on. It is 1 if there is none."""
    widths = [len(row.cells) for row in rows]
    counts = collections.Counter(width for width in widths if width > 1)
    width, count = counts.most_common(1)[0] if counts else (1, 0)
    return width if count and 2 * count >= len(widths) - widths.index(width) else 1


def named_row(rows: Sequence[Row], known: Collection[str]) -> int | None:
    """Finds a row with two known names. One alone could be an id, or a word of a title."""
    for index, row in enumerate(rows[: TITLE_ROWS + 1] if known else ()):
        if len({name_key(cell) for cell in row.cells}.intersection(known)) >= 2:
            return index
    return None


def choose_dialect(lines: Sequence[str], asked: str | None, expected: Expected) -> Dialect:
    """The dialect that was `asked` for, or else the one that fits the first `lines` best. It allows padding.

    Any text has spaces, so they separate only numbers, or a table that would otherwise be too narrow.
    """
    if asked is not None:
        delimiter = _checked(asked)
        return Dialect(delimiter, padded=delimiter != " " or expected.numbers or _is_lined_up(lines))
    start = "".join(lines[: 2 * _SAMPLE_ROWS])
    dialects = [Dialect(delimiter, padded=True) for delimiter in DELIMITERS if delimiter in start]
    if len(dialects) == 1 and " " not in start:
        return dialects[0]
    samples = {dialect: dialect.sample(lines) for dialect in dialects}
    is_too_narrow = max(map(usual_width, samples.values()), default=1) < expected.least_width
    if " " in start and (expected.numbers or is_too_narrow):
        rows = _SPACES.sample(lines)
        # A header that spaces do not split, over cells that hold several numbers, is no title.
        if not (rows and len(rows[0].cells) == 1 and any(map(_has_header, samples.values()))):
            samples[_SPACES] = rows
    fits = _fits(samples, expected)
    if _SPACES in fits and not (fits[_SPACES].separates_numbers or is_too_narrow):
        del fits[_SPACES]
    ranked = sorted(fits, key=fits.__getitem__, reverse=True)
    if len(ranked) > 1 and fits[ranked[0]] == fits[ranked[1]]:
        one, other = (dialect.delimiter for dialect in ranked[:2])
        raise InputError(
            f"both {one!r} and {other!r} could separate its cells; choose with {spell('delimiter')}."
        )
    # A row of one column that holds a delimiter after all is then refused as too wide.
    return (ranked or dialects or [Dialect(",")])[0]


class _Fit(NamedTuple):
    """How well a dialect fits a sample. An earlier field outranks a later one."""

    has_known_names: bool
    separates_numbers: bool
    full_rows: int


def _fits(samples: dict[Dialect, list[Row]], expected: Expected) -> dict[Dialect, _Fit]:
    """For each dialect that gives most rows one width of two cells or more."""
    known = expected.name_keys()
    widths = {dialect: width for dialect, rows in samples.items() if (width := usual_width(rows)) > 1}
    fits = {}
    for dialect, width in widths.items():
        full = [row.cells for row in samples[dialect] if len(row.cells) == width]
        rivals = [other.delimiter for other in widths if other != dialect]
        fits[dialect] = _Fit(
            has_known_names=named_row(samples[dialect], known) is not None,
            separates_numbers=expected.numbers and _separates_numbers(full, rivals),
            full_rows=len(full),
        )
    return fits


def _has_header(rows: Sequence[Row]) -> bool:
    """Whether the first row has no number, and as many cells as all the others."""
    widths = {len(row.cells) for row in rows}
    return len(widths) == 1 and widths != {1} and not any(map(is_value, rows[0].cells))


def _is_lined_up(lines: Sequence[str]) -> bool:
    """Whether several spaces count as one. Otherwise there are empty cells between them."""
    single, lined_up = ({len(row.cells) for row in Dialect(" ", p).sample(lines)} for p in (False, True))
    return len(lined_up) <= len(single)


def _separates_numbers(rows: Sequence[Sequence[str]], rivals: Collection[str]) -> bool:
    """Whether the rows hold numbers, and few a cell that a rival delimiter would split.

    Split at its commas, `1,5;2,5` has the cell `5;2`. Split at its semicolons, it has only numbers.
    """

    def is_joined(cell: str, rival: str) -> bool:
        return rival in cell and not is_value(cell) and (rival != " " or all(map(is_value, cell.split())))

    joined = sum(any(is_joined(cell, rival) for rival in rivals for cell in row) for row in rows)
    return 2 * joined < len(rows) and any(map(is_value, rows[-1]))


def _checked(delimiter: str) -> str:
    delimiter = _DELIMITER_WORDS.get(delimiter.lower(), delimiter)
    if not delimiter or any(c in '"\r\n' or c.isalnum() for c in delimiter):
        raise InputError(
            f"{spell('delimiter', delimiter)} cannot separate cells; give one such as , ; :: tab or space."
        )
    return delimiter
