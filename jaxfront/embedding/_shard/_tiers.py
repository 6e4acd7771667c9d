"""Keeps exactly one record for each admitted key: in the cache, in host memory or on the disk."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxfront.embedding._cache._interface import Cache, Misses, Patch, WriteBack
from jaxfront.embedding._cache.cpu._cache import CpuCache
from jaxfront.embedding._cache.device._cache import DeviceCache
from jaxfront.embedding._cache.policy._policy import Policy
from jaxfront.embedding._host._entries import CACHE, DISK, HOST, NOWHERE, record_swaps
from jaxfront.embedding._host._index import Index
from jaxfront.embedding._host._memory import Host
from jaxfront.embedding._records._fields import Field
from jaxfront.embedding._records._moves import gather
from jaxfront.embedding._shard._interrupts import uninterrupted
from jaxfront.embedding._shard._options import ShardOptions
from jaxfront.embedding._shard._stats import Stats
from jaxfront.embedding._types import Array
from jaxfront.pallas.cache._layout import WAYS


class Located(NamedTuple):
    """Some keys, their handles, and `Index.locate` of those: their records' slots in each tier."""

    keys: np.ndarray
    handles: np.ndarray
    slots: np.ndarray


class _InFlight(NamedTuple):
    """A lookup whose victims have not reached the host yet."""

    batch: Located
    misses: Misses
    write_back: WriteBack


class Tiers:
    """A miss swaps places with its victim. One that finds no room is served from the host, and updated there.

    Callers `make_room` first, so that running out of memory or disk loses nothing. If the cache itself fails
    in the middle of a swap, every later call raises rather than serve or save a wrong row.

    Attributes:
        last_served: The last batch, until a record moves. It spares that batch's update a search.
    """

    def __init__(
        self, options: ShardOptions, index: Index, policy: Policy, stats: Stats, device: jax.Device | None
    ) -> None:
        self._index = index
        self._policy = policy
        self._stats = stats
        self._width = options.optimizer.record_width
        self._row = options.optimizer.row_field
        self.host = Host(index, stats, self._width, options.spill)
        self.cache: Cache = (
            CpuCache(options.buckets, self._width, policy.code)
            if options.implementation == "cpu"
            else DeviceCache(options.buckets, self._width, policy.code, options.implementation, device)
        )
        self.cache_rows = options.buckets * WAYS
        self.cached_rows = 0
        self.last_served: Located | None = None
        self._occupants = np.full(self.cache_rows, -1)  # The handle of the key in each slot of the cache
        self._in_flight: _InFlight | None = None
        self._is_broken = False

    def __len__(self) -> int:
        return self.cached_rows + len(self.host) + len(self.host.disk or ())

    def make_room(self, keys: int) -> None:
        """Spills what the last call left above the host's limit, and makes room for this many keys."""
        self.finish_evictions()
        self.last_served = None
        self.host.spill(self._policy)
        self._index.reserve(keys)
        self.host.reserve(keys)

    def serve(self, batch: Located, counts: np.ndarray, missed: np.ndarray) -> Array:
        """Returns a batch's rows, and caches what it can of the keys at the positions `missed`.

        Their records must be in host memory. `batch.slots` is corrected when the evictions finish.
        """
        entries = self._index.entries
        handles = batch.handles[missed]
        misses = Misses(missed, entries["slot"][handles].astype(np.int64), entries["score"][handles])
        self._is_broken = True
        rows, write_back = self.cache.serve(
            batch.keys, counts, self._policy.tick, misses, self.host.records, self._row
        )
        self.last_served = batch
        self._in_flight = _InFlight(batch, misses, write_back)
        self._is_broken = False
        if isinstance(self.cache, CpuCache):  # It has nothing to wait for.
            self._take_in_victims(self._in_flight)
        return rows

    def finish_evictions(self) -> None:
        """Takes in the last lookup's victims. All that needs to know where a record is calls this first.

        It waits for the lookup's kernels alone, so a device is busy with the step that was queued since.
        """
        if self._is_broken:
            raise RuntimeError(
                "This table failed while rows were between its tiers, so it can no longer be used or saved. "
                "Restore its last checkpoint, with a smaller cache_rows if the device ran out of memory."
            )
        if self._in_flight is not None:
            with uninterrupted():
                self._take_in_victims(self._in_flight)

    def _take_in_victims(self, in_flight: _InFlight) -> None:
        batch, misses, write_back = in_flight
        slots, scores = write_back(self.host.records)
        self._is_broken = True
        self._in_flight = None

        cached = np.flatnonzero(slots >= 0)
        handles = batch.handles[misses.positions[cached]]
        victims = record_swaps(self._index.entries, self._occupants, handles, slots[cached], scores[cached])
        self.host.reassign(misses.host_slots[cached], victims)
        evictions = int(np.count_nonzero(victims >= 0))
        self.cached_rows += len(cached) - evictions
        batch.slots[CACHE, misses.positions] = slots
        batch.slots[HOST, misses.positions] = np.where(slots < 0, misses.host_slots, -1)
        batch.slots[DISK] = -1
        self._is_broken = False

        self._stats.evictions += evictions
        self._stats.bytes_to_cache += 4 * self._width * len(cached)
        self._stats.bytes_to_host += 4 * self._width * evictions

    def mark_broken(self) -> None:
        """Makes every later call raise."""
        self._is_broken = True

    def locate(self, handles: np.ndarray) -> np.ndarray:
        """`Index.locate`, once no record is on its way."""
        self.finish_evictions()
        return self._index.locate(handles)

    def locate_in_memory(self, handles: np.ndarray) -> np.ndarray:
        """The same, after bringing up the distinct keys' records from the disk."""
        if self.host.disk is not None:
            self.make_room(len(handles))
            self.host.fetch(handles)
        return self.locate(handles)

    def read(
        self, slots: np.ndarray, fields: Sequence[Field], absent: Patch | None = None
    ) -> Sequence[Array]:
        """Returns fields of located records, and changes nothing. For no key they are `absent`, or 0."""
        on_host = np.flatnonzero(slots[HOST] >= 0)
        patches = [Patch(on_host, gather(self.host.records, slots[HOST, on_host], 0, self._width))]
        if self.host.disk and len(on_disk := np.flatnonzero(slots[DISK] >= 0)):
            patches.append(Patch(on_disk, self.host.disk.read(slots[DISK, on_disk])))
        if absent is not None:
            patches.append(absent)
        patch = Patch(*map(np.concatenate, zip(*patches, strict=True))) if patches[1:] else patches[0]
        return self.cache.read(slots[CACHE], fields, patch)

    def write(self, slots: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        """Sets neighbouring fields of records that were located in memory."""
        self.cache.write(slots[CACHE], fields, values, self.host.records, slots[HOST])

    def release(self, handles: np.ndarray) -> None:
        """Frees the keys' records."""
        self.last_served = None
        in_cache, on_host, on_disk = (slots[slots >= 0] for slots in self.locate(handles)[CACHE:])
        if len(in_cache):
            self.cache.erase(in_cache)
            self._occupants[in_cache] = -1
            self.cached_rows -= len(in_cache)
        self.host.free(on_host)
        if self.host.disk is not None:
            self.host.disk.remove(on_disk)
        self._index.entries["tier"][handles] = NOWHERE
