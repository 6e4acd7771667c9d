"""The one path from a user's bytes to rows, for every kind of file. Each kind then only picks its columns."""

import contextlib
import dataclasses
import io
import os
import urllib.parse
from collections.abc import Collection, Iterator, Sequence

from jaxfront._core._errors import InputError
from jaxfront._io.files._scratch import seekable
from jaxfront._io.files._signatures import is_parquet, refuse_other_formats
from jaxfront._io.files._stream import open_stream
from jaxfront._io.files._text import text_chunks
from jaxfront._io.shards._find import Shard
from jaxfront._io.tabular._columns import Block, Expected, Tabular, TextFormat
from jaxfront._io.tabular._parquet import open_parquet
from jaxfront._io.tabular.delimited._open import open_delimited


@contextlib.contextmanager
def open_tabular(path: str | os.PathLike[str], form: TextFormat, expected: Expected) -> Iterator[Tabular]:
    """Opens delimited text or Parquet, compressed or not. The content decides which, never the name.

    An `InputError` raised while the file is open, by the caller too, gets the path put before it.
    """
    with open_stream(path) as (stream, _), tabular_in(stream, form, expected) as table:
        yield table


@contextlib.contextmanager
def tabular_in(stream: io.BufferedReader, form: TextFormat, expected: Expected) -> Iterator[Tabular]:
    """As `open_tabular`, for a caller that has opened the file to look at its first bytes."""
    notes: list[str] = []
    with open_content(stream, form, notes) as content:
        yield content if isinstance(content, Tabular) else open_delimited(content, form, expected, notes)


@contextlib.contextmanager
def open_content(
    stream: io.BufferedReader, form: TextFormat, notes: list[str], *, any_text: bool = False
) -> Iterator[Tabular | Iterator[str]]:
    """Gives Parquet as a table, and anything else as pieces of text: with `any_text`, even JSON or markup."""
    if is_parquet(stream.peek()):
        with seekable(stream) as file:
            yield open_parquet(file, notes)
    else:
        refuse_other_formats(stream.peek(), any_text=any_text)
        yield text_chunks(stream, form.encoding)


@contextlib.contextmanager
def open_dataset(shards: Sequence[Shard], form: TextFormat, expected: Expected) -> Iterator[Tabular]:
    """The shards as one table, with a column for each key of their partitions. One is open at a time."""
    with contextlib.ExitStack() as current:

        def open_shard(shard: Shard, names: Collection[str]) -> Tabular:
            current.close()
            opened = open_tabular(shard.path, form, expected._replace(names=names))
            return _with_partition(current.enter_context(opened), _partition(shard))

        first = open_shard(shards[0], expected.names)

        def blocks(indices: Sequence[int]) -> Iterator[Block]:
            yield from first.blocks(indices)
            for shard in shards[1:]:
                table = open_shard(shard, [*expected.names, *(first.names or ())])
                yield from table.blocks(table.places_of(first, indices))
                first.notes.extend(note for note in table.notes if note not in first.notes)

        yield dataclasses.replace(first, blocks=blocks)


def _partition(shard: Shard) -> dict[str, str | None]:
    """The values stay text, so that `user=007` is not `user=7`."""
    below = "" if shard.root is None else shard.path.removeprefix(shard.root)
    folders = [folder for folder in os.path.dirname(below).split("/") if "=" in folder]
    if not folders:
        return {}
    import pyarrow as pa
    from pyarrow import dataset

    keys = [urllib.parse.unquote(folder.partition("=")[0]) for folder in folders]
    try:
        partitioning = dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
        values = dataset.get_partition_keys(partitioning.parse(below))
    except (pa.ArrowInvalid, UnicodeError):
        raise InputError("the names of its partitions are not UTF-8; rename those folders.") from None
    return {key: values.get(key) for key in keys}


def _with_partition(table: Tabular, partition: dict[str, str | None]) -> Tabular:
    import pyarrow as pa

    keys = [key for key in partition if key not in (table.names or ())]
    if not keys or table.names is None:
        return table

    def blocks(indices: Sequence[int]) -> Iterator[Block]:
        stored = [index for index in indices if index < table.width] or [0]
        for block in table.blocks(stored):
            columns = dict(zip(stored, block.columns, strict=True))
            for index, key in enumerate(keys, table.width):
                if index in indices:
                    columns[index] = pa.repeat(pa.scalar(partition[key], pa.string()), block.rows)
            yield Block([columns[index] for index in indices], block.locate)

    return dataclasses.replace(
        table,
        names=[*table.names, *keys],
        width=table.width + len(keys),
        blocks=blocks,
        types=table.types and [*table.types, *[pa.string()] * len(keys)],
        index_names=[*table.index_names, *keys],
    )
