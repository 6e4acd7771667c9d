"""Decodes the shards of a table, one after another, into a temporary file."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io.files._scratch import open_scratch
from jaxfront._io.files._signatures import is_parquet
from jaxfront._io.files._stream import open_stream
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import RowMajor
from jaxfront._io.matrix.decoded._columns import Columns, choose_columns
from jaxfront._io.matrix.decoded._totals import Totals
from jaxfront._io.matrix.decoded._words import open_words
from jaxfront._io.tabular._columns import Block, Expected, Tabular, TextFormat
from jaxfront._io.tabular._numbers import NumberParser
from jaxfront._io.tabular._open import tabular_in


@contextlib.contextmanager
def decoded_tables(
    paths: Sequence[str], reading: Reading, notes: list[str], advance: Callable[[int], object]
) -> Iterator[dict[str, RowMajor]]:
    """Yields the matrix of each file that has rows. They all take the columns chosen for the first."""
    decoder = _Decoder(reading, notes)
    extents = {}  # Each file's offset, shape and dtype.
    end = 0
    with open_scratch(paths[0]) as scratch:
        for path in paths:
            offset = end
            rows = -(reading.footer or 0)
            with contextlib.closing(decoder.decode(path)) as blocks:
                for block in blocks:
                    scratch.write(end, block)
                    end += block.nbytes
                    rows += len(block)
                    if rows > 0:
                        extents[path] = (offset, (rows, block.shape[1]), block.dtype)
                    advance(len(block))
        if not (extents and decoder.columns):
            raise InputError(f"{paths[0]}: it has no rows of data; give a file that has some.")
        file = scratch.written()
        matrices = {path: RowMajor(file, *extent) for path, extent in extents.items()}
        for matrix in matrices.values():
            matrix.column_names = decoder.columns.dimension_names()
            matrix.key_names = decoder.columns.key_names()
        yield matrices


def read_column_names(path: str, reading: Reading) -> list[str] | None:
    """Those of the matrix in a file, of which only the first rows are decoded."""
    decoder = _Decoder(reading, [])
    with contextlib.closing(decoder.decode(path)) as blocks:
        next(blocks, None)
    return decoder.columns.dimension_names() if decoder.columns else None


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
    """Remembers the `columns` that were chosen for the first shard that has rows."""

    def __init__(self, reading: Reading, notes: list[str]) -> None:
        self._reading = reading
        self._notes = notes
        self.columns: Columns | None = None

    def decode(self, path: str) -> Generator[np.ndarray]:
        """Yields the file's rows in blocks."""
        with open_rows(path, self._reading) as (table, has_words):
            parser = NumberParser(self._reading.decimal, table.delimiter, table.notes)
            if self.columns:
                yield from self._checked_rows(table, self.columns, self.columns.blocks_of(table), parser)
            elif chosen := choose_columns(table, self._reading, has_words=has_words):
                self.columns, blocks = chosen
                yield from self._checked_rows(table, self.columns, blocks, parser)
        self._notes += table.notes

    def _checked_rows(
        self, table: Tabular, columns: Columns, blocks: Iterator[Block], parser: NumberParser
    ) -> Iterator[np.ndarray]:
        reading = self._reading
        is_checked = reading.strict and not columns.vectors
        totals = Totals(len(columns.dimensions)) if is_checked and reading.footer is None else None
        may_have_keys = is_checked and table is columns.table and reading.select is None
        for block in itertools.chain.from_iterable(map(columns.in_pieces, blocks)):
            rows = columns.decode(block, parser, is_all_text=table.types is None)
            if totals:
                totals.add(rows, block.columns[len(columns.dimensions) :])
            if may_have_keys and len(rows):
                columns.refuse_unnamed_keys(rows[: len(rows) - (reading.footer or 0)])
                may_have_keys = False
            yield np.ascontiguousarray(rows)
        if totals:
            totals.check()
