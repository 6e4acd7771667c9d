"""Reads a trace's ids from one column of text or Parquet."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._cells import matching
from jaxfront._io.tabular._columns import Tabular
from jaxfront._io.tabular._meanings import refuse_other_meaning
from jaxfront._io.tabular.ids._vocabulary import PLAIN_INTEGER, Vocabulary

if TYPE_CHECKING:
    import pyarrow as pa

_OPTION = "id_column"
_USUAL_NAMES = {"id", "ids", "key", "keys", "item", "itemid", "obj", "objid", "object", "objectid"}
_SEVERAL_NUMBERS = r"^\s*[-+]?[0-9][^\s]*(\s+[-+]?[0-9][^\s]*)+\s*$"
_FEWEST_TO_JUDGE = 20


def known_names(asked: str | None) -> set[str]:
    """What the column of ids may be called."""
    return _USUAL_NAMES | ({asked} if asked and not asked.strip().isdigit() else set())


def read_column(
    table: Tabular, asked: str | None, treatment: str | None, most: int
) -> tuple[np.ndarray, np.ndarray, str]:
    """Returns the first `most` requests as indices, the int64 ids that they index, and the column's label."""
    import pyarrow.compute as pc

    index = _choose(table) if asked is None else table.find(asked, _OPTION)
    label = table.label(index)
    vocabulary = Vocabulary(label, _OPTION, treatment)
    rows = 0
    for block in table.blocks([index]):
        cells = block.columns[0][: most - rows]
        if table.delimiter is not None:
            cells = pc.ascii_trim(cells, " \t")
        vocabulary.add(cells, block.locate)
        if (rows := rows + len(cells)) == most:
            break
    if not rows:
        raise InputError("it has column names and no rows; give a file with one row for each request.")
    requests, names = vocabulary.finish(table.notes)
    if asked is None and len(table.data_columns()) > 1 and len(names) == rows >= _FEWEST_TO_JUDGE:
        raise InputError(
            f"no id in {label} repeats, so it may number the requests; set {spell(_OPTION)} to one of "
            f"these: {table.listing()}."
        )
    if (ids := _as_integers(names)) is None:
        _refuse_joined_ids(table, names)
        ids = np.arange(len(names), dtype=np.int64)
    return requests, ids, label


def _choose(table: Tabular) -> int:
    """The only column of data, or else the one with a usual name."""
    data = table.data_columns()
    if table.width == 1 or len(data) == 1:
        index = data[0] if data else 0
        refuse_other_meaning(table, index, "ids", _OPTION)
        return index
    return table.only(table.named(_USUAL_NAMES), "ids", _OPTION)


def _as_integers(names: pa.Array) -> np.ndarray | None:
    """The ids themselves, if each is a 64-bit integer in its one plain spelling."""
    import pyarrow as pa

    if matching(names, PLAIN_INTEGER).all():
        for kind in (pa.int64(), pa.uint64()):
            try:
                return names.cast(kind).to_numpy().view(np.int64)
            except pa.ArrowInvalid:
                continue
    return None


def _refuse_joined_ids(table: Tabular, names: pa.Array) -> None:
    """Any text is an id, so a wrong delimiter would otherwise pass unseen."""
    if table.width == 1 and 2 * (several := matching(names, _SEVERAL_NUMBERS)).sum() > len(names):
        raise InputError(
            f"its lines hold several numbers, as in {shown(names[several.argmax()].as_py())}; put one id on "
            f"a line, or set {spell('delimiter', 'space')} and {spell(_OPTION)}."
        )
