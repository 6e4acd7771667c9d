"""Parquet and text as matrices.

Neither can be read from a given row on, and decoding is slower than a pass of KMeans. So they are decoded
once, block by block, into a temporary file.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._errors import InputError
from jaxfront._io._scratch import open_scratch
from jaxfront._io.matrix import _columns as _matrix_columns
from jaxfront._io.matrix._rows import Reading, RowMajor, common_dtype, widened
from jaxfront._io.tabular._columns import Block, Tabular, shown
from jaxfront._io.tabular._numbers import NumberParser
from jaxfront._io.tabular._open import open_tabular

if TYPE_CHECKING:
    import pyarrow as pa


@contextlib.contextmanager
def decoded_tables(
    paths: Sequence[str], reading: Reading, notes: list[str], advance: Callable[[int], object]
) -> Iterator[dict[str, RowMajor]]:
    """Yields the matrix of each file that has rows. They all take the columns chosen for the first."""
    decoder, extents, end = _Decoder(reading, notes), {}, 0
    with open_scratch(paths[0]) as scratch:
        for path in paths:
            offset, rows = end, 0
            with contextlib.closing(decoder.matrices(path)) as blocks:
                for block in blocks:
                    scratch.write(end, block)
                    end, rows = end + block.nbytes, rows + len(block)
                    extents[path] = (offset, (rows, block.shape[1]), block.dtype)
                    advance(len(block))
        if not extents:
            raise InputError(f"{paths[0]}: it has column names and no rows; give a file that has rows.")
        file = scratch.written()
        yield {path: RowMajor(file, *extent) for path, extent in extents.items()}


class _Decoder:
    def __init__(self, reading: Reading, notes: list[str]) -> None:
        self._reading, self._notes = reading, notes
        self._first: Tabular | None = None
        self._chosen: list[int] = []
        self._lengths: dict[int, int] = {}

    def matrices(self, path: str) -> Generator[np.ndarray]:
        """Yields the file's rows in blocks."""
        reading = self._reading
        with open_tabular(
            path, delimiter=reading.delimiter, encoding=reading.encoding, header=reading.header, numbers=True
        ) as table:
            parser = NumberParser(reading.decimal, table.delimiter, table.notes)
            matrices = (self._matrix(table, block, parser) for block in self._chosen_blocks(table))
            yield from _noting_totals(matrices, table.notes) if table.delimiter else matrices
        self._notes += table.notes

    def _chosen_blocks(self, table: Tabular) -> Iterator[Block]:
        if self._first is not None:
            first = self._first
            if table.width != first.width or (table.names and first.names and table.names != first.names):
                raise InputError(
                    f"its columns ({table.listing(range(table.width))}) are not the first shard's "
                    f"({first.listing(range(first.width))}); give shards of one table."
                )
            yield from table.blocks(self._chosen)
            return
        selected = self._reading.select is not None
        read = _matrix_columns.selected(table, self._reading) if selected else _matrix_columns.by_type(table)
        blocks = table.blocks(read)
        if (top := next(blocks, None)) is None:
            return
        self._first = table
        self._chosen = (
            read if selected else _matrix_columns.by_content(table, dict(zip(read, top.columns, strict=True)))
        )
        places = {index: place for place, index in enumerate(read)}
        for block in itertools.chain([top], blocks):
            yield Block([block.columns[places[index]] for index in self._chosen], block.locate)

    def _matrix(self, table: Tabular, block: Block, parser: NumberParser) -> np.ndarray:
        columns = dict(zip(self._chosen, map(_matrix_columns.plain, block.columns), strict=True))
        labels = {index: table.label(index) for index in columns}
        parts, texts = {}, {}
        for index, column in columns.items():
            if index in self._lengths or _matrix_columns.holds_lists(column):
                parts[index] = self._lists(index, column, labels[index], block.locate)
            elif _matrix_columns.is_text(column.type):
                texts[index] = column
            else:
                parts[index] = _typed(column, labels[index], block.locate)[:, None]
        if texts:
            # Together, because one column's cells may settle the decimal mark for another's.
            parsed = parser.parse_columns(list(texts.values()), [labels[i] for i in texts], block.locate)
            if not parts:
                return np.ascontiguousarray(parsed.T)
            parts |= dict(zip(texts, parsed[:, :, None], strict=True))
        dtype = common_dtype([part.dtype for part in parts.values()])
        transposed = np.concatenate([widened(parts[index], dtype, labels[index]).T for index in columns])
        return np.ascontiguousarray(transposed.T)

    def _lists(self, index: int, column: pa.Array, label: str, locate: Callable[[int], str]) -> np.ndarray:
        """Cells that each hold a vector: Parquet's lists, or text such as `[0.5, 1]`."""
        import pyarrow.compute as pc

        is_text = _matrix_columns.is_text(column.type)
        if is_text:
            column = pc.split_pattern_regex(pc.utf8_trim(column, "[] \t\r\n"), r"\s*,\s*|\s+")
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        length = self._lengths.setdefault(index, int(lengths[0]))
        if (wrong := np.flatnonzero((lengths != length) | (lengths == 0))).size:
            first = f", and the first row has {length}" if length else ""
            raise InputError(
                f"{locate(int(wrong[0]))} has {lengths[wrong[0]]} values in {label}{first}; fill in or "
                "remove such rows, or choose other columns with --select."
            )

        def locate_value(value: int) -> str:
            return locate(value // length)

        values = column.flatten()
        if is_text:
            return (
                NumberParser(".", None, []).parse_columns([values], [label], locate_value).reshape(-1, length)
            )
        return _typed(values, label, locate_value).reshape(-1, length)


def _noting_totals(matrices: Iterator[np.ndarray], notes: list[str]) -> Iterator[np.ndarray]:
    """Points out a spreadsheet's row of totals, which would become a cluster of its own."""
    rows, halves, last = 0, np.zeros(1), np.zeros(1)
    for matrix in matrices:
        with np.errstate(all="ignore"):
            rows, halves, last = rows + len(matrix), halves + matrix.sum(0) / 2, matrix[-1]
        yield matrix
    if rows > 3 and last.any() and np.allclose(halves, last, rtol=1e-3, atol=0):
        notes.append(
            "The last row is the sum of the others. It was read as data, so remove it if it is a total."
        )


def _typed(values: pa.Array, label: str, locate: Callable[[int], str]) -> np.ndarray:
    """Parquet's numbers, in their own type."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if values.null_count:
        raise InputError(
            f"{locate(pc.index(values.is_null(), True).as_py())} has no value in {label}; fill in or remove "
            "such rows, or choose other columns with --select."
        )
    if not _matrix_columns.is_number(values.type) and not pa.types.is_boolean(values.type):
        raise InputError(
            f"{label} holds {shown(str(values.type))} values, not numbers; choose others with --select."
        )
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string()).cast(pa.float64())  # Arrow's direct cast is not correctly rounded.
    return values.to_numpy(zero_copy_only=False)
