"""Streams a checkpoint into an empty table, on any mesh."""

import itertools
from collections.abc import Mapping

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json, PyTree
from jaxfront._io.store._document import checksum
from jaxfront._io.store._table_file import COUNT, DELETED, ROWS, TableFile, shard_of
from jaxfront._io.store._tree import decode_tree
from jaxfront.embedding._checkpoint._history import History
from jaxfront.embedding._checkpoint._parts import checked_folder, describe_optimizer, words_of
from jaxfront.embedding._mesh._placement import Placement, grouped, processes_of
from jaxfront.embedding._rows._optimizer import RowOptimizer
from jaxfront.embedding._shard import _blocks
from jaxfront.embedding._shard._shard import Shard
from jaxfront.embedding._store._state import Store
from jaxfront.embedding._types import Folder
from jaxfront.pallas.cache._layout import KEY_WORDS


def open_checkpoint(path: Folder, given: Mapping[str, PyTree]) -> tuple[TableFile, dict[str, PyTree]]:
    """Returns the checkpoint, and a new table's options: the `given` ones over the checkpoint's."""
    placement = Placement.of(given.get("mesh"), given.get("axis_name"))
    with processes_of(placement).together("restore") as barrier:
        stored = TableFile(checked_folder(path))
        options = {name: stored.content[name] for name in ("dim", "seed", "initializer", "min_count")}
        options.update(given)
        if options["dim"] != (dim := stored.content["dim"]):
            raise InputError(f"dim is {options['dim']!r}, but {stored.folder} has {dim}. Leave it out.")
        if options["initializer"] is None:
            raise InputError(
                f"The table in {stored.folder} had a function as its initializer. Pass it as initializer=."
            )
        barrier.settings["The checkpoint's checksum"] = checksum(stored.content)[:16]
    return stored, options


def load(store: Store, stored: TableFile, template: PyTree) -> tuple[History, PyTree]:
    """Fills an empty store and warms its caches. Returns its history, and `extra` in `template`'s form."""
    with store.together("the end of restore"), store.outside_mesh():
        extra = _stored_tree(stored, "extra", template)
        store.features.add(stored.content["features"])
        _check_optimizer(stored, store.options.optimizer)
        _load_parts(store, stored)
        history = History(stored.content)
        history.count_changes_from(stored.stamp, store.shards)
        shared_state = store.options.optimizer.resumed(_stored_tree(stored, "shared"))
        for shard in store.shards:
            shard.set_shared_state(shared_state)
            shard.warm()
        store.step = stored.content["step"]
    return history, extra


def _load_parts(store: Store, stored: TableFile) -> None:
    """Reads, a block at a time, the parts that can hold the local shards' keys."""
    totals = (part.length * stored.shards.get(part.file, (0, 1))[1] for part in stored.parts)
    expected = max(totals, default=0) // store.shard_count
    for shard in store.shards:
        shard.index.reserve(min(expected, sum(part.length for part in stored.parts)))
    for part in stored.parts:
        if not stored.may_hold(part, store.shard_numbers, store.shard_count):
            continue
        for block in stored.blocks(part):
            # Only a damaged file has no key here, and its checksum comes after its last block.
            if block["feature"].all():
                _load_block(store, part.kind, block)
                store.features.note_wide(block["id"], block["feature"])


def _load_block(store: Store, kind: str, block: np.ndarray) -> None:
    if store.shard_count == 1:
        return _apply(store.shards[0], kind, block)
    groups = grouped(shard_of(words_of(block)[:, :KEY_WORDS], store.shard_count), store.shard_count)
    for number, shard in zip(store.shard_numbers, store.shards, strict=True):
        if len(groups[number]):
            _apply(shard, kind, block[groups[number]])


def _apply(shard: Shard, kind: str, block: np.ndarray) -> None:
    words = words_of(block)
    keys = words[:, :KEY_WORDS].copy()
    if kind == DELETED:
        _blocks.delete(shard, keys)
    else:
        records = words[:, COUNT.itemsize // 4 :] if kind == ROWS else None
        shard.load(keys, block["frequency"], block["version"], records)


def _stored_tree(stored: TableFile, name: str, like: PyTree = None) -> PyTree:
    """Returns the pytree called `shared` or `extra`."""
    return decode_tree(stored.content[name], b"".join(stored.read(f"{name}.bin")), name, like)


def _check_optimizer(stored: TableFile, optimizer: RowOptimizer) -> None:
    def in_words(leaf: dict[str, Json]) -> str:
        # A shared leaf's type may follow `jax_enable_x64`, and is cast.
        kind = f"{leaf['dtype']}{leaf['shape']} a row" if leaf["per_row"] else f"shared {leaf['shape']}"
        return f"state{leaf['path']} ({kind})"

    saved = map(in_words, stored.content["optimizer"])
    given = map(in_words, describe_optimizer(optimizer))
    for was, now in itertools.zip_longest(saved, given, fillvalue="nothing"):
        if was != now:
            raise InputError(
                f"The optimizer of {stored.folder} has {was} where the given one has {now}. "
                "Restore with the same kind of optimizer; its hyperparameters may change."
            )
