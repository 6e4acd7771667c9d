"""Cells that each hold a whole vector: a Parquet list, a dense or sparse vector of Spark's, or text."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io._messages import shown
from jaxfront._io.tabular._cells import all_bytes, is_number, is_text
from jaxfront._io.tabular._columns import Locate
from jaxfront._io.tabular._numbers import NumberParser, as_numpy, other_columns

if TYPE_CHECKING:
    import pyarrow as pa

_CALL = r"[A-Za-z_][\w.]*\("
_VALUE = rf"\s*({_CALL})?['\"]?([-+]?(\.?\d|nan|inf))"
_FRACTION = r"-?\d+\.\d+([eE][-+]?\d+)?"
VECTOR = (
    r"(?s)^\s*("
    rf"(\[\s*)+{_VALUE}.*(\]|\.\.\.|…)"  # JSON, Python, pgvector, NumPy's str
    rf"|\{{+{_VALUE}.*\}}(/\d+)?"  # Postgres
    rf"|\({_VALUE}[^,]*,(\s.*|\d*\.\d+,.*|[-\[].*|\d{{1,2}}(\D.*)?|\d{{4}}.*)?\)"  # Tuples, but not (1,234)
    rf"|(?i:[\w.]*(array|tensor|vector|list)|c)\([\s\[]*{_VALUE}.*\)"  # NumPy's repr, torch, Scala, R
    rf"|{_FRACTION}([\s,;|]+(-?\d+|{_FRACTION}))+[\s,;|]+{_FRACTION}"  # No brackets
    r"|-?\d[-+\d.eE]*([ ;|]+-?\d[-+\d.eE]*){7,}"  # Too many whole numbers to be thousands
    r")\s*$"
)
"""How a vector is spelled as text."""
_DECORATION = rf"(?s),\s*(dtype|shape|device|grad_fn|requires_grad)=.*|{_CALL}|[()'\"]"
_SPARSE = r"(?s)^\s*(\(\d+,\s*\[|SparseVector|\{\d+:)"
_SPARK_FIELDS = ["type", "size", "indices", "values"]


def is_vector(kind: pa.DataType) -> bool:
    """Whether a Parquet column of this type holds vectors."""
    kind = getattr(kind, "storage_type", kind)
    return is_spark(kind) or (_is_list(kind) and is_number(kind.value_type))


def is_spark(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_struct(kind) and [field.name for field in kind] == _SPARK_FIELDS


def _is_list(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


class VectorColumn:
    """Decodes one column, all of whose vectors must be as long as the first."""

    def __init__(self, first: pa.Array) -> None:
        self.length = int(_lengths(_as_lists(first[:1]))[0])

    def decode(self, column: pa.Array, label: str, locate: Locate) -> np.ndarray:
        """Returns [rows, length]."""
        if is_text(column.type):
            _check_text(column, label, locate)
        lists = _as_lists(column)
        lengths = _lengths(lists)
        if (wrong := np.flatnonzero((lengths != self.length) | (lengths <= 0))).size:
            first = f", and the first row has {self.length}" if self.length else ""
            raise InputError(
                f"{locate(int(wrong[0]))} has {lengths[wrong[0]]} values in {label}{first}; fill in or "
                f"remove such rows, or {other_columns()}."
            )
        if is_spark(lists.type):
            return self._dense(lists, label, locate)

        def locate_value(value: int) -> str:
            return locate(value // self.length)

        if is_text(column.type):
            values = NumberParser(".", None, []).parse_columns([lists.flatten()], [label], locate_value)
        else:
            values = as_numpy(lists.flatten(), label, locate_value)
        return values.reshape(-1, self.length)

    def _dense(self, vectors: pa.StructArray, label: str, locate: Locate) -> np.ndarray:
        """Spark's vectors of type 1 have all their values, and those of type 0 only the ones at `indices`."""
        kinds, _, indices, values = vectors.flatten()
        is_sparse = kinds.fill_null(0).to_numpy() == 0
        counts = _lengths(values)
        rows = np.repeat(np.arange(len(vectors)), counts)
        damaged = is_sparse & (_lengths(indices) != counts)
        if not damaged.any():
            columns = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
            columns[is_sparse[rows]] = indices.filter(is_sparse).flatten().fill_null(-1).to_numpy()
            damaged[rows[(columns < 0) | (columns >= self.length)]] = True
        if damaged.any():
            raise InputError(
                f"{locate(int(damaged.argmax()))} has a sparse vector in {label} whose indices do not fit "
                "its values and size; write the file again."
            )
        flat = as_numpy(values.flatten(), label, lambda value: locate(int(rows[value])))
        dense = np.zeros((len(vectors), self.length), flat.dtype)
        dense[rows, columns] = flat
        return dense


def _lengths(lists: pa.Array) -> np.ndarray:
    import pyarrow.compute as pc

    if is_spark(lists.type):
        kinds, sizes, _, values = lists.flatten()
        return np.where(kinds.fill_null(0).to_numpy() == 0, sizes.fill_null(0).to_numpy(), _lengths(values))
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _as_lists(column: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    if not is_text(column.type):
        return column
    text = all_bytes(column)
    if any(mark in text for mark in (b"(", b"'", b'"')):
        column = pc.replace_substring_regex(column, _DECORATION, "")
    column = pc.utf8_trim(column, "[]{}, \t\r\n")
    for separator in ",;|":
        if separator.encode() in text:
            column = pc.replace_substring(column, separator, " ")
    return pc.ascii_split_whitespace(column)


def _check_text(column: pa.Array, label: str, locate: Locate) -> None:
    import pyarrow.compute as pc

    cells = pc.utf8_trim_whitespace(column.fill_null(""))
    first = cells[0].as_py()
    text = all_bytes(cells)
    problems = {}
    if b"(" in text or b":" in text:
        problems["a sparse vector as text"] = pc.match_substring_regex(cells, _SPARSE)
    if b"..." in text or "…".encode() in text:
        problems["a vector that was cut short when printed"] = pc.match_substring_regex(cells, r"\.\.\.|…")
    problems["a vector that has lost its end"] = pc.and_not(
        pc.match_substring_regex(cells, r"^[\[({]"), pc.match_substring_regex(cells, r"[\])}]$")
    )
    for problem, marked in problems.items():
        if (row := pc.index(marked, True).as_py()) >= 0:
            raise InputError(
                f"{locate(row)} has {shown(cells[row].as_py())} in {label}, {problem}; save the vectors "
                "with all their values, best as Parquet or .npy."
            )
    if re.search(r"\d,\d", first) and re.search(r"\d,?[\s;|]+-?\d", first) and "." not in first:
        raise InputError(
            f"{locate(0)} has {shown(first)} in {label}, whose commas could be decimal marks or separators; "
            "save the vectors with decimal points."
        )
