"""Reads, writes and removes any number of one shard's keys, a bounded block at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.embedding._batch._distinct import deduplicate
from jaxfront.embedding._host._entries import NOWHERE
from jaxfront.embedding._shard._shard import Shard

_BLOCK_NBYTES = 1 << 23
_MOST_BLOCK_ROWS = 1 << 14


def blocks(shard: Shard, total: int) -> Iterator[slice]:
    rows = min(max(_BLOCK_NBYTES // (4 * shard.optimizer.record_width), 1), _MOST_BLOCK_ROWS)
    return (slice(start, start + rows) for start in range(0, total, rows))


def held_ids(shards: Sequence[Shard]) -> dict[int, np.ndarray]:
    """The sorted ids that have a row, by their feature's tag."""
    parts: dict[int, list[np.ndarray]] = {}
    for _, entries in (block for shard in shards for block in shard.index.scan()):
        tags = np.where(entries["tier"] == NOWHERE, 0, entries["feature"])
        for tag in set(np.unique(tags).tolist()) - {0}:
            parts.setdefault(tag, []).append(entries["id"][tags == tag])
    ids = {tag: np.concatenate(parts.pop(tag)) for tag in list(parts)}
    for array in ids.values():
        array.sort()
    return ids


def read(shard: Shard, keys: np.ndarray) -> np.ndarray:
    """The keys' rows, or their initial rows."""
    rows = np.empty((len(keys), shard.optimizer.row_field.width), np.float32)
    for block in blocks(shard, len(keys)):
        distinct, _, positions = deduplicate(keys[block])
        rows[block] = np.asarray(shard.peek(distinct, initial=True))[positions]
    return rows


def write(shard: Shard, keys: np.ndarray, rows: np.ndarray, step: int, **columns: np.ndarray) -> None:
    """Sets rows and, by their names in the entries, other `columns`. A repeated key gets its last values."""
    if shard.tiers.host.disk is None:
        shard.tiers.make_room(len(keys))
    for block in blocks(shard, len(keys)):
        distinct, counts, positions = deduplicate(keys[block])
        last = np.full(len(distinct), block.start)
        np.maximum.at(last, positions, block.start + np.arange(len(positions)))
        handles = shard.write(distinct, rows[last].astype(np.float32), step)
        for name, values in columns.items():
            shard.index.entries[name][handles[counts > 0]] = values[last[counts > 0]]


def export(shard: Shard, keys: np.ndarray, step: int) -> list[np.ndarray]:
    """The keys' rows, frequencies and versions."""
    handles = shard.index.find(keys)
    entries = shard.index.entries
    frequencies = np.where(handles < 0, 0, entries["frequency"][handles])
    versions = np.where(handles < 0, step, entries["version"][handles])
    return [read(shard, keys), frequencies, versions]


def delete(shard: Shard, keys: np.ndarray) -> None:
    for block in blocks(shard, len(keys)):
        handles = shard.index.find(keys[block])
        shard.remove(np.unique(handles[handles >= 0]))


def refuse_unknown_ages(shards: Sequence[Shard], step: int, max_age: int) -> None:
    """Refuses versions that were imported without their step, once one of them may be too old."""
    bounds = []
    for _, entries in (block for shard in shards for block in shard.index.scan()):
        if len(ahead := entries["version"][entries["version"] > step]):
            bounds += [int(ahead.min()), int(ahead.max())]
    # They are oldest if they were imported at step 0, from a source that stood at the newest.
    if bounds and max(bounds) - min(bounds) + step > max_age:
        raise InputError(
            f"The table is at step {step:,}, but has imported keys with versions up to {max(bounds):,}, "
            "whose ages are unknown. Give import_arrays the source's step=, or import the keys without "
            "versions to count their ages from then."
        )


def expire(shard: Shard, oldest_version: int, min_norm: float) -> None:
    dim = shard.optimizer.row_field.width
    for handles, entries in shard.index.scan():
        is_expired = entries["version"] < oldest_version
        if min_norm > 0:
            candidates = np.flatnonzero(~is_expired & (entries["tier"] != NOWHERE))
            for block in blocks(shard, len(candidates)):
                rows = shard.words(handles[candidates[block]], dim).view(np.float32).astype(np.float64)
                is_expired[candidates[block]] = np.linalg.norm(rows, axis=1) < min_norm
        shard.remove(handles[is_expired])
