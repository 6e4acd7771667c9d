"""(user, item) interactions, as integer codes and the names behind them."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._spelling import spell
from jaxfront._io.shards._find import TABULAR_SUFFIXES, find_shards
from jaxfront._io.tabular._columns import Expected, Tabular, TextFormat, name_key
from jaxfront._io.tabular._meanings import ITEM_WORDS, USER_WORDS, refuse_other_meaning
from jaxfront._io.tabular._open import open_dataset
from jaxfront._io.tabular.ids._vocabulary import Vocabulary, string_buffers
from jaxfront._jobs.train.input import _labels

if TYPE_CHECKING:
    import pyarrow as pa

_USUAL_NAMES = {
    "user_column": {"uid", *USER_WORDS, *(word + "id" for word in USER_WORDS)},
    "item_column": {"iid", "asin", "isbn", "sku", *ITEM_WORDS, *(word + "id" for word in ITEM_WORDS)},
}


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """One entry for each interaction in the source, in its order and with its repeats.

    Attributes:
        users: int32[n], indices into `user_names`, numbered by first appearance.
        items: int32[n], likewise into `item_names`.
        user_names: The distinct user ids, as text.
        item_names: The distinct item ids, as text.
        source: One line that says where the data came from.
        notes: What the reader skipped, to be shown to the user.
    """

    users: np.ndarray
    items: np.ndarray
    user_names: pa.LargeStringArray
    item_names: pa.LargeStringArray
    source: str
    notes: tuple[str, ...] = ()

    def checksum(self) -> str:
        """Returns the SHA-256 of the codes and names, which the format of their file does not change."""
        digest = hashlib.sha256()
        names = [*_lengths_and_text(self.user_names), *_lengths_and_text(self.item_names)]
        for part in (self.users, self.items, *names):
            digest.update(part.nbytes.to_bytes(8, "little"))
            digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
        return digest.hexdigest()


def read_interactions(
    path: str | os.PathLike[str],
    *,
    user_column: str | int | None = None,
    item_column: str | int | None = None,
    label_column: str | int | None = None,
    ids: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    on_block: Callable[[int], object] = lambda rows: None,
) -> Interactions:
    """Reads interactions from delimited text or Parquet: a file, or a folder or pattern of shards.

    A column is given by name or by 1-based position. With a `label_column`, only the rows count where it is
    true or above 0. `ids` is as for `Vocabulary`. The file must show what is left as None. `on_block` is told
    the number of rows in each block that has been read.

    Raises:
        InputError: The file cannot be read, is ambiguous, has a ragged row or a missing id, or is too large.
    """
    asked = {"user_column": user_column, "item_column": item_column}
    known = {name for names in _USUAL_NAMES.values() for name in names}
    known |= {name for name in asked.values() if isinstance(name, str) and not name_key(name).isdigit()}
    notes: list[str] = []
    shards = find_shards(path, (*TABULAR_SUFFIXES, ".txt", ".dat"), notes=notes)
    form = TextFormat(delimiter, encoding, header=header)
    with open_dataset(shards, form, Expected(known, least_width=2)) as table:
        indices = _choose_columns(table, asked, label_column)
        labels = [table.label(index) for index in indices]
        users, items = (Vocabulary(label, option, ids) for label, option in zip(labels, asked, strict=True))
        rows = 0
        for block in _labels.positive_blocks(table, indices, label_column):
            rows += block.rows
            users.add(block.columns[0], block.locate)
            items.add(block.columns[1], block.locate)
            # A growing array is there twice for a moment, so half of the memory is the limit.
            require_memory(2 * (users.nbytes + items.nbytes), f"its first {rows:,} rows", "give fewer rows")
            on_block(block.rows)
        if not rows:
            raise InputError("it has no rows that are interactions; give a file with one row for each.")
        user_codes, user_names = users.finish(table.notes)
        item_codes, item_names = items.finish(table.notes)
    source = f"{os.path.basename(os.path.normpath(path))} (users: {labels[0]}, items: {labels[1]})"
    return Interactions(user_codes, item_codes, user_names, item_names, source, (*notes, *table.notes))


def _choose_columns(
    table: Tabular, asked: dict[str, str | int | None], label_column: str | int | None
) -> list[int]:
    """Returns the users' and the items' index: as asked, else by a usual name, else by elimination."""
    if table.width < 2:
        raise InputError(
            f"it has only one column, and users and items need two; if it has more, set {spell('delimiter')}."
        )
    chosen = {option: table.find(column, option) for option, column in asked.items() if column is not None}
    if label_column is not None and label_column != _labels.NO_LABEL:
        chosen["label_column"] = table.find(label_column, "label_column")
    for one, other in itertools.combinations(chosen, 2):
        if chosen[one] == chosen[other]:
            raise InputError(
                f"{spell(one)} and {spell(other)} are both {table.label(chosen[one])}; give two columns."
            )
    for option in [option for option in asked if option not in chosen]:
        usual = [index for index in table.named(_USUAL_NAMES[option]) if index not in chosen.values()]
        if len(usual) > 1:
            raise InputError(
                f"several columns could be meant ({table.listing(usual)}); choose with {spell(option)}."
            )
        if usual:
            chosen[option] = usual[0]

    unset = [option for option in asked if option not in chosen]
    left = [index for index in table.data_columns() if index not in chosen.values()]
    if unset and len(left) != len(unset):
        raise InputError(
            f"the columns to use are not clear; set {' and '.join(map(spell, unset))} from these: "
            f"{table.listing()}."
        )
    for option, index in zip(unset, left, strict=False):
        refuse_other_meaning(table, index, "users" if option == "user_column" else "items", option)
        chosen[option] = index
    return [chosen[option] for option in asked]


def _lengths_and_text(names: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the names' lengths and their joined UTF-8 bytes."""
    import pyarrow as pa

    offsets, text = string_buffers(names.cast(pa.large_string()))
    return np.diff(offsets), text[offsets[0] : offsets[-1]]
