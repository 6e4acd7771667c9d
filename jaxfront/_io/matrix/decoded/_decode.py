"""Parquet and text as matrices.

Neither can be read from a given row on, and decoding is slower than a pass of KMeans. So they are decoded
once, block by block, into a temporary file.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._spelling import spell
from jaxfront._io.files._scratch import open_scratch
from jaxfront._io.files._signatures import is_parquet
from jaxfront._io.files._stream import open_stream
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import RowMajor, common_dtype, widened
from jaxfront._io.matrix.decoded import _dimensions as _columns
from jaxfront._io.matrix.decoded._cells import is_text, plain, typed
from jaxfront._io.matrix.decoded._totals import FOOTER_ROWS, LABEL, STATISTIC, Totals
from jaxfront._io.matrix.decoded._unnamed_keys import first_id
from jaxfront._io.matrix.decoded._vectors import VectorColumn, is_spark
from jaxfront._io.matrix.decoded._words import open_words
from jaxfront._io.tabular._columns import Block, Expected, Tabular, TextFormat, matching
from jaxfront._io.tabular._numbers import NumberParser
from jaxfront._io.tabular._open import tabular_in

if TYPE_CHECKING:
    import pyarrow as pa

_JUDGED_VALUES = 1 << 20  # Of the first rows, by which a column is taken for ids.
_DENSE_VALUES = 1 << 21  # Made at a time from sparse vectors.


@contextlib.contextmanager
def decoded_tables(
    paths: Sequence[str], reading: Reading, notes: list[str], advance: Callable[[int], object]
) -> Iterator[dict[str, RowMajor]]:
    """Yields the matrix of each file that has rows. They all take the columns chosen for the first."""
    decoder, extents, end = _Decoder(reading, notes), {}, 0
    with open_scratch(paths[0]) as scratch:
        for path in paths:
            offset, rows = end, -(reading.footer or 0)
            with contextlib.closing(decoder.matrices(path)) as blocks:
                for block in blocks:
                    scratch.write(end, block)
                    end, rows = end + block.nbytes, rows + len(block)
                    if rows > 0:
                        extents[path] = (offset, (rows, block.shape[1]), block.dtype)
                    advance(len(block))
        if not extents:
            raise InputError(f"{paths[0]}: it has no rows of data; give a file that has some.")
        file = scratch.written()
        matrices = {path: RowMajor(file, *extent) for path, extent in extents.items()}
        for matrix in matrices.values():
            matrix.column_names, matrix.key_names = decoder.column_names(), decoder.key_names()
        yield matrices


def read_column_names(path: str, reading: Reading) -> list[str] | None:
    """Those of the matrix in a file, of which only the first rows are decoded."""
    decoder = _Decoder(reading, [])
    with contextlib.closing(decoder.matrices(path)) as blocks:
        return None if next(blocks, None) is None else decoder.column_names()


@contextlib.contextmanager
def open_rows(path: str, reading: Reading) -> Iterator[tuple[Tabular, bool]]:
    """Gives the table, and whether it is one of word vectors."""
    form = TextFormat(reading.delimiter, reading.encoding, reading.decimal, reading.header)
    with open_stream(path) as (stream, _):
        if not is_parquet(stream.peek()) and (table := open_words(stream, reading)):
            yield table, True
        else:
            with tabular_in(stream, form, Expected(numbers=True)) as table:
                yield table, False


class _Decoder:
    """Columns go by their indices in the first shard that has rows."""

    def __init__(self, reading: Reading, notes: list[str]) -> None:
        self._reading, self._notes = reading, notes
        self._first: Tabular | None = None
        self._chosen: list[int] = []
        self._labels: list[str] = []
        self._captions: list[int] = []  # Text that was left out, and that may call a row a total.
        self._vectors: dict[int, VectorColumn] = {}

    def column_names(self) -> list[str] | None:
        """None with no header, or for a lone vector, whose name says nothing of its dimensions."""
        if not (self._first and self._first.names) or self._chosen == list(self._vectors)[:1]:
            return None
        names: list[str] = []
        for index in self._chosen:
            name, vector = self._first.names[index].strip(), self._vectors.get(index)
            names += [f"{name}[{place}]" for place in range(vector.length)] if vector else [name]
        return names

    def key_names(self) -> list[str]:
        names, chosen = (self._first and self._first.names) or (), set(self._chosen)
        return [name for index, name in enumerate(names) if index not in chosen]

    def matrices(self, path: str) -> Generator[np.ndarray]:
        """Yields the file's rows in blocks."""
        reading, totals, rows = self._reading, None, 0
        with open_rows(path, reading) as (table, has_words):
            parser = NumberParser(reading.decimal, table.delimiter, table.notes)
            is_first = self._first is None
            blocks = self._first_blocks(table, has_words) if is_first else self._later_blocks(table)
            for block in itertools.chain.from_iterable(map(self._in_pieces, blocks)):
                matrix = self._matrix(block, parser, is_all_text=table.types is None)
                if reading.strict and not self._vectors and reading.footer is None:
                    totals = totals or Totals(matrix.shape[1])
                    totals.add(matrix, *_labelled(block.columns[len(self._chosen) :]))
                if reading.strict and is_first and not (rows or self._vectors) and reading.select is None:
                    self._check_ids(table, matrix)
                rows += len(matrix)
                yield np.ascontiguousarray(matrix)
            if totals and (found := totals.found()):
                raise _not_a_point(*found, rows)
        self._notes += table.notes

    def _first_blocks(self, table: Tabular, has_words: bool) -> Iterator[Block]:
        """Chooses the columns. A block has those, and then the captions."""
        is_given = self._reading.select is not None or has_words
        if self._reading.select is not None:
            read = _columns.selected(table, self._reading)
        elif not (read := list(range(1, table.width)) if has_words else _columns.worth_reading(table)):
            raise _columns.no_numbers(table)
        blocks = table.blocks(read)
        if (block := next(blocks, None)) is None:
            return
        top = dict(zip(read, map(plain, block.columns), strict=True))
        self._first = table
        self._chosen = read if is_given else _columns.dimensions(table, top, strict=self._reading.strict)
        self._labels = list(map(table.label, self._chosen))
        vectors = _columns.vectors_among({index: top[index] for index in self._chosen})
        self._vectors = {index: VectorColumn(top[index]) for index in vectors}
        self._captions = [i for i in sorted(top.keys() - self._chosen) if is_text(top[i].type)][:2]
        places = {index: place for place, index in enumerate(read)}
        kept = [places[index] for index in self._chosen + self._captions]
        for each in itertools.chain([block], blocks):
            yield Block([each.columns[place] for place in kept], each.locate)

    def _later_blocks(self, table: Tabular) -> Iterator[Block]:
        assert self._first is not None
        return table.blocks(table.places_of(self._first, self._chosen + self._captions))

    def _in_pieces(self, block: Block) -> Iterator[Block]:
        """Sparse vectors may be very much larger once dense."""
        if not (self._vectors and any(is_spark(column.type) for column in block.columns)):
            yield block
            return
        length = sum(vector.length for vector in self._vectors.values())
        require_memory(8 * length, f"a vector of {length:,} values", "give shorter ones")
        step = max(1, _DENSE_VALUES // max(length, 1))
        for start in range(0, len(block.columns[0]), step):
            locate = functools.partial(lambda start, row: block.locate(start + row), start)
            yield Block([column.slice(start, step) for column in block.columns], locate)

    def _matrix(self, block: Block, parser: NumberParser, *, is_all_text: bool) -> np.ndarray:
        """It may lie column by column, which is the faster to sum."""
        columns, labels = block.columns[: len(self._chosen)], self._labels
        if is_all_text and not self._vectors:
            return parser.parse_columns(columns, labels, block.locate).T
        parts, texts = {}, {}
        for place, (index, column) in enumerate(zip(self._chosen, map(plain, columns), strict=True)):
            if vector := self._vectors.get(index):
                parts[place] = vector.decode(column, labels[place], block.locate)
            elif is_text(column.type):
                texts[place] = column
            else:
                parts[place] = typed(column, labels[place], block.locate)[:, None]
        if texts:
            # Together, because one column's cells may settle the decimal mark for another's.
            parsed = parser.parse_columns(list(texts.values()), [labels[i] for i in texts], block.locate)
            parts |= dict(zip(texts, parsed[:, :, None], strict=True))
        if len(parts) == 1:
            return parts[0]
        dtype = common_dtype([part.dtype for part in parts.values()])
        return np.concatenate([widened(parts[i], dtype, label).T for i, label in enumerate(labels)]).T

    def _check_ids(self, table: Tabular, matrix: np.ndarray) -> None:
        """Names every such column at once, so that the advice works as it is given."""
        top = matrix[: len(matrix) - (self._reading.footer or 0)]
        top = top[: min(1000, max(20, _JUDGED_VALUES // matrix.shape[1]))]
        kept, problems = list(self._chosen), list[str]()
        while len(problems) < 8 and (found := first_id(top, table.names and [table.names[i] for i in kept])):
            top = np.delete(top, found[0], axis=1)
            problems.append(f"{table.label(kept.pop(found[0]))} {found[1]}")
        if problems:
            without, every = (spell("select", _columns.as_selection(some)) for some in (kept, self._chosen))
            raise InputError(
                f"{', and '.join(problems)}, so that could be a key or a dimension; leave it out with "
                f"{without}, or keep it with {every}."
            )


def _labelled(captions: Sequence[pa.Array]) -> tuple[list[int], list[int]]:
    """The rows that match `LABEL`, and those that match `STATISTIC`."""
    labelled: set[int] = set()
    named: set[int] = set()
    for column in map(plain, captions):
        if is_text(column.type):
            rows = np.flatnonzero(matching(column.fill_null(""), f"{LABEL}|{STATISTIC}"))
            labelled.update(rows[matching(column.take(rows), LABEL)].tolist())
            named.update(rows[matching(column.take(rows), STATISTIC)].tolist())
    return sorted(labelled), sorted(named)


def _not_a_point(index: int, kind: str, rows: int) -> InputError:
    is_footer = index and rows - index <= FOOTER_ROWS
    remedy = f"leave it out with {spell('footer', rows - index)}" if is_footer else "remove it"
    what = {
        "sum": "is the sum of other rows, so it could be a total",
        "mean": "is the mean of other rows, so it could be an average",
        "summary": "is named like a total or an average, so it could be one",
    }[kind]
    return InputError(
        f"row {index + 1:,} of its {rows:,} {what} or a point; "
        f"{remedy}, or keep it with {spell('footer', 0)}."
    )
