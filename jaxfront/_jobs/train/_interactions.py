"""(user, item) interactions, as integer codes and the names behind them."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._errors import InputError
from jaxfront._io.tabular._columns import INDEX_NAME, Tabular, name_key
from jaxfront._io.tabular._open import open_tabular
from jaxfront._io.tabular._vocabulary import Vocabulary, string_buffers
from jaxfront._memory import require_memory

if TYPE_CHECKING:
    import pyarrow as pa

_USER_WORDS = ("user", "customer", "member", "reviewer", "visitor")
_ITEM_WORDS = ("item", "product", "movie", "book", "song", "track", "artist", "article", "video", "business")
_USUAL_NAMES = {
    "--user_column": {"uid", *_USER_WORDS, *(word + "id" for word in _USER_WORDS)},
    "--item_column": {"iid", "asin", "isbn", "sku", *_ITEM_WORDS, *(word + "id" for word in _ITEM_WORDS)},
}


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """One entry for each row of the source, in its order and with its repeats.

    Attributes:
        users: int32[n], indices into `user_names`, numbered by first appearance.
        items: int32[n], likewise into `item_names`.
        user_names: The distinct user ids, as text.
        item_names: The distinct item ids, as text.
        source: One line that says where the data came from.
        notes: What the reader skipped or inferred, to be shown to the user.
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
        for part in (
            self.users,
            self.items,
            *_lengths_and_text(self.user_names),
            *_lengths_and_text(self.item_names),
        ):
            digest.update(part.nbytes.to_bytes(8, "little"))
            digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
        return digest.hexdigest()


def read_interactions(
    path: str | os.PathLike[str],
    *,
    user_column: str | int | None = None,
    item_column: str | int | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    on_block: Callable[[int], object] = lambda rows: None,
) -> Interactions:
    """Reads interactions from delimited text, gzipped or not, or from Parquet.

    A column is given by name or by 1-based position. Options left as None are inferred from the file.
    `on_block` is told the number of rows in each block that has been read.

    Raises:
        InputError: The file cannot be read, is ambiguous, has a ragged row or a missing id, or is too large.
    """
    asked = {"--user_column": user_column, "--item_column": item_column}
    known = {name for names in _USUAL_NAMES.values() for name in names}
    known |= {name for name in asked.values() if isinstance(name, str) and not name_key(name).isdigit()}
    with open_tabular(
        path, delimiter=delimiter, encoding=encoding, header=header, known_names=known
    ) as table:
        indices = _choose_columns(table, asked)
        labels = [table.label(index) for index in indices]
        users, items = map(Vocabulary, labels, asked)
        rows = 0
        for block in table.blocks(indices):
            rows += len(block.columns[0])
            users.add(block.columns[0], block.locate)
            items.add(block.columns[1], block.locate)
            # A growing array is there twice for a moment, so half of the memory is the limit.
            require_memory(2 * (users.nbytes + items.nbytes), f"its first {rows:,} rows", "give fewer rows")
            on_block(len(block.columns[0]))
        if not rows:
            raise InputError(
                "it has column names and no rows; give a file with one row for each interaction."
            )
    user_codes, user_names = users.finish(table.notes)
    item_codes, item_names = items.finish(table.notes)
    source = f"{os.path.basename(path)} (users: {labels[0]}, items: {labels[1]})"
    return Interactions(user_codes, item_codes, user_names, item_names, source, tuple(table.notes))


def _choose_columns(table: Tabular, asked: dict[str, str | int | None]) -> list[int]:
    """Returns the users' and the items' index: as asked, else by a usual name, else by elimination."""
    if table.width < 2:
        raise InputError(
            "it has only one column, and users and items need two; if it has more, set --delimiter."
        )
    chosen = {flag: table.find(column, flag) for flag, column in asked.items() if column is not None}
    if len(set(chosen.values())) < len(chosen):
        raise InputError(
            f"--user_column and --item_column are both {table.label(chosen['--user_column'])}; "
            "give two different columns."
        )
    keys = [name_key(name) for name in table.names or ()]
    for flag in [flag for flag in asked if flag not in chosen]:
        usual = [i for i, key in enumerate(keys) if key in _USUAL_NAMES[flag] and i not in chosen.values()]
        if len(usual) > 1:
            raise InputError(f"several columns could be meant ({table.listing(usual)}); choose with {flag}.")
        if usual:
            chosen[flag] = usual[0]

    open_flags = [flag for flag in asked if flag not in chosen]
    taken = set(chosen.values())
    left = [i for i in range(table.width) if i not in taken and not (keys and INDEX_NAME.fullmatch(keys[i]))]
    if open_flags and len(left) != len(open_flags):
        raise InputError(
            f"the columns to use are not clear; set {' and '.join(open_flags)} from these: "
            f"{table.listing(range(table.width))}."
        )
    for flag, index in zip(open_flags, left, strict=False):
        chosen[flag] = index
        table.notes.append(f"Took {table.label(index)} for {flag}, as the file has two columns of data.")
    return [chosen[flag] for flag in asked]


def _lengths_and_text(names: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the names' lengths and their joined UTF-8 bytes."""
    import pyarrow as pa

    offsets, text = string_buffers(names.cast(pa.large_string()))
    return np.diff(offsets), text[offsets[0] : offsets[-1]]
