"""Streams the tiers into a checkpoint, whole or as the changes since the last, and back."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront._io.store._checkpoint import stamp, write_checkpoint
from jaxfront._io.store._table_file import (
    COUNT,
    COUNTS,
    DELETED,
    FILE_NAMES,
    FORMAT,
    ROWS,
    TableFile,
    element_dtype,
    encode_part,
    shard_of,
)
from jaxfront._io.store._tree import decode_tree, encode_tree, leaves_by_path
from jaxfront.embedding import _bulk
from jaxfront.embedding._batch._keys import Features
from jaxfront.embedding._checkpoint._lineage import Lineage
from jaxfront.embedding._host._entries import NOWHERE
from jaxfront.embedding._mesh._placement import grouped
from jaxfront.embedding._rows._optimizer import RowOptimizer
from jaxfront.embedding._store import Store
from jaxfront.embedding._tiers import Tiers
from jaxfront.pallas.cache._layout import KEY_WORDS

# Past either, a save is whole again. They bound the folder's size, and the time that a restore takes.
_MOST_GROWTH, _MOST_PARTS_A_SHARD = 2, 100
_MOST_PARTS = 512  # A restore has them all open.


class SaveResult(NamedTuple):
    """What a save wrote."""

    incremental: bool
    rows: int
    nbytes: int


def _describe_optimizer(optimizer: RowOptimizer) -> list[dict[str, Any]]:
    return [
        {"path": leaf.path, "shape": list(leaf.shape), "dtype": str(leaf.dtype), "per_row": leaf.per_row}
        | ({"stored_dtype": leaf.stored_dtype} if leaf.per_row else {})
        for leaf in optimizer.leaves
    ]


def _dtype(kind: str, optimizer: RowOptimizer) -> np.dtype:
    return element_dtype(kind, optimizer.row_field.width, _describe_optimizer(optimizer))


def _chosen(entries: np.ndarray, kind: str, only_changed: bool) -> np.ndarray:
    is_kind = (entries["tier"] != NOWHERE) == (kind == ROWS)
    return np.flatnonzero(is_kind & entries["changed"] if only_changed else is_kind)


def elements(tiers: Tiers, kind: str, only_changed: bool = False) -> Iterator[np.ndarray]:
    """Yields the keys of one kind as a checkpoint stores them, in blocks."""
    if kind == DELETED:
        yield from tiers.index.removed if only_changed else []
        return
    dtype, width = _dtype(kind, tiers.optimizer), tiers.optimizer.record_width
    for places, entries in tiers.index.scan():
        chosen = _chosen(entries, kind, only_changed)
        for block in _bulk.blocks(tiers, len(chosen)):
            stored = np.empty(len(chosen[block]), dtype)
            for name in COUNT.names or ():
                stored[name] = entries[name][chosen[block]]
            if kind == ROWS:
                _words(stored)[:, -width:] = tiers.words(places[chosen[block]], width)
            yield stored


def _words(stored: np.ndarray) -> np.ndarray:
    return stored.view(np.uint32).reshape(len(stored), -1)


class _Census(NamedTuple):
    """The lengths by kind of one shard's parts, in a whole save and in an incremental one."""

    whole: dict[str, int]
    changed: dict[str, int]

    @classmethod
    def of(cls, tiers: Tiers) -> "_Census":
        census = cls(*(dict.fromkeys((DELETED, COUNTS, ROWS), 0) for _ in cls._fields))
        census.changed[DELETED] = sum(map(len, tiers.index.removed))
        for _, entries in tiers.index.scan():
            for kind in (COUNTS, ROWS):
                census.whole[kind] += len(_chosen(entries, kind, False))
                census.changed[kind] += len(_chosen(entries, kind, True))
        return census


def _collected(leaf: Any) -> Any:
    """A leaf that this process can read. For one that is spread over the processes, this is a collective."""
    if not is_spread(leaf):
        return leaf
    return jax.device_put(leaf, jax.NamedSharding(leaf.sharding.mesh, jax.P()))


def _checksums(extra: Any) -> dict[str, str]:
    """Each leaf's, by its path."""
    description, pieces = encode_tree(extra, "extra")
    return {
        leaf["path"]: hashlib.sha256(repr(leaf).encode() + piece).hexdigest()[:16]
        for leaf, piece in zip(description["leaves"], pieces, strict=True)
    }


def _check_one_extra(by_process: Sequence[Any]) -> None:
    """Refuses a process's `extra` that would be lost, since the first one's is stored for all."""
    for process, checksums in enumerate(by_process):
        for path in checksums or ():
            if checksums[path] != by_process[0].get(path):
                raise InputError(
                    f"extra{path} differs between processes 0 and {process}, and a checkpoint holds one "
                    "extra. Gather what differs, as jax.experimental.multihost_utils.process_allgather does, "
                    "or give extra=None on all processes but the first."
                )


class Checkpoints:
    """Saves and loads a table's shards, and remembers the checkpoint that their changes are counted from."""

    def __init__(self, store: Store) -> None:
        self._store, self._optimizer = store, store.tiers[0].optimizer
        self._last: Any = None
        self._lineage = Lineage()

    def _base(self, folder: Path, censuses: Sequence[_Census]) -> TableFile | None:
        """The checkpoint in `folder`, if it is the last one, untouched, and worth adding to."""
        if self._last is None or stamp(folder, FORMAT) != self._last:
            return None
        base = TableFile(folder)

        def nbytes(parts: Any) -> int:
            return sum(length * _dtype(kind, self._optimizer).itemsize for kind, length in parts)

        parts = [(part.kind, part.length) for part in base.parts]
        parts += [part for census in censuses for part in census.changed.items()]
        is_compact = nbytes(parts) <= _MOST_GROWTH * sum(nbytes(census.whole.items()) for census in censuses)
        is_few = len(parts) <= min(_MOST_PARTS_A_SHARD * len(censuses), _MOST_PARTS)
        return base if is_compact and is_few else None

    def save(
        self, path: Any, content: dict[str, Any], extra: Any, incremental: bool, overwrite: bool
    ) -> SaveResult:
        """Commits the shards with the first process's `content` and `extra`."""
        store, is_first = self._store, self._store.processes.index == 0
        with store.together("save") as start:
            folder = checked_folder(path)
            spread = [where for where, leaf in leaves_by_path(extra, "extra") if is_spread(leaf)]
            start.settings.update({"incremental": bool(incremental), "What is sharded in extra": spread})
            start.note["shards"] = list(zip(store.numbers, map(_Census.of, store.tiers), strict=True))
        censuses = [_Census(*each) for _, each in sorted(s for note in start.notes for s in note["shards"])]
        extra = jax.tree.map(_collected, extra) if spread else extra

        content, files = {**content, "optimizer": _describe_optimizer(self._optimizer)}, dict[str, Any]()
        with store.together("the plan of a save") as plan:
            for name, tree in {"shared": store.shared[0], "extra": extra}.items() if is_first else ():
                content[name], files[f"{name}.bin"] = encode_tree(tree, name)
            if store.processes.count > 1 and (is_first or extra is not None):
                plan.note["extra"] = _checksums(extra)
            base = self._base(folder, censuses) if incremental and is_first else None
            plan.note["kept"] = len(base.parts) if base else None
        _check_one_extra([note.get("extra") for note in plan.notes])
        is_incremental, first = plan.notes[0]["kept"] is not None, plan.notes[0]["kept"] or 0

        parts, shards = (list(base.parts), dict(base.shards)) if base else ([], {})
        kept = {part.file: base.content["files"][part.file] for part in parts} if base else {}
        lengths = [census.changed if is_incremental else census.whole for census in censuses]
        new = [(shard, kind) for shard, each in enumerate(lengths) for kind in each if each[kind]]
        for number, (shard, kind) in enumerate(new, first):
            file, is_local = f"{number}-{kind}.npy", shard in store.numbers
            blocks = (
                elements(store.tiers[shard - store.numbers.start], kind, is_incremental) if is_local else ()
            )
            part, pieces = encode_part(
                kind, file, _dtype(kind, self._optimizer), lengths[shard][kind], blocks
            )
            parts.append(part)
            if is_local:
                files[file] = pieces
            if store.count > 1:
                shards[file] = [shard, store.count]
        content |= {"parts": [part._asdict() for part in parts]} | ({"shards": shards} if shards else {})
        written = write_checkpoint(
            folder,
            FORMAT,
            content,
            files,
            names=FILE_NAMES,
            kept=kept,
            claim=functools.partial(self._lineage.claim, folder, overwrite=overwrite),
            processes=store.processes,
        )
        self._count_from(written.stamp)
        return SaveResult(is_incremental, sum(each[ROWS] for each in lengths), written.nbytes)

    def _count_from(self, checkpoint_stamp: Any) -> None:
        self._last = None  # If the marking is interrupted, the next save is whole.
        for tiers in self._store.tiers:
            tiers.index.mark_saved()
        self._last = checkpoint_stamp

    def load(self, stored: TableFile, features: Features) -> None:
        """Streams into empty tiers, a block at a time, the parts that can hold their keys, and warms them."""
        store = self._store
        _check_optimizer(stored, self._optimizer)
        totals = (part.length * stored.shards.get(part.file, (0, 1))[1] for part in stored.parts)
        expected = max(totals, default=0) // store.count
        for tiers in store.tiers:
            tiers.index.reserve(min(expected, sum(part.length for part in stored.parts)))
        for part in stored.parts:
            for block in stored.blocks(part) if stored.may_hold(part, store.numbers, store.count) else ():
                # Only a damaged file has no key here, and its checksum comes after its last block.
                if block["feature"].all():
                    self._deal(part.kind, block)
                    features.note_wide(block["id"], block["feature"])
        self._count_from(stored.stamp)
        self._lineage = Lineage(stored.content)
        store.share(self._optimizer.resumed(stored_tree(stored, "shared")))
        for tiers in store.tiers:
            tiers.warm()

    def _deal(self, kind: str, block: np.ndarray) -> None:
        store = self._store
        if store.count == 1:
            return _apply(store.tiers[0], kind, block)
        groups = grouped(shard_of(_words(block)[:, :KEY_WORDS], store.count), store.count)
        for number, tiers in zip(store.numbers, store.tiers, strict=True):
            if len(groups[number]):
                _apply(tiers, kind, block[groups[number]])


def _apply(tiers: Tiers, kind: str, block: np.ndarray) -> None:
    keys = _words(block)[:, :KEY_WORDS].copy()
    if kind == DELETED:
        return _bulk.delete(tiers, keys)
    tiers.make_room(len(keys))
    places = tiers.index.add(keys)
    tiers.release(places)
    for name in ("frequency", "version"):
        tiers.index.entries[name][places] = block[name]
    tiers.score_by_frequency(places)
    if kind == ROWS:
        tiers.host.add(places, _words(block)[:, COUNT.itemsize // 4 :])


def checked_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"path is {path!r}. Give the path of a folder.")
    return Path(path)


def restored_options(stored: TableFile, given: dict[str, Any]) -> dict[str, Any]:
    """A new table's options: the `given` ones over the checkpoint's."""
    options = {name: stored.content[name] for name in ("dim", "seed", "initializer", "min_count")} | given
    if options["dim"] != (dim := stored.content["dim"]):
        raise InputError(f"dim is {options['dim']!r}, but {stored.folder} has {dim}. Leave it out.")
    if options["initializer"] is None:
        raise InputError(
            f"The table in {stored.folder} had a function as its initializer. Pass it as initializer=."
        )
    return options


def stored_tree(stored: TableFile, name: str, like: Any = None) -> Any:
    """Returns the pytree called `shared` or `extra`."""
    return decode_tree(stored.content[name], b"".join(stored.read(f"{name}.bin")), name, like)


def _check_optimizer(stored: TableFile, optimizer: RowOptimizer) -> None:
    def words(leaf: dict[str, Any]) -> str:
        # A shared leaf's type may follow `jax_enable_x64`, and is cast.
        kind = f"{leaf['dtype']}{leaf['shape']} a row" if leaf["per_row"] else f"shared {leaf['shape']}"
        return f"state{leaf['path']} ({kind})"

    saved, given = map(words, stored.content["optimizer"]), map(words, _describe_optimizer(optimizer))
    for was, now in itertools.zip_longest(saved, given, fillvalue="nothing"):
        if was != now:
            raise InputError(
                f"The optimizer of {stored.folder} has {was} where the given one has {now}. "
                "Restore with the same kind of optimizer; its hyperparameters may change."
            )
