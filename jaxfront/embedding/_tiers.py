"""Keeps exactly one record for each admitted key: in the cache, in host memory or on the disk."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxfront._core._dispatch import Implementation
from jaxfront.embedding._batch._keys import padded_size
from jaxfront.embedding._cache._device import DeviceCache
from jaxfront.embedding._cache._interface import BLOCK_ROWS, Array, Arrivals, Cache, Field, Patch, Trades
from jaxfront.embedding._cache._pace import compare_with_lru, new_pace, speed
from jaxfront.embedding._cache.cpu._cache import CpuCache
from jaxfront.embedding._cache.cpu._kernels import scores_after, tick_at
from jaxfront.embedding._host._entries import CACHE, DISK, HOST, NOWHERE, add_uses, set_versions, trade
from jaxfront.embedding._host._host import Host, Overflow
from jaxfront.embedding._host._index import Index
from jaxfront.embedding._host._records import gather
from jaxfront.embedding._interrupts import uninterrupted
from jaxfront.embedding._rows._optimizer import RowOptimizer
from jaxfront.embedding._stats import Stats
from jaxfront.pallas.cache._layout import DECAY, FEATURE, MOST_USES, WAYS, Tick


class Fetched(NamedTuple):
    """Some keys' places in the index, and their records' lines in each tier."""

    places: np.ndarray
    lines: np.ndarray


class Tiers:
    """A key that finds no room in the cache is served from the host, and updated there.

    Methods take distinct keys, or their places in the index, where -1 is no key. Each first makes the room
    that it needs in memory and on the disk, so that running out loses nothing. If the cache itself fails in
    the middle of an exchange, every later call raises rather than serve or save a wrong row.
    """

    def __init__(
        self,
        *,
        buckets: int,
        policy: int,
        implementation: Implementation,
        optimizer: RowOptimizer,
        initial_rows: Callable[[np.ndarray], np.ndarray],
        min_count: int,
        overflow: Overflow | None,
        device: jax.Device | None,
    ) -> None:
        self.cache_rows, self.min_count, self.optimizer = buckets * WAYS, min_count, optimizer
        self._policy, self._initial_rows, self._width = policy, initial_rows, optimizer.record_width
        self.index, self.stats = Index(), Stats()
        self.host = Host(self.index, self.stats, self._width, overflow)
        self.cache: Cache = (
            CpuCache(buckets, self._width, policy)
            if implementation == "cpu"
            else DeviceCache(buckets, self._width, policy, implementation, device)
        )
        self._owners = np.full(self.cache_rows, -1)
        self._cached = self._lookups = self._requests = 0
        # The keys, places and lines of the last `use`, until a record moves. They spare `update` a search.
        self._last_use: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._unsettled: tuple[Callable[[np.ndarray], Trades], Arrivals, np.ndarray, np.ndarray] | None = None
        self._is_torn = False
        self._buckets, self._pace = buckets, new_pace(buckets)

    def __len__(self) -> int:
        return self._cached + len(self.host) + len(self.host.disk or ())

    def _tick(self) -> Tick:
        return tick_at(self._policy, self._lookups, self._requests, self.cache_rows)

    def make_room(self, keys: int) -> None:
        """Spills what the last call left above the host's limit, and makes room for this many keys."""
        self.settle()
        self._last_use = None
        self.host.spill(self._tick().now)
        self.index.reserve(keys)
        self.host.reserve(keys)

    def use(self, keys: np.ndarray, counts: np.ndarray, step: int) -> Array:
        """Counts the uses of padded keys, admits and caches those that it may, and returns their rows.

        A key that is not admitted gets zeros and is blanked in `keys`, since its gradient is no row's.
        """
        self.make_room(len(keys))
        self._lookups += 1
        self._requests += int(counts.sum()) * speed(self._pace.debt[0], self._buckets)
        tick, entries = self._tick(), self.index.entries
        places = self.index.add(keys)
        lines = self.index.locate(places)
        missed = np.flatnonzero((lines[CACHE] < 0) & (places >= 0))
        theirs = places[missed]
        self.stats.hits += int(np.count_nonzero(lines[CACHE] >= 0))
        self.stats.misses += len(missed)
        add_uses(entries, places, counts)
        entries["score"][theirs] = scores_after(
            self._policy, entries["score"][theirs], counts[missed], tick.now
        )

        rowless = missed[entries["tier"][theirs] == NOWHERE]
        set_versions(entries, places[rowless], step)
        is_admitted = entries["frequency"][places[rowless]] >= self.min_count
        for block in _blocks(rowless[is_admitted], BLOCK_ROWS):
            self.host.add(
                places[block], self.optimizer.new_records(self._initial_rows(keys.take(block, axis=0)))
            )
        places[rowless[~is_admitted]], keys[rowless[~is_admitted]] = -1, 0
        if self._policy == DECAY:
            compare_with_lru(self._pace, self._buckets, keys, lines[CACHE], tick.stamp)

        arrivals = missed[places[missed] >= 0]
        self.host.fetch(places[arrivals])
        self._last_use = keys, places, lines
        return self._serve(keys, counts, places, arrivals, lines)

    def _serve(
        self,
        keys: np.ndarray,
        counts: np.ndarray,
        places: np.ndarray,
        positions: np.ndarray,
        lines: np.ndarray,
    ) -> Array:
        """Offers the cache the host records of the keys at `positions`. Settling then corrects `lines`."""
        entries, theirs = self.index.entries, places[positions]
        arrivals = Arrivals(positions, entries["line"][theirs].astype(np.int64), entries["score"][theirs])
        self._is_torn = True
        rows, finish = self.cache.serve(
            keys, counts, self._tick(), arrivals, self.host.records, self.optimizer.row_field
        )
        self._unsettled, self._is_torn = (finish, arrivals, theirs, lines), False
        if isinstance(self.cache, CpuCache):  # It has nothing to wait for.
            self._settle()
        return rows

    def settle(self) -> None:
        """Takes in the last lookup's victims. All that needs to know where a record is calls this first.

        It waits for the lookup's kernels alone, so a device is busy with the step that was queued since.
        """
        if self._is_torn:
            raise RuntimeError(
                "This table failed while rows were between its tiers, so it can no longer be used or saved. "
                "Restore its last checkpoint, with a smaller cache_rows if the device ran out of memory."
            )
        if self._unsettled is not None:
            with uninterrupted():
                self._settle()

    def abandon(self) -> None:
        """Makes every later call raise."""
        self._is_torn = True

    def _settle(self) -> None:
        assert self._unsettled is not None
        finish, arrivals, places, lines = self._unsettled
        slots, scores = finish(self.host.records)
        self._unsettled, self._is_torn, taken = None, True, np.flatnonzero(slots >= 0)
        victims = trade(self.index.entries, self._owners, places[taken], slots[taken], scores[taken])
        self.host.reassign(arrivals.lines[taken], victims)
        evictions = int(np.count_nonzero(victims >= 0))
        self._cached += len(taken) - evictions
        lines[CACHE, arrivals.positions], lines[DISK] = slots, -1
        lines[HOST, arrivals.positions] = np.where(slots < 0, arrivals.lines, -1)
        self._is_torn = False
        self.stats.evictions += evictions
        self.stats.bytes_to_cache += 4 * self._width * len(taken)
        self.stats.bytes_to_host += 4 * self._width * evictions

    def _locate(self, places: np.ndarray) -> np.ndarray:
        self.settle()
        return self.index.locate(places)

    def _find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the places of the keys that have a record."""
        places = self.index.find(keys)
        return np.where(self.index.entries["tier"][places] == NOWHERE, -1, places)

    def _read(
        self, lines: np.ndarray, fields: Sequence[Field], absent: Patch | None = None
    ) -> Sequence[Array]:
        """Returns fields of located records, and changes nothing. For no key they are `absent`, or 0."""
        positions = np.flatnonzero(lines[HOST] >= 0)
        patches = [Patch(positions, gather(self.host.records, lines[HOST, positions], 0, self._width))]
        if self.host.disk and len(positions := np.flatnonzero(lines[DISK] >= 0)):
            patches.append(Patch(positions, self.host.disk.read(lines[DISK, positions])))
        if absent is not None:
            patches.append(absent)
        patch = Patch(*map(np.concatenate, zip(*patches, strict=True))) if patches[1:] else patches[0]
        return self.cache.read(lines[CACHE], fields, patch)

    def peek(self, keys: np.ndarray, *, initial: bool) -> Array:
        """Returns the rows of padded keys. A key with no record gets its initial row if `initial`, or 0."""
        places, absent = self._find(keys), None
        if initial and len(unseen := np.flatnonzero((places < 0) & (keys[:, FEATURE] != 0))):
            absent = Patch(unseen, self.optimizer.new_records(self._initial_rows(keys[unseen])))
        return self._read(self._locate(places), [self.optimizer.row_field], absent)[0]

    def words(self, places: np.ndarray, width: int) -> np.ndarray:
        """Returns the first `width` words of the records of any number of places."""
        padded = np.full(padded_size(0, len(places)), -1)
        padded[: len(places)] = places
        (words,) = self._read(self._locate(padded), [Field(0, width, "uint32")])
        return np.asarray(words)[: len(places)]

    def _lines_in_memory(self, places: np.ndarray) -> np.ndarray:
        if self.host.disk is not None:
            self.make_room(len(places))
            self.host.fetch(places)
        return self._locate(places)

    def _store(self, lines: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        self.cache.write(lines[CACHE], fields, values, self.host.records, lines[HOST])

    def fetch(self, keys: np.ndarray) -> Fetched:
        """Brings the records of padded keys into memory: the part of an update that a full disk can stop."""
        start = time.perf_counter()
        self.settle()
        self.stats.stalled_seconds += time.perf_counter() - start
        if (last := self._last_use) is not None and last[0] is keys:
            return Fetched(*last[1:])
        return Fetched(places := self._find(keys), self._lines_in_memory(places))

    def update(self, fetched: Fetched, grads: Array, shared: list[jax.Array], step: int) -> list[jax.Array]:
        """Takes the optimizer's `step`-th step on what was just fetched, and returns its new shared state."""
        optimizer, (places, lines) = self.optimizer, fetched
        if isinstance(self.cache, CpuCache) and optimizer.fused is not None:
            uniforms, shared = optimizer.fused.begin(shared)
            grads = np.ascontiguousarray(grads, np.float32)
            for tier, records in ((CACHE, self.cache.records), (HOST, self.host.records)):
                optimizer.fused.apply(uniforms, records, lines[tier], grads, self.cache.team)
        else:
            values, shared = optimizer.step(self._read(lines, optimizer.fields), shared, grads)
            self._store(lines, optimizer.fields, values)
        set_versions(self.index.entries, places, step)
        return shared

    def write(self, keys: np.ndarray, rows: np.ndarray, step: int) -> np.ndarray:
        """Sets the rows of padded keys, admitting those that have none, and returns their places."""
        self.make_room(len(keys))
        places = self.index.add(keys)
        lines = self._lines_in_memory(places)
        self._store(lines, [self.optimizer.row_field], [rows])
        if len(new := np.flatnonzero(lines[NOWHERE] >= 0)):
            self.host.add(places[new], self.optimizer.new_records(rows[new]))
        set_versions(self.index.entries, places, step)
        return places

    def release(self, places: np.ndarray) -> None:
        """Frees the keys' records."""
        self._last_use = None
        slots, host_lines, disk_lines = (lines[lines >= 0] for lines in self._locate(places)[CACHE:])
        if len(slots):
            self.cache.erase(slots)
            self._owners[slots] = -1
            self._cached -= len(slots)
        self.host.free(host_lines)
        if self.host.disk is not None:
            self.host.disk.remove(disk_lines)
        self.index.entries["tier"][places] = NOWHERE

    def remove(self, places: np.ndarray) -> None:
        """Forgets the keys, with their records and frequencies."""
        self.release(places)
        self.index.remove(places)

    def score_by_frequency(self, places: np.ndarray) -> None:
        """Gives uncached keys the scores that they would have if all their uses were now."""
        counts = self.index.entries["frequency"][places].clip(1, MOST_USES).astype(np.uint32)
        scores = scores_after(self._policy, np.zeros_like(counts), counts, self._tick().now)
        self.index.entries["score"][places] = scores

    def warm(self) -> None:
        """Fills an empty cache with each bucket's most frequent keys, and then zeroes the statistics."""
        # Twice the cache's size leaves a bucket short by a chance of under 1e-18.
        hottest = self.index.most_frequent(2 * self.cache_rows)
        # Under one stamp, a colder key never displaces a hotter one.
        self._lookups += 1
        for places in _blocks(hottest, BLOCK_ROWS):
            if self._cached < self.cache_rows:
                lines, keys = self._lines_in_memory(places), self.index.keys(places)
                keys = np.pad(keys, [(0, padded_size(0, len(keys)) - len(keys)), (0, 0)])
                self._serve(keys, np.zeros(len(keys), np.uint32), places, np.arange(len(places)), lines)
                self.settle()
        vars(self.stats).update(vars(Stats()))  # In place, since the host counts into them too.


def _blocks(array: np.ndarray, size: int) -> list[np.ndarray]:
    return [array[start : start + size] for start in range(0, len(array), size)]
