"""The shards of a table as one table, with a column for each key of their partitions."""

import contextlib
import dataclasses
import os
import urllib.parse
from collections.abc import Collection, Iterator, Sequence

from jaxfront._core._errors import InputError
from jaxfront._io.shards._find import Shard
from jaxfront._io.tabular._columns import Block, Expected, Tabular, TextFormat
from jaxfront._io.tabular._open import open_tabular


@contextlib.contextmanager
def open_dataset(shards: Sequence[Shard], form: TextFormat, expected: Expected) -> Iterator[Tabular]:
    """As `open_tabular`. One shard is open at a time, and an `InputError` gets its path."""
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
