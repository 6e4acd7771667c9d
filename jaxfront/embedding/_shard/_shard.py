"""What each call does to a key: its frequency, its version, its admission and its row."""

import time

import jax
import numpy as np

from jaxfront.embedding._batch._distinct import padded_size
from jaxfront.embedding._cache._interface import Patch
from jaxfront.embedding._cache.cpu._cache import CpuCache
from jaxfront.embedding._cache.policy._policy import Policy
from jaxfront.embedding._host._entries import CACHE, HOST, NOWHERE, add_uses, set_versions
from jaxfront.embedding._host._index import Index
from jaxfront.embedding._records._fields import BLOCK_ROWS, Field
from jaxfront.embedding._shard._options import ShardOptions
from jaxfront.embedding._shard._stats import Stats
from jaxfront.embedding._shard._tiers import Located, Tiers
from jaxfront.embedding._types import Array
from jaxfront.pallas.cache._layout import FEATURE


class Shard:
    """Methods take distinct keys, padded with zeros, or their handles in `index`.

    Attributes:
        device: That of the cache and the optimizer, or None for JAX's default.
        shared_state: The optimizer's state that is not per row. All of a table's shards advance it alike.
    """

    def __init__(self, options: ShardOptions, device: jax.Device | None) -> None:
        self.device = device
        self.optimizer = options.optimizer
        self.index = Index()
        self.stats = Stats()
        self._policy = Policy(options.policy, options.buckets)
        self.tiers = Tiers(options, self.index, self._policy, self.stats, device)
        self._initial_rows = options.initial_rows
        self._min_count = options.min_count
        self.set_shared_state(options.optimizer.initial_shared)

    def __len__(self) -> int:
        return len(self.tiers)

    def set_shared_state(self, state: list[jax.Array]) -> None:
        self.shared_state = state if self.device is None else jax.device_put(state, self.device)

    def lookup(self, keys: np.ndarray, counts: np.ndarray, step: int) -> Array:
        """Counts the keys' uses, admits and caches those that it may, and returns their rows.

        A key that is not admitted gets zeros and is blanked in `keys`, since its gradient is no row's.
        """
        self.tiers.make_room(len(keys))
        self._policy.begin_lookup(int(counts.sum()))
        handles = self.index.add(keys)
        batch = Located(keys, handles, self.index.locate(handles))

        is_hit = batch.slots[CACHE] >= 0
        missed = np.flatnonzero(~is_hit & (handles >= 0))
        self.stats.hits += int(np.count_nonzero(is_hit))
        self.stats.misses += len(missed)

        entries = self.index.entries
        uncached = handles[missed]
        add_uses(entries, handles, counts)
        entries["score"][uncached] = self._policy.scores_after(entries["score"][uncached], counts[missed])
        self._admit(batch, missed[entries["tier"][uncached] == NOWHERE], step)
        self._policy.observe(keys, batch.slots[CACHE])

        missed = missed[handles[missed] >= 0]
        self.tiers.host.fetch(handles[missed])
        return self.tiers.serve(batch, counts, missed)

    def _admit(self, batch: Located, rowless: np.ndarray, step: int) -> None:
        """Of the keys at the positions `rowless`, gives the frequent ones a row, and blanks the others."""
        set_versions(self.index.entries, batch.handles[rowless], step)
        is_admitted = self.index.entries["frequency"][batch.handles[rowless]] >= self._min_count
        for block in _blocks(rowless[is_admitted]):
            self.tiers.host.add(batch.handles[block], self._initial_records(batch.keys.take(block, axis=0)))
        waiting = rowless[~is_admitted]
        batch.handles[waiting] = -1
        batch.keys[waiting] = 0

    def _initial_records(self, keys: np.ndarray) -> np.ndarray:
        return self.optimizer.new_records(self._initial_rows(keys))

    def fetch(self, keys: np.ndarray) -> Located:
        """Brings the keys' records into memory: the part of an update that a full disk can stop."""
        start = time.perf_counter()
        self.tiers.finish_evictions()
        self.stats.stalled_seconds += time.perf_counter() - start
        if (last := self.tiers.last_served) is not None and last.keys is keys:
            return last
        handles = self._find_records(keys)
        return Located(keys, handles, self.tiers.locate_in_memory(handles))

    def update(self, batch: Located, grads: Array, step: int) -> None:
        """Takes the optimizer's `step`-th step on what was just fetched."""
        cache = self.tiers.cache
        if (fused := self.optimizer.fused) is not None and isinstance(cache, CpuCache):
            uniforms, shared_state = fused.begin(self.shared_state)
            grads = np.ascontiguousarray(grads, np.float32)
            fused.apply(uniforms, cache.records, batch.slots[CACHE], grads, cache.threads)
            fused.apply(uniforms, self.tiers.host.records, batch.slots[HOST], grads, cache.threads)
        else:
            values = self.tiers.read(batch.slots, self.optimizer.fields)
            values, shared_state = self.optimizer.step(values, self.shared_state, grads)
            self.tiers.write(batch.slots, self.optimizer.fields, values)
        set_versions(self.index.entries, batch.handles, step)
        self.shared_state = shared_state

    def evaluate(self, keys: np.ndarray) -> Array:
        """The rows of a lookup that inserts nothing. A key that would wait for admission gets zeros."""
        return self.peek(keys, initial=self._min_count == 1)

    def peek(self, keys: np.ndarray, *, initial: bool) -> Array:
        """Returns the keys' rows, and changes nothing. A key with none gets its `initial` row, or zeros."""
        handles = self._find_records(keys)
        absent = None
        if initial and len(unseen := np.flatnonzero((handles < 0) & (keys[:, FEATURE] != 0))):
            absent = Patch(unseen, self._initial_records(keys[unseen]))
        return self.tiers.read(self.tiers.locate(handles), [self.optimizer.row_field], absent)[0]

    def _find_records(self, keys: np.ndarray) -> np.ndarray:
        """The handles of the keys that have a record, and -1 for the others."""
        handles = self.index.find(keys)
        return np.where(self.index.entries["tier"][handles] == NOWHERE, -1, handles)

    def words(self, handles: np.ndarray, width: int) -> np.ndarray:
        """Returns the first `width` words of the records of any number of handles."""
        padded = np.full(padded_size(len(handles)), -1)
        padded[: len(handles)] = handles
        (words,) = self.tiers.read(self.tiers.locate(padded), [Field(0, width, "uint32")])
        return np.asarray(words)[: len(handles)]

    def write(self, keys: np.ndarray, rows: np.ndarray, step: int) -> np.ndarray:
        """Sets the keys' rows, admitting those that have none, and returns their handles."""
        self.tiers.make_room(len(keys))
        handles = self.index.add(keys)
        slots = self.tiers.locate_in_memory(handles)
        self.tiers.write(slots, [self.optimizer.row_field], [rows])
        if len(new := np.flatnonzero(slots[NOWHERE] >= 0)):
            self.tiers.host.add(handles[new], self.optimizer.new_records(rows[new]))
        set_versions(self.index.entries, handles, step)
        return handles

    def remove(self, handles: np.ndarray) -> None:
        """Forgets the keys, with their records and frequencies."""
        self.tiers.release(handles)
        self.index.remove(handles)

    def load(
        self, keys: np.ndarray, frequencies: np.ndarray, versions: np.ndarray, records: np.ndarray | None
    ) -> None:
        """Replaces all that is known of unpadded keys. Without `records`, they are still being counted."""
        self.tiers.make_room(len(keys))
        handles = self.index.add(keys)
        self.tiers.release(handles)
        self.index.entries["frequency"][handles] = frequencies
        self.index.entries["version"][handles] = versions
        self.index.entries["score"][handles] = self._policy.scores_from_frequencies(frequencies)
        if records is not None:
            self.tiers.host.add(handles, records)

    def warm(self) -> None:
        """Fills an empty cache with each bucket's most frequent keys, and then zeroes the statistics."""
        # Twice the cache's size leaves a bucket short by a chance of under 1e-18.
        hottest = self.index.most_frequent(2 * self.tiers.cache_rows)
        self._policy.begin_lookup(0)  # Within one lookup, a colder key never displaces a hotter one.
        for handles in _blocks(hottest):
            if self.tiers.cached_rows < self.tiers.cache_rows:
                slots = self.tiers.locate_in_memory(handles)
                size = padded_size(len(handles))
                keys = np.pad(self.index.keys(handles), [(0, size - len(handles)), (0, 0)])
                self.tiers.serve(
                    Located(keys, handles, slots), np.zeros(size, np.uint32), np.arange(len(handles))
                )
                self.tiers.finish_evictions()
        vars(self.stats).update(vars(Stats()))  # In place, since the tiers count into them too.


def _blocks(array: np.ndarray) -> list[np.ndarray]:
    return [array[start : start + BLOCK_ROWS] for start in range(0, len(array), BLOCK_ROWS)]
