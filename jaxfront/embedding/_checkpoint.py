"""Streams the tiers into a checkpoint, whole or as the changes since the last, and back."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxfront._cache_layout import KEY_WORDS
from jaxfront._errors import InputError
from jaxfront.cpu._entries import NOWHERE
from jaxfront.embedding import _bulk
from jaxfront.embedding._optimizer import RowOptimizer
from jaxfront.embedding._tiers import Tiers
from jaxfront.io._checkpoint import stamp, write_checkpoint
from jaxfront.io._table_file import (
    COUNT,
    COUNTS,
    DELETED,
    FORMAT,
    ROWS,
    TableFile,
    element_dtype,
    encode_part,
)
from jaxfront.io._tree import decode_tree, encode_tree

# Past either, a save is whole again. They bound the folder's size, and the time that a restore takes.
_MOST_GROWTH, _MOST_PARTS = 2, 100


class Saved(NamedTuple):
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


def _census(tiers: Tiers) -> dict[bool, dict[str, int]]:
    """The lengths of the parts of an incremental save and of a whole one."""
    lengths = {only_changed: dict.fromkeys((DELETED, COUNTS, ROWS), 0) for only_changed in (True, False)}
    lengths[True][DELETED] = sum(map(len, tiers.index.removed))
    for _, entries in tiers.index.scan():
        for only_changed, kind in itertools.product(lengths, (COUNTS, ROWS)):
            lengths[only_changed][kind] += len(_chosen(entries, kind, only_changed))
    return lengths


class Checkpoints:
    """Saves and loads one table's tiers, and remembers the checkpoint that their changes are counted from."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._last: Any = None

    def _base(self, folder: Path, lengths: dict[bool, dict[str, int]]) -> TableFile | None:
        """The checkpoint in `folder`, if it is the last one, untouched, and worth adding to."""
        if self._last is None or stamp(folder, FORMAT) != self._last:
            return None
        base = TableFile(folder)

        def nbytes(parts: Any) -> int:
            return sum(length * _dtype(kind, self._tiers.optimizer).itemsize for kind, length in parts)

        parts = [(part.kind, part.length) for part in base.parts] + list(lengths[True].items())
        is_compact = nbytes(parts) <= _MOST_GROWTH * nbytes(lengths[False].items())
        return base if is_compact and len(parts) <= _MOST_PARTS else None

    def save(
        self,
        folder: Path,
        content: dict[str, Any],
        trees: dict[str, Any],
        incremental: bool,
    ) -> Saved:
        """Commits the tiers with `content`, and with the pytrees `shared` and `extra`."""
        tiers = self._tiers
        content, files = {**content, "optimizer": _describe_optimizer(tiers.optimizer)}, dict[str, Any]()
        for name, tree in trees.items():
            content[name], files[f"{name}.bin"] = encode_tree(tree, name)
        lengths = _census(tiers)
        base = self._base(folder, lengths) if incremental else None
        parts = list(base.parts) if base else []
        kept = {part.file: base.content["files"][part.file] for part in parts} if base else {}
        for kind, length in lengths[bool(base)].items():
            if length:
                file, blocks = f"{len(parts)}-{kind}.npy", elements(tiers, kind, bool(base))
                part, files[file] = encode_part(kind, file, _dtype(kind, tiers.optimizer), length, blocks)
                parts.append(part)
        content["parts"] = [part._asdict() for part in parts]
        written = write_checkpoint(folder, FORMAT, content, files, kept=kept)
        self._count_from(written.stamp)
        return Saved(bool(base), lengths[bool(base)][ROWS], written.nbytes)

    def _count_from(self, checkpoint_stamp: Any) -> None:
        self._last = None  # If the marking is interrupted, the next save is whole.
        self._tiers.index.mark_saved()
        self._last = checkpoint_stamp

    def load(self, stored: TableFile) -> None:
        """Streams every part into empty tiers, one block at a time."""
        tiers = self._tiers
        _check_optimizer(stored, tiers.optimizer)
        tiers.index.reserve(max((part.length for part in stored.parts), default=0))
        for part in stored.parts:
            for block in stored.blocks(part):
                # Only a damaged file has no key here, and its checksum comes after its last block.
                if block["feature"].all():
                    self._apply(part.kind, block)
        self._count_from(stored.stamp)

    def _apply(self, kind: str, block: np.ndarray) -> None:
        tiers, keys = self._tiers, _words(block)[:, :KEY_WORDS].copy()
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
