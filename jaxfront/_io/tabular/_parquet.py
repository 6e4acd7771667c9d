"""Streams the columns of a Parquet file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from jaxfront._core._errors import InputError
from jaxfront._io.tabular._columns import Block, Tabular

if TYPE_CHECKING:
    import pyarrow.parquet as pq

BLOCK_ROWS = 1 << 18
_BLOCK_VALUES = 1 << 21


def open_parquet(file: BinaryIO, notes: list[str]) -> Tabular:
    """Returns the table in `file`, which is seekable. Its columns keep their types."""
    import pyarrow.parquet as pq

    with _refusing_damage():
        # A buffer, so that a row group of any size is read piece by piece. Each column gets its own.
        parquet = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)
        names, types = parquet.schema_arrow.names, parquet.schema_arrow.types
        _check_rows(parquet, sum(group.num_rows for group in _row_groups(parquet)))
    blocks = functools.partial(_blocks, parquet, names)
    return Tabular(names, len(names), blocks, notes, types=types, index_names=_pandas_index(parquet))


def _pandas_index(parquet: pq.ParquetFile) -> list[str]:
    try:
        index = parquet.schema_arrow.pandas_metadata["index_columns"]
        return [name for name in index if isinstance(name, str)]
    except (TypeError, KeyError, ValueError):  # It is not from pandas.
        return []


def _blocks(parquet: pq.ParquetFile, names: list[str], indices: Sequence[int]) -> Iterator[Block]:
    wanted = list(dict.fromkeys(names[i] for i in indices))
    namesakes_before = [names[:i].count(names[i]) for i in indices]
    rows = 0
    with _refusing_damage():
        for batch in parquet.iter_batches(_block_rows(parquet, wanted), columns=wanted, use_threads=False):
            batch.validate(full=True)
            # Asking for a name gives every column that has it.
            found = [
                batch.schema.get_all_field_indices(names[i])[n]
                for i, n in zip(indices, namesakes_before, strict=True)
            ]
            yield Block([batch.column(i) for i in found], functools.partial(_locate, rows))
            rows += batch.num_rows
    _check_rows(parquet, rows)


def _row_groups(parquet: pq.ParquetFile) -> Iterator[pq.RowGroupMetaData]:
    return map(parquet.metadata.row_group, range(parquet.num_row_groups))


def _check_rows(parquet: pq.ParquetFile, rows: int) -> None:
    if rows != parquet.metadata.num_rows:
        raise InputError(
            f"it claims {parquet.metadata.num_rows:,} rows and holds {rows:,}; copy or write it again."
        )


def _block_rows(parquet: pq.ParquetFile, names: Sequence[str]) -> int:
    """Fewer for wide rows, going by the first row group that has any."""
    if (group := next((group for group in _row_groups(parquet) if group.num_rows), None)) is None:
        return BLOCK_ROWS
    prefixes = tuple(f"{name}." for name in names)
    leaves = map(group.column, range(group.num_columns))
    values = sum(leaf.num_values for leaf in leaves if f"{leaf.path_in_schema}.".startswith(prefixes))
    return min(BLOCK_ROWS, max(1, _BLOCK_VALUES * group.num_rows // max(values, 1)))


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
