"""Streams the columns of a Parquet file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from jaxfront._errors import InputError
from jaxfront.io._columns import Block, Tabular

if TYPE_CHECKING:
    import pyarrow.parquet as pq

BLOCK_ROWS = 1 << 18


def open_parquet(file: BinaryIO, notes: list[str]) -> Tabular:
    """Returns the table in `file`. Its columns keep their types."""
    import pyarrow.parquet as pq

    if not file.seekable():
        raise InputError("Parquet cannot be read from a pipe; save it as a file first.")
    with _refusing_damage():
        # A buffer, so that a row group of any size is read piece by piece.
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        names = parquet.schema_arrow.names
    return Tabular(names, len(names), functools.partial(_blocks, parquet, names), notes)


def _blocks(parquet: pq.ParquetFile, names: list[str], indices: Sequence[int]) -> Iterator[Block]:
    wanted = list(dict.fromkeys(names[i] for i in indices))
    rows = 0
    with _refusing_damage():
        for batch in parquet.iter_batches(BLOCK_ROWS, columns=wanted, use_threads=False):
            batch.validate(full=True)
            # Asking for a name gives every column that has it.
            found = [batch.schema.get_all_field_indices(names[i])[names[:i].count(names[i])] for i in indices]
            yield Block([batch.column(i) for i in found], functools.partial(_locate, rows))
            rows += batch.num_rows
    if rows != parquet.metadata.num_rows:
        raise InputError(
            f"it claims {parquet.metadata.num_rows:,} rows and holds {rows:,}; copy or write it again."
        )


def _locate(rows_before: int, row: int) -> str:
    return f"row {rows_before + row + 1}"


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = " ".join(str(error).split())[:100]
        raise InputError(
            f"this Parquet file is cut short or damaged ({reason!r}); copy or write it again."
        ) from None
