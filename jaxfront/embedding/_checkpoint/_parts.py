"""A shard's keys as the elements of a checkpoint's parts."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._io.store._table_file import COUNT, COUNTS, DELETED, ROWS, element_dtype
from jaxfront.embedding._host._entries import NOWHERE
from jaxfront.embedding._rows._optimizer import RowOptimizer
from jaxfront.embedding._shard._blocks import blocks
from jaxfront.embedding._shard._shard import Shard
from jaxfront.embedding._store._state import Store

Lengths = dict[str, int]
"""How many elements one shard has of each kind."""


def checked_folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"path is {path!r}. Give the path of a folder.")
    return Path(path)


def describe_optimizer(optimizer: RowOptimizer) -> list[dict[str, Json]]:
    return [
        {"path": leaf.path, "shape": list(leaf.shape), "dtype": str(leaf.dtype), "per_row": leaf.per_row}
        | ({"stored_dtype": leaf.stored_dtype} if leaf.per_row else {})
        for leaf in optimizer.leaves
    ]


def dtype_of(kind: str, optimizer: RowOptimizer) -> np.dtype:
    return element_dtype(kind, optimizer.row_field.width, describe_optimizer(optimizer))


def words_of(stored: np.ndarray) -> np.ndarray:
    """A view of elements as 32-bit words."""
    return stored.view(np.uint32).reshape(len(stored), -1)


def count_elements(shard: Shard) -> tuple[Lengths, Lengths]:
    """Those of a whole save, and those of an incremental one."""
    whole = {DELETED: 0, COUNTS: 0, ROWS: 0}
    changed = whole | {DELETED: sum(map(len, shard.index.removed))}
    for _, entries in shard.index.scan():
        for kind in (COUNTS, ROWS):
            whole[kind] += len(_chosen(entries, kind, only_changed=False))
            changed[kind] += len(_chosen(entries, kind, only_changed=True))
    return whole, changed


def elements(shard: Shard, kind: str, *, only_changed: bool) -> Iterator[np.ndarray]:
    """Yields the keys of one kind as a checkpoint stores them, in blocks."""
    if kind == DELETED:
        yield from shard.index.removed if only_changed else []
        return
    dtype = dtype_of(kind, shard.optimizer)
    width = shard.optimizer.record_width
    for handles, entries in shard.index.scan():
        chosen = _chosen(entries, kind, only_changed=only_changed)
        for block in blocks(shard, len(chosen)):
            stored = np.empty(len(chosen[block]), dtype)
            for name in COUNT.names or ():
                stored[name] = entries[name][chosen[block]]
            if kind == ROWS:
                words_of(stored)[:, -width:] = shard.words(handles[chosen[block]], width)
            yield stored


def scan_rows(store: Store) -> Iterator[np.ndarray]:
    """The `elements` of all local rows. The caller gets each block under its own mesh."""
    changes = store.changes
    for shard in store.shards:
        coming = elements(shard, ROWS, only_changed=False)
        while True:
            with store.reading():
                if store.changes != changes:  # A handle may by now be another key's.
                    raise InputError("The table changed during scan(). Change it once the scan has ended.")
                block = next(coming, None)
            if block is None:
                break
            yield block


def _chosen(entries: np.ndarray, kind: str, *, only_changed: bool) -> np.ndarray:
    is_kind = (entries["tier"] != NOWHERE) == (kind == ROWS)
    return np.flatnonzero(is_kind & entries["changed"] if only_changed else is_kind)
