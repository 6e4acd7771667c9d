"""Keeps exactly one record for each admitted key: in the cache, in host memory or on the disk."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxfront._cache_layout import FEATURE, MOST_USES, WAYS, Tick
from jaxfront._dispatch import Implementation
from jaxfront.cpu._cache import scores_after, tick_at
from jaxfront.cpu._entries import CACHE, DISK, HOST, NOWHERE, add_uses, set_versions, trade
from jaxfront.cpu._records import gather, scatter
from jaxfront.embedding._cache import BLOCK_ROWS, Array, Cache, Field, Patch
from jaxfront.embedding._cpu_cache import CpuCache
from jaxfront.embedding._host import Host, Overflow
from jaxfront.embedding._index import Index
from jaxfront.embedding._keys import padded_size
from jaxfront.embedding._optimizer import RowOptimizer
from jaxfront.embedding._stats import Stats
from jaxfront.embedding._xla_cache import XlaCache


class Tiers:
    """A key that finds no room in the cache is served from the host, and updated there.

    Methods take distinct keys, or their places in the index, where -1 is no key. Each does first what can
    fail for lack of memory or disk, so that a failure loses nothing.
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
    ) -> None:
        self.cache_rows, self.min_count, self.optimizer = buckets * WAYS, min_count, optimizer
        self._policy, self._initial_rows, self._width = policy, initial_rows, optimizer.record_width
        self.index, self.stats = Index(), Stats()
        self.host = Host(self.index, self.stats, self._width, overflow)
        self.cache: Cache = (CpuCache if implementation == "cpu" else XlaCache)(buckets, self._width, policy)
        self._owners = np.full(self.cache_rows, -1)
        self._cached = self._lookups = self._requests = 0
        # The keys, places and lines of the last `use`, until a record moves. They spare `update` a search.
        self._last_use: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return self._cached + len(self.host) + len(self.host.disk or ())

    def _tick(self) -> Tick:
        return tick_at(self._policy, self._lookups, self._requests, self.cache_rows)

    def make_room(self, keys: int) -> None:
        """Spills what the last call left above the host's limit, and makes room for this many keys."""
        self._last_use = None
        self.host.spill(self._tick().now)
        self.index.reserve(keys)
        self.host.reserve(keys)

    def use(self, keys: np.ndarray, counts: np.ndarray, step: int) -> Array:
        """Counts the uses of padded keys, admits and caches those that it may, and returns their rows.

        A key that is not admitted gets zeros and is blanked in `keys`, since its gradient is no row's.
        """
        self.make_room(len(keys))
        self._lookups, self._requests = self._lookups + 1, self._requests + int(counts.sum())
        tick, entries = self._tick(), self.index.entries
        slots = self.cache.lookup(keys, counts, tick)
        places = np.where(slots < 0, -1, self._owners[slots])
        missed = np.flatnonzero((slots < 0) & (keys[:, FEATURE] != 0))
        self.stats.hits += int(np.count_nonzero(slots >= 0))
        self.stats.misses += len(missed)
        places[missed] = theirs = self.index.add(keys.take(missed, axis=0))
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

        padded = min(len(keys), BLOCK_ROWS)
        arrivals = missed[places[missed] >= 0]
        self.host.fetch(places[arrivals])
        for block in _blocks(arrivals, padded):
            slots[block] = self._offer(keys.take(block, axis=0), places[block], tick, padded)
        lines, left_out = np.full((DISK + 1, len(keys)), -1), arrivals[slots[arrivals] < 0]
        lines[CACHE], lines[HOST, left_out] = slots, entries["line"][places[left_out]]
        self._last_use = keys, places, lines
        return self._read(lines, [self.optimizer.row_field])[0]

    def _offer(self, keys: np.ndarray, places: np.ndarray, tick: Tick, padded: int) -> np.ndarray:
        """Offers host records to the cache, takes its victims in their stead, and returns the slots."""
        entries = self.index.entries
        lines = entries["line"][places].astype(np.int64)
        slots, scores = self.cache.admit(
            keys, entries["score"][places], tick, self.host.records, lines, padded
        )
        taken = np.flatnonzero(slots >= 0)
        victims = trade(entries, self._owners, places[taken], slots[taken], scores[taken])
        self.host.reassign(lines[taken], victims)
        evictions = int(np.count_nonzero(victims >= 0))
        self._cached += len(taken) - evictions
        self.stats.evictions += evictions
        self.stats.bytes_to_cache += 4 * self._width * len(taken)
        self.stats.bytes_to_host += 4 * self._width * evictions
        return slots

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
        return self._read(self.index.locate(places), [self.optimizer.row_field], absent)[0]

    def words(self, places: np.ndarray, width: int) -> np.ndarray:
        """Returns the first `width` words of the records of any number of places."""
        padded = np.full(padded_size(0, len(places)), -1)
        padded[: len(places)] = places
        return np.asarray(self._read(self.index.locate(padded), [Field(0, width, "uint32")])[0])[
            : len(places)
        ]

    def _lines_in_memory(self, places: np.ndarray) -> np.ndarray:
        if self.host.disk is not None:
            self.make_room(len(places))
            self.host.fetch(places)
        return self.index.locate(places)

    def _store(self, lines: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        if (lines[HOST] >= 0).any():
            for field, array in zip(fields, [np.asarray(array) for array in values], strict=True):
                scatter(self.host.records, lines[HOST], field.start, array)
        self.cache.write(lines[CACHE], fields, values)

    def update(self, keys: np.ndarray, grads: Array, shared: list[jax.Array], step: int) -> list[jax.Array]:
        """Takes the optimizer's `step`-th step on padded keys, and returns its new shared state."""
        optimizer, last = self.optimizer, self._last_use
        if last is not None and last[0] is keys:
            _, places, lines = last
        else:
            lines = self._lines_in_memory(places := self._find(keys))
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
        slots, host_lines, disk_lines = (lines[lines >= 0] for lines in self.index.locate(places)[CACHE:])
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
        """Fills an empty cache with each bucket's most frequent keys."""
        # Twice the cache's size leaves a bucket short by a chance of under 1e-18.
        hottest = self.index.most_frequent(2 * self.cache_rows)
        # Under one stamp, a colder key never displaces a hotter one.
        self._lookups += 1
        for places in _blocks(hottest, BLOCK_ROWS):
            if self._cached < self.cache_rows:
                self._lines_in_memory(places)
                self._offer(self.index.keys(places), places, self._tick(), BLOCK_ROWS)


def _blocks(array: np.ndarray, size: int) -> list[np.ndarray]:
    return [array[start : start + size] for start in range(0, len(array), size)]
