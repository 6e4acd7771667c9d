"""Which rows of a log are interactions, where a column says whether each one happened."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._columns import Block, Locate, Tabular, name_key

if TYPE_CHECKING:
    import pyarrow as pa

NO_LABEL = "none"
_OUTCOME = re.compile(
    r"(is|has|was|did|n|num)?((click|play|view|watch|listen|visit|accept|convert|interact)(ed)?|"
    r"(like|purchase|engage)d?|clicks|plays|clk|conversion|buy|bought|read|positive|relevant)"
    r"(flag|count|label|ornot)?"
)
# Under these names a 0 among grades is a low grade. Among 0s and 1s it says no.
_GRADE = re.compile(
    r"label|target|y|rating|score|value|weight|feedback|response|reward|outcome|interaction|engagement|event|"
    r"count|quantity|views|selected|interested"
)
_WORDS = dict.fromkeys(("true", "t", "yes", "y", "positive", "like"), 1)
_WORDS |= dict.fromkeys(("false", "f", "no", "n", "negative", "dislike"), 0)


def positive_blocks(table: Tabular, ids: list[int], label_column: str | int | None) -> Iterator[Block]:
    """The rows that count. A block starts with the columns of the `ids`."""
    if label_column == NO_LABEL:
        yield from table.blocks(ids)
    elif label_column is None:
        yield from _blocks_without_negatives(table, ids)
    else:
        index = table.find(label_column, "label_column")
        for block in table.blocks([*ids, index]):
            yield block.filter(_positives(table, index, block.columns[-1], block.locate))


def _blocks_without_negatives(table: Tabular, ids: list[int]) -> Iterator[Block]:
    possible = _possible_labels(table, ids)
    labels = None
    for block in table.blocks([*ids, *possible]):
        others = dict(zip(possible, block.columns[len(ids) :], strict=True))
        if labels is None:
            labels = [index for index, cells in others.items() if _is_label(table, index, cells)]
        for index in labels:
            _refuse_negatives(table, index, others[index], block.locate)
        yield block


def _possible_labels(table: Tabular, id_columns: Sequence[int]) -> list[int]:
    """The columns that may say whether a row happened: by their names, or as the only other one."""
    others = [index for index in range(table.width) if index not in id_columns]
    if table.names is None:
        return others if len(others) == 1 else []
    keys = [name_key(name) for name in table.names]
    return [index for index in others if _OUTCOME.fullmatch(keys[index]) or _GRADE.fullmatch(keys[index])]


def _is_label(table: Tabular, index: int, first_cells: pa.Array) -> bool:
    """Whether one of the `_possible_labels` is one, going by its name or by its first cells."""
    if table.names and _OUTCOME.fullmatch(name_key(table.names[index])):
        return True
    values = _values(first_cells, blank=math.nan)
    known = values[~np.isnan(values)]
    return len(known) > 0 and bool(np.isin(known, (-1, 0, 1)).all())


def _refuse_negatives(table: Tabular, index: int, cells: pa.Array, locate: Locate) -> None:
    if (negative := _values(cells) <= 0).any():
        row = int(negative.argmax())
        raise InputError(
            f"{locate(row)} has {shown(str(cells[row]))} in {table.label(index)}, so not every row may be an "
            f"interaction; keep those where it is true or above 0 with {spell('label_column', index + 1)}, "
            f"or take every row with {spell('label_column', NO_LABEL)}."
        )


def _positives(table: Tabular, index: int, cells: pa.Array, locate: Locate) -> np.ndarray:
    """Whether each cell is true or above 0."""
    if (unclear := np.isnan(values := _values(cells))).any():
        row = int(unclear.argmax())
        raise InputError(
            f"{locate(row)} has {shown(str(cells[row]))} in {table.label(index)}, where a number, true or "
            f"false belongs; correct that row, or choose another {spell('label_column')}."
        )
    return values > 0


def _values(cells: pa.Array, blank: float = 0) -> np.ndarray:
    """NaN where a cell is no number, no truth value and not blank."""
    import pyarrow as pa

    if pa.types.is_nested(cells.type):
        return np.full(len(cells), math.nan)
    encoded = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
    texts = [str(cell).strip().lower() for cell in encoded.dictionary.to_pylist()]
    distinct = [_value(text) if text else blank for text in texts]
    return np.array([*distinct, blank])[encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()]


def _value(text: str) -> float:
    try:
        return _WORDS[text] if text in _WORDS else float(text.replace(",", "."))
    except ValueError:
        return math.nan
