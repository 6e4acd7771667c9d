"""Reads, writes and removes any number of keys, a bounded block at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfront._core._errors import InputError, finite_number, whole_number
from jaxfront.embedding._batch._keys import deduplicate
from jaxfront.embedding._host._entries import NOWHERE
from jaxfront.embedding._tiers import Tiers

_BLOCK_NBYTES, _MOST_BLOCK_ROWS = 1 << 23, 1 << 14


def blocks(tiers: Tiers, total: int) -> Iterator[slice]:
    rows = min(max(_BLOCK_NBYTES // (4 * tiers.optimizer.record_width), 1), _MOST_BLOCK_ROWS)
    return (slice(start, start + rows) for start in range(0, total, rows))


def held_ids(shards: Sequence[Tiers]) -> dict[int, np.ndarray]:
    """The sorted ids that have a row, by their feature's tag."""
    parts: dict[int, list[np.ndarray]] = {}
    for _, entries in (block for tiers in shards for block in tiers.index.scan()):
        tags = np.where(entries["tier"] == NOWHERE, 0, entries["feature"])
        for tag in set(np.unique(tags).tolist()) - {0}:
            parts.setdefault(tag, []).append(entries["id"][tags == tag])
    ids = {tag: np.concatenate(parts.pop(tag)) for tag in list(parts)}
    for array in ids.values():
        array.sort()
    return ids


def read(tiers: Tiers, keys: np.ndarray) -> np.ndarray:
    rows = np.empty((len(keys), tiers.optimizer.row_field.width), np.float32)
    for block in blocks(tiers, len(keys)):
        distinct, _, positions = deduplicate(keys[block])
        rows[block] = np.asarray(tiers.peek(distinct, initial=True))[positions]
    return rows


def write(tiers: Tiers, keys: np.ndarray, rows: np.ndarray, step: int, **columns: np.ndarray) -> None:
    """Sets rows and, by their names in the entries, other `columns`. A repeated key gets its last values."""
    if tiers.host.disk is None:
        tiers.make_room(len(keys))
    for block in blocks(tiers, len(keys)):
        distinct, counts, positions = deduplicate(keys[block])
        last = np.full(len(distinct), block.start)
        np.maximum.at(last, positions, block.start + np.arange(len(positions)))
        places = tiers.write(distinct, rows[last].astype(np.float32), step)
        for name, values in columns.items():
            tiers.index.entries[name][places[counts > 0]] = values[last[counts > 0]]


def export(tiers: Tiers, keys: np.ndarray, step: int) -> list[np.ndarray]:
    """The keys' rows, frequencies and versions."""
    places, entries = tiers.index.find(keys), tiers.index.entries
    frequencies = np.where(places < 0, 0, entries["frequency"][places])
    versions = np.where(places < 0, step, entries["version"][places])
    return [read(tiers, keys), frequencies, versions]


def delete(tiers: Tiers, keys: np.ndarray) -> None:
    for block in blocks(tiers, len(keys)):
        places = tiers.index.find(keys[block])
        tiers.remove(np.unique(places[places >= 0]))


def expiry_limits(max_age: Any, min_norm: Any) -> tuple[int, float]:
    """The arguments of `Table.expire`, with a limit that every key passes for one that was left out."""
    if max_age is None and min_norm is None:
        raise InputError("expire was given no test. Give max_age=, min_norm= or both.")
    age = 2**62 if max_age is None else whole_number("max_age", max_age, minimum=0, maximum=2**62)
    return age, 0.0 if min_norm is None else float(finite_number("min_norm", min_norm))


def refuse_unknown_ages(shards: Sequence[Tiers], step: int, max_age: int) -> None:
    """Refuses versions that were imported without their step, once one of them may be too old."""
    bounds = []
    for _, entries in (block for tiers in shards for block in tiers.index.scan()):
        if len(ahead := entries["version"][entries["version"] > step]):
            bounds += [int(ahead.min()), int(ahead.max())]
    # They are oldest if they were imported at step 0, from a source that stood at the newest.
    if bounds and max(bounds) - min(bounds) + step > max_age:
        raise InputError(
            f"The table is at step {step:,}, but has imported keys with versions up to {max(bounds):,}, "
            "whose ages are unknown. Give import_arrays the source's step=, or import the keys without "
            "versions to count their ages from then."
        )


def expire(tiers: Tiers, oldest_version: int, min_norm: float) -> None:
    dim = tiers.optimizer.row_field.width
    for places, entries in tiers.index.scan():
        is_expired = entries["version"] < oldest_version
        if min_norm > 0:
            candidates = np.flatnonzero(~is_expired & (entries["tier"] != NOWHERE))
            for block in blocks(tiers, len(candidates)):
                rows = tiers.words(places[candidates[block]], dim).view(np.float32).astype(np.float64)
                is_expired[candidates[block]] = np.linalg.norm(rows, axis=1) < min_norm
        tiers.remove(places[is_expired])
