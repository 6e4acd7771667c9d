"""Streams a table into a checkpoint, whole or as the changes since the last."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxfront._core._types import Json, PyTree
from jaxfront._io.store._checkpoint import stamp, write_checkpoint
from jaxfront._io.store._table_file import FILE_NAMES, FORMAT, ROWS, Part, TableFile, encode_part
from jaxfront._io.store._tree import encode_tree
from jaxfront.embedding._checkpoint._extra import checksums, replicated, require_one_extra, spread_paths
from jaxfront.embedding._checkpoint._history import History
from jaxfront.embedding._checkpoint._parts import (
    Lengths,
    checked_folder,
    count_elements,
    describe_optimizer,
    dtype_of,
    elements,
)
from jaxfront.embedding._shard._interrupts import uninterrupted
from jaxfront.embedding._store._state import Store
from jaxfront.embedding._types import Folder

# Past any of these, a save is whole again. They bound the folder's size, and the time that a restore takes.
_MOST_GROWTH = 2
_MOST_PARTS_A_SHARD = 100
_MOST_PARTS = 512  # A restore has them all open.


class SaveResult(NamedTuple):
    """What `Table.save` wrote.

    Attributes:
        incremental: Whether it was only the changes. Even if that was asked for, a save is whole when the
            folder does not hold the table's last checkpoint untouched, or would grow past twice the table,
            100 parts a shard or 512 parts in all.
        rows: How many rows.
        nbytes: How many bytes.
    """

    incremental: bool
    rows: int
    nbytes: int


class _Draft:
    """The manifest's content, and this process's files as streams that have not been read yet.

    Attributes:
        kept: The manifest's entries for the files of `base`, to which an incremental save adds.
    """

    def __init__(self, store: Store, extra: PyTree) -> None:
        features = {name: store.features.tag(name) for name in sorted(store.features.known)}
        self.content: dict[str, Json] = store.options.stored() | {
            "step": store.step,
            "features": features,
            "optimizer": describe_optimizer(store.options.optimizer),
        }
        self.files: dict[str, Iterable[bytes | memoryview]] = {}
        if store.processes.index == 0:
            for name, tree in {"shared": store.shards[0].shared_state, "extra": extra}.items():
                self.content[name], self.files[f"{name}.bin"] = encode_tree(tree, name)
        self.kept: dict[str, Json] = {}
        self._store = store
        self._parts: list[Part] = []
        self._shards: dict[str, list[int]] = {}

    def keep(self, base: TableFile) -> None:
        self._parts = list(base.parts)
        self._shards = dict(base.shards)
        self.kept = {part.file: base.content["files"][part.file] for part in base.parts}

    def add_parts(self, lengths: Sequence[Lengths], first: int, *, only_changed: bool) -> None:
        """Adds a part for each kind that each shard has, numbered from `first`."""
        store = self._store
        local = dict(zip(store.shard_numbers, store.shards, strict=True))
        new = [(shard, kind) for shard, each in enumerate(lengths) for kind in each if each[kind]]
        for number, (shard, kind) in enumerate(new, first):
            file = f"{number}-{kind}.npy"
            blocks = elements(local[shard], kind, only_changed=only_changed) if shard in local else ()
            dtype = dtype_of(kind, store.options.optimizer)
            part, pieces = encode_part(kind, file, dtype, lengths[shard][kind], blocks)
            self._parts.append(part)
            if shard in local:
                self.files[file] = pieces
            if store.shard_count > 1:
                self._shards[file] = [shard, store.shard_count]
        self.content["parts"] = [part._asdict() for part in self._parts]
        if self._shards:
            self.content["shards"] = self._shards


def save(
    store: Store, history: History, path: Folder, extra: PyTree, *, incremental: bool, overwrite: bool
) -> SaveResult:
    """Commits all shards, with the first process's `extra`."""
    is_first = store.processes.index == 0
    with store.reading(), uninterrupted(allow_ctrl_c=True):
        with store.together("save") as start:
            folder = checked_folder(path)
            spread = spread_paths(extra)
            start.settings.update({"incremental": bool(incremental), "What is sharded in extra": spread})
            start.note["shards"] = list(
                zip(store.shard_numbers, map(count_elements, store.shards), strict=True)
            )
        by_shard = dict(shard for note in start.notes for shard in note["shards"])
        whole, changed = zip(*(by_shard[number] for number in range(store.shard_count)), strict=True)
        extra = replicated(extra) if spread else extra

        with store.together("the plan of a save") as plan:
            draft = _Draft(store, extra)
            if store.processes.count > 1 and (is_first or extra is not None):
                plan.note["extra"] = checksums(extra)
            if incremental and is_first and (base := _base(store, history, folder, whole, changed)):
                draft.keep(base)
                plan.note["kept"] = len(base.parts)
        require_one_extra([note.get("extra", {}) for note in plan.notes])
        is_incremental = "kept" in plan.notes[0]
        lengths = changed if is_incremental else whole
        draft.add_parts(lengths, plan.notes[0].get("kept", 0), only_changed=is_incremental)

        written = write_checkpoint(
            folder,
            FORMAT,
            draft.content,
            draft.files,
            names=FILE_NAMES,
            kept=draft.kept,
            claim=functools.partial(history.claim, folder, overwrite=overwrite),
            processes=store.processes,
        )
        history.count_changes_from(written.stamp, store.shards)
    return SaveResult(is_incremental, sum(each[ROWS] for each in lengths), written.nbytes)


def _base(
    store: Store, history: History, folder: Path, whole: Sequence[Lengths], changed: Sequence[Lengths]
) -> TableFile | None:
    """The checkpoint in `folder`, if it is the last one, untouched, and worth adding to."""
    if history.last_stamp is None or stamp(folder, FORMAT) != history.last_stamp:
        return None
    base = TableFile(folder)

    def nbytes(parts: Iterable[tuple[str, int]]) -> int:
        return sum(length * dtype_of(kind, store.options.optimizer).itemsize for kind, length in parts)

    parts = [(part.kind, part.length) for part in base.parts]
    parts += [part for lengths in changed for part in lengths.items()]
    is_compact = nbytes(parts) <= _MOST_GROWTH * sum(nbytes(lengths.items()) for lengths in whole)
    is_few = len(parts) <= min(_MOST_PARTS_A_SHARD * store.shard_count, _MOST_PARTS)
    return base if is_compact and is_few else None
