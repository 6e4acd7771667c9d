"""The columns that are read from every shard, and how a block of them becomes rows of numbers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._spelling import spell
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import common_dtype, widened
from jaxfront._io.matrix.decoded import _dimensions
from jaxfront._io.matrix.decoded._unnamed_keys import first_suspect
from jaxfront._io.matrix.decoded._vectors import VectorColumn, is_spark
from jaxfront._io.tabular._cells import is_text, plain
from jaxfront._io.tabular._columns import Block, Tabular
from jaxfront._io.tabular._numbers import NumberParser, as_numpy

_JUDGED_VALUES = 1 << 20  # Of the first rows, by which a column is taken for ids.
_DENSE_VALUES = 1 << 21  # Made at a time from sparse vectors.
_MOST_CAPTIONS = 2
_MOST_SUSPECTS = 8


@dataclasses.dataclass(frozen=True)
class Columns:
    """Columns of `table`, the first shard that has rows. A block has the `dimensions`, then the `captions`.

    Attributes:
        labels: The name of each of the `dimensions`, for messages.
        captions: Text that was left out, and that may call a row a total.
        vectors: Those of the `dimensions` in which each cell is a whole vector.
    """

    table: Tabular
    dimensions: list[int]
    labels: list[str]
    captions: list[int]
    vectors: dict[int, VectorColumn]

    def dimension_names(self) -> list[str] | None:
        """None with no header, or for a lone vector, whose name says nothing of its dimensions."""
        if not self.table.names or self.dimensions == list(self.vectors)[:1]:
            return None
        names: list[str] = []
        for index in self.dimensions:
            name = self.table.names[index].strip()
            vector = self.vectors.get(index)
            names += [f"{name}[{place}]" for place in range(vector.length)] if vector else [name]
        return names

    def key_names(self) -> list[str]:
        dimensions = set(self.dimensions)
        return [name for index, name in enumerate(self.table.names or ()) if index not in dimensions]

    def blocks_of(self, shard: Tabular) -> Iterator[Block]:
        """Reads these columns from a later shard."""
        return shard.blocks(shard.places_of(self.table, self.dimensions + self.captions))

    def in_pieces(self, block: Block) -> Iterator[Block]:
        """Cuts a block of sparse vectors, which may be very much larger once dense."""
        if not (self.vectors and any(is_spark(column.type) for column in block.columns)):
            yield block
            return
        length = sum(vector.length for vector in self.vectors.values())
        require_memory(8 * length, f"a vector of {length:,} values", "give shorter ones")
        step = max(1, _DENSE_VALUES // max(length, 1))
        for start in range(0, block.rows, step):
            yield block.slice(start, step)

    def decode(self, block: Block, parser: NumberParser, *, is_all_text: bool) -> np.ndarray:
        """The block's rows. They may lie column by column, which is the faster to sum."""
        columns = block.columns[: len(self.dimensions)]
        labels = self.labels
        if is_all_text and not self.vectors:
            return parser.parse_columns(columns, labels, block.locate).T
        parts = {}
        texts = {}
        for place, (index, column) in enumerate(zip(self.dimensions, map(plain, columns), strict=True)):
            if vector := self.vectors.get(index):
                parts[place] = vector.decode(column, labels[place], block.locate)
            elif is_text(column.type):
                texts[place] = column
            else:
                parts[place] = as_numpy(column, labels[place], block.locate)[:, None]
        if texts:
            # Together, because one column's cells may settle the decimal mark for another's.
            parsed = parser.parse_columns(list(texts.values()), [labels[i] for i in texts], block.locate)
            parts |= dict(zip(texts, parsed[:, :, None], strict=True))
        if len(parts) == 1:
            return parts[0]
        dtype = common_dtype([part.dtype for part in parts.values()])
        return np.concatenate([widened(parts[i], dtype, label).T for i, label in enumerate(labels)]).T

    def refuse_unnamed_keys(self, first_rows: np.ndarray) -> None:
        """Names every such column at once, so that the advice works as it is given."""
        top = first_rows[: min(1000, max(20, _JUDGED_VALUES // first_rows.shape[1]))]
        names = self.table.names
        kept = list(self.dimensions)
        problems = []
        for _ in range(_MOST_SUSPECTS):
            if not (suspect := first_suspect(top, names and [names[i] for i in kept])):
                break
            top = np.delete(top, suspect.column, axis=1)
            problems.append(f"{self.table.label(kept.pop(suspect.column))} {suspect.reason}")
        if problems:
            raise InputError(
                f"{', and '.join(problems)}, so that could be a key or a dimension; leave it out with "
                f"{spell('select', _dimensions.as_selection(kept))}, or keep it with "
                f"{spell('select', _dimensions.as_selection(self.dimensions))}."
            )


def choose_columns(
    table: Tabular, reading: Reading, *, has_words: bool
) -> tuple[Columns, Iterator[Block]] | None:
    """Chooses by the first block. Returns the columns and all their blocks, or None if there are no rows."""
    if reading.select is not None:
        read = _dimensions.selected(table, reading)
    elif has_words:
        read = list(range(1, table.width))
    elif not (read := _dimensions.worth_reading(table)):
        raise _dimensions.no_numbers(table)
    blocks = table.blocks(read)
    if (first := next(blocks, None)) is None:
        return None
    top = dict(zip(read, map(plain, first.columns), strict=True))
    is_given = reading.select is not None or has_words
    dimensions = read if is_given else _dimensions.dimensions(table, top, strict=reading.strict)
    vectors = _dimensions.vectors_among({index: top[index] for index in dimensions})
    columns = Columns(
        table,
        dimensions,
        labels=list(map(table.label, dimensions)),
        captions=[i for i in sorted(top.keys() - dimensions) if is_text(top[i].type)][:_MOST_CAPTIONS],
        vectors={index: VectorColumn(top[index]) for index in vectors},
    )
    places = {index: place for place, index in enumerate(read)}
    kept = [places[index] for index in dimensions + columns.captions]
    every = itertools.chain([first], blocks)
    return columns, (Block([block.columns[place] for place in kept], block.locate) for block in every)
