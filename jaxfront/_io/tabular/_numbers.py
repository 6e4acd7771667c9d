"""Cells as numbers: text as float64, with a decimal point or a decimal comma, and Parquet's as they are."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._cells import all_bytes, is_number, matching
from jaxfront._io.tabular._columns import Locate

if TYPE_CHECKING:
    import pyarrow as pa

_MARKS = {".": ".", "point": ".", ",": ",", "comma": ","}
_SPACES = " \t\u00a0\u202f"
_MINUS = "\u2212"
_NEVER_DECIMAL = "'\u2019 \u00a0\u202f"


def _separators(mark: str) -> str:
    """What may stand between thousands where `mark` is the decimal mark."""
    return f"[{',' if mark == '.' else '.'}{_NEVER_DECIMAL}]"


def _pattern(mark: str) -> str:
    """A number whose decimal mark is `mark`. A point, but no comma, may end it."""
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}({_separators(mark)}[0-9]{{3}})+)"
    fraction = f"[{mark}][0-9]+"
    after_whole = "[.][0-9]*" if mark == "." else fraction
    return f"[-+{_MINUS}]?({whole}({after_whole})?|{fraction})([eE][-+]?[0-9]+)?"


_VECTOR = r"(?:[\w.]+\()?[\[{(](?=\D*\d).*[\]})]"
_VALUE = re.compile(rf"{_pattern('.')}|{_pattern(',')}|{_VECTOR}|(?i:[-+]?(nan|inf(inity)?))", re.DOTALL)


def is_value(cell: str) -> bool:
    """Whether a cell is a number, or a vector such as `[0.5, 1]`."""
    return _VALUE.fullmatch(cell.strip()) is not None


def other_columns() -> str:
    """The remedy for a column that cannot be read."""
    return f"choose other columns with {spell('select')}"


def as_numpy(values: pa.Array, label: str, locate: Locate) -> np.ndarray:
    """The numbers in their own type. A missing one is refused."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if values.null_count:
        raise InputError(
            f"{locate(pc.index(values.is_null(), True).as_py())} has no value in {label}; fill in or remove "
            f"such rows, or {other_columns()}."
        )
    if not is_number(values.type) and not pa.types.is_boolean(values.type):
        raise InputError(f"{label} holds {shown(str(values.type))} values, not numbers; {other_columns()}.")
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string()).cast(pa.float64())  # Arrow's direct cast is not correctly rounded.
    return values.to_numpy(zero_copy_only=False)


class NumberParser:
    """Parses one file's cells, which all have one decimal mark. Unless it is given, the cells decide it.

    `1,234` fits either mark and so decides nothing. Nor does `1.234` between semicolons, which are used
    where the comma is the mark. Elsewhere a point is a decimal point until a cell shows otherwise.
    """

    def __init__(
        self, decimal: str | None, delimiter: str | None, notes: list[str], *, selectable: bool = True
    ) -> None:
        if decimal is not None and decimal not in _MARKS:
            raise InputError(f"there is no decimal mark {decimal!r}; set {spell('decimal')} to '.' or ','.")
        self._mark = decimal and _MARKS[decimal]
        self._point_is_usual = delimiter != ";"
        self._notes = notes
        self._other_remedy = f", or {other_columns()}" if selectable else ""

    def parse_columns(self, columns: Sequence[pa.Array], labels: Sequence[str], locate: Locate) -> np.ndarray:
        """Returns finite float64 [columns, rows], or names the first cell that is no such number."""
        import pyarrow as pa

        cells = pa.concat_arrays([column.cast(pa.large_string()) for column in columns]).fill_null("")

        def describe_first(marked: np.ndarray) -> str:
            row, column = map(int, np.argwhere(marked.reshape(len(columns), -1).T)[0])
            cell = cells[column * len(columns[0]) + row].as_py().strip()
            return f"{locate(row)} has {shown(cell) if cell else 'no value'} in {labels[column]}"

        self._mark = self._mark or self._infer_mark(cells, describe_first)
        values = _parse(cells, self._mark or ".")
        if not (finite := np.isfinite(values)).all():
            decimal = {None: "", ".": " with a decimal point", ",": " with a decimal comma"}[self._mark]
            raise InputError(
                f"{describe_first(~finite)}, where a finite number{decimal} belongs; correct or remove that "
                f"row{self._other_remedy}."
            )
        return values.reshape(len(columns), -1)

    def _infer_mark(self, cells: pa.Array, describe_first: Callable[[np.ndarray], str]) -> str | None:
        """None while no number has a mark."""
        import pyarrow.compute as pc

        if b"," not in (text := all_bytes(cells)):
            if b"." not in text:
                return None
            if _matches(cells[:100], r"-?(0\.[0-9]+|[0-9]+\.([0-9]{1,2}|[0-9]{4,}))").any():
                return "."
        cells = pc.utf8_trim(cells, _SPACES)
        point, comma = (_matches(cells, _pattern(mark)) for mark in ".,")
        only_point = np.count_nonzero(point & ~comma)
        only_comma = np.count_nonzero(comma & ~point)
        if only_comma > only_point:
            self._notes.append("Read the commas in its numbers as decimal commas.")
            return ","
        if only_point:
            return "."
        doubtful = point & _matches(cells, ".*,.*" if self._point_is_usual else ".*[.,].*")
        if doubtful.any():
            raise InputError(
                f"{describe_first(doubtful)}, which could have a decimal mark or a thousands separator; set "
                f"{spell('decimal')} to '.' or ','."
            )
        return "." if (point & _matches(cells, r".*\..*")).any() else None


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return matching(cells, f"^({pattern})$")


def _parse(cells: pa.Array, mark: str) -> np.ndarray:
    """NaN where a cell is no number."""
    import pyarrow as pa
    import pyarrow.compute as pc

    # Nearly all files have plain numbers, which need no regular expression.
    with contextlib.suppress(pa.ArrowInvalid):
        if mark == ".":
            return cells.cast(pa.float64()).to_numpy()
        if not pc.any(pc.match_substring(cells, ".")).as_py():
            return pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy()
    cells = pc.utf8_trim(cells, _SPACES)
    cells = pc.if_else(_matches(cells, _pattern(mark)), cells, "nan")
    cells = pc.replace_substring_regex(cells, _separators(mark), "")
    cells = pc.replace_substring(cells, mark, ".")
    return pc.replace_substring(cells, _MINUS, "-").cast(pa.float64()).to_numpy()
