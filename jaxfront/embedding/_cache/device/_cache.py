"""The host's side of a cache on a JAX device: it pads what it sends, and launches the programs."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxfront._core._dispatch import Implementation
from jaxfront.embedding._cache._interface import Evictions, Misses, Patch, WriteBack
from jaxfront.embedding._cache.device import _records
from jaxfront.embedding._cache.device._directory import as_words, erase, ops_of
from jaxfront.embedding._records._fields import BLOCK_ROWS, Field
from jaxfront.embedding._records._moves import gather, scatter
from jaxfront.embedding._types import Array
from jaxfront.pallas.cache._layout import PLANES, WAYS, Tick

# A large batch's misses go in blocks of this share of it, since each block costs a few kernel launches.
_LARGE_BLOCKS = 8


class _Block(NamedTuple):
    """The elements `part` of some arrays, which go to the device padded to `size`."""

    part: slice
    size: int

    def of(self, array: np.ndarray, fill: int = 0, dtype: DTypeLike | None = None) -> np.ndarray:
        return _padded(array[self.part], self.size, fill, dtype)


class _Victims(NamedTuple):
    """What the device answers for one block of misses."""

    slots: jax.Array
    scores: jax.Array
    records: jax.Array


class DeviceCache:
    """Implements `Cache`. The shapes that it compiles for follow from the padded batch alone."""

    def __init__(
        self,
        buckets: int,
        width: int,
        policy: int,
        implementation: Implementation,
        device: jax.Device | None = None,
    ) -> None:
        self._policy = policy
        self._ops = ops_of(implementation)
        self._directory = jnp.zeros((PLANES, buckets, WAYS), jnp.uint32, device=device)
        self._records = jnp.zeros((buckets * WAYS, width), jnp.uint32, device=device)
        self._shapes_seen: set[Hashable] = set()

    def serve(
        self, keys: np.ndarray, counts: np.ndarray, tick: Tick, misses: Misses, host: np.ndarray, row: Field
    ) -> tuple[Array, WriteBack]:
        tick = as_words(tick)
        self._directory, slots = self._ops.lookup(self._directory, keys, counts, tick, self._policy)
        (rows,) = _records.read(self._records, slots, (row,))

        blocks = self._blocks(len(misses.positions), len(keys), "serve")
        answers = []
        for block in blocks:
            missed_keys = _padded(keys[misses.positions[block.part]], block.size)
            missed_records = gather(host, block.of(misses.host_slots, -1), 0, host.shape[1])
            self._directory, slots, victims = self._ops.evict(
                self._directory, missed_keys, block.of(misses.scores), tick
            )
            answers.append(_Victims(slots, *_records.read_victims(self._records, slots, victims)))
            jax.copy_to_host_async(answers[-1])
            self._records, rows = _records.write_misses(
                self._records, rows, slots, block.of(misses.positions, -1, np.int32), missed_records
            )
        return rows, functools.partial(_write_back, misses, blocks, answers)

    def erase(self, slots: np.ndarray) -> None:
        for start in range(0, len(slots), BLOCK_ROWS):
            block = _padded(slots[start : start + BLOCK_ROWS], BLOCK_ROWS, -1, np.int32)
            self._directory = erase(self._directory, block)

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        fields = tuple(fields)
        values = _records.read(self._records, slots.astype(np.int32), fields)
        for block in self._blocks(len(patch.positions), len(slots), "read", fields):
            positions = block.of(patch.positions, -1, np.int32)
            values = _records.patch(values, positions, block.of(patch.records), fields)
        return values

    def write(
        self,
        slots: np.ndarray,
        fields: Sequence[Field],
        values: Sequence[Array],
        host: np.ndarray,
        host_slots: np.ndarray,
    ) -> None:
        fields = tuple(fields)
        uncached = np.flatnonzero(host_slots >= 0)
        blocks = self._blocks(len(uncached), len(slots), "write", fields)
        packed = [_records.pack(values, block.of(uncached, 0, np.int32)) for block in blocks]
        self._records = _records.write(self._records, slots.astype(np.int32), values, fields)
        if len(uncached):
            for block, words in zip(blocks, jax.device_get(packed), strict=True):
                targets = host_slots[uncached[block.part]]
                scatter(host, targets, fields[0].start, words[: len(targets)])

    def _blocks(self, count: int, padded: int, *purpose: Hashable) -> list[_Block]:
        """Covers `count` of a padded batch's keys with full large blocks, and then small ones.

        A new shape also gets a block of each size with no keys, so that no later miss or overflow compiles.
        """
        small = min(padded, BLOCK_ROWS)
        large = max(small, padded // _LARGE_BLOCKS)
        tail = count - count % large
        blocks = [_Block(slice(start, start + large), large) for start in range(0, tail, large)]
        blocks += [_Block(slice(start, start + small), small) for start in range(tail, count, small)]
        if (shape := (padded, *purpose)) not in self._shapes_seen:
            self._shapes_seen.add(shape)
            blocks += [_Block(slice(0), size) for size in {small, large} - {block.size for block in blocks}]
        return blocks


def _write_back(
    misses: Misses, blocks: Sequence[_Block], answers: Sequence[_Victims], host: np.ndarray
) -> Evictions:
    total = len(misses.positions)
    evictions = Evictions(np.empty(total, np.int64), np.empty(total, np.uint32))
    for block, victims in zip(blocks, jax.device_get(answers), strict=True):
        host_slots = misses.host_slots[block.part]
        slots, scores, records = (array[: len(host_slots)] for array in victims)
        evictions.slots[block.part] = slots
        evictions.scores[block.part] = scores
        scatter(host, np.where(slots < 0, -1, host_slots), 0, records)
    return evictions


def _padded(array: np.ndarray, rows: int, fill: int = 0, dtype: DTypeLike | None = None) -> np.ndarray:
    padded = np.full((rows, *array.shape[1:]), fill, dtype or array.dtype)
    padded[: len(array)] = array
    return padded
