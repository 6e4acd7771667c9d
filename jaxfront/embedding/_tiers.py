"""Keeps one current record for each key, in the cache or else in the host tier."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxfront import _cache_layout as layout
from jaxfront._cache_layout import FEATURE, FREQUENCY_WORD, ROW_WORD, SCORE_WORD, WAYS, Tick
from jaxfront._dispatch import Implementation
from jaxfront.cpu._cache import scores_after, tick_at
from jaxfront.cpu._records import add_frequencies, gather, scatter
from jaxfront.embedding._cache import BLOCK_ROWS, Array, Cache, Field, Patch
from jaxfront.embedding._cpu_cache import CpuCache
from jaxfront.embedding._host import HostTier
from jaxfront.embedding._xla_cache import XlaCache


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts of each training batch's distinct keys, since the table was created or restored."""

    hits: int = 0
    misses: int = 0
    evictions: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of keys that were already cached, or 0 before the first lookup."""
        return self.hits / max(self.hits + self.misses, 1)


def _uncached(keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return np.flatnonzero((slots < 0) & (keys[:, FEATURE] != 0))


class Tiers:
    """Methods take a batch's padded keys. A key that finds no room in the cache is served from the host."""

    def __init__(
        self,
        *,
        buckets: int,
        width: int,
        policy: int,
        implementation: Implementation,
        initial_rows: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.cache_rows = buckets * WAYS
        self.cache: Cache = (CpuCache if implementation == "cpu" else XlaCache)(buckets, width, policy)
        self.host = HostTier(width)
        self.stats = Stats()
        self._width, self._policy, self._initial_rows = width, policy, initial_rows
        self._lookups = self._requests = 0

    def _next_tick(self, requests: int) -> Tick:
        self._lookups += 1
        self._requests += requests
        return tick_at(self._policy, self._lookups, self._requests, self.cache_rows)

    def _new_records(self, keys: np.ndarray) -> np.ndarray:
        records = np.zeros((len(keys), self._width), np.uint32)
        rows = self._initial_rows(keys)
        records[:, ROW_WORD : ROW_WORD + rows.shape[1]] = rows.view(np.uint32)
        return records

    def _places(self, keys: np.ndarray) -> np.ndarray:
        """The distinct keys' places on the host, where unseen keys are added."""
        places = self.host.find(keys)
        unseen = np.flatnonzero(places < 0)
        if len(unseen):
            places[unseen] = self.host.append(keys[unseen], self._new_records(keys[unseen]))
        return places

    def _admit(self, places: np.ndarray, counts: np.ndarray, tick: Tick, block_rows: int) -> np.ndarray:
        """Scores some uses of host records, offers them to the cache, and takes back its victims."""
        host = self.host.records
        records = gather(host, places, 0, self._width)
        scores = scores_after(self._policy, records[:, SCORE_WORD].copy(), counts, tick.now)
        records[:, SCORE_WORD] = host[places, SCORE_WORD] = scores
        slots, victim_keys, victims = self.cache.admit(self.host.keys[places], records, tick, block_rows)
        scatter(host, self.host.find(victim_keys), 0, victims)
        self.stats = dataclasses.replace(self.stats, evictions=self.stats.evictions + len(victims))
        return slots

    def use(self, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Counts the uses of distinct keys, caches those that fit, and returns their slots."""
        self.host.reserve(len(keys))
        tick = self._next_tick(int(counts.sum()))
        slots = self.cache.lookup(keys, counts, tick)
        missed = _uncached(keys, slots)
        hits = int(np.count_nonzero(slots >= 0))
        self.stats = Stats(self.stats.hits + hits, self.stats.misses + len(missed), self.stats.evictions)
        block_rows = min(len(keys), BLOCK_ROWS)
        for start in range(0, len(missed), block_rows):
            block = missed[start : start + block_rows]
            places = self._places(keys[block])
            add_frequencies(self.host.records, places, counts[block])
            slots[block] = self._admit(places, counts[block], tick, block_rows)
        return slots

    def read(self, keys: np.ndarray, slots: np.ndarray, fields: Sequence[Field]) -> Sequence[Array]:
        """Returns the keys' current fields, or their initial ones, and changes nothing."""
        positions = _uncached(keys, slots)
        places = self.host.find(keys[positions])
        records = gather(self.host.records, places, 0, self._width)
        unseen = places < 0
        if unseen.any():
            records[unseen] = self._new_records(keys[positions[unseen]])
        return self.cache.read(slots, fields, Patch(positions, records))

    def write(
        self, keys: np.ndarray, slots: np.ndarray, fields: Sequence[Field], values: Sequence[Array]
    ) -> None:
        """Stores fields of distinct keys wherever they live, adding unseen keys to the host."""
        positions = _uncached(keys, slots)
        if len(positions):
            places = self._places(keys[positions])
            for field, array in zip(fields, values, strict=True):
                scatter(self.host.records, places, field.start, np.asarray(array)[positions])
        self.cache.write(slots, fields, values)

    def flush(self) -> None:
        """Brings the host's records up to date. The cache keeps its contents."""
        for start in range(0, self.cache_rows, BLOCK_ROWS):
            keys, records = self.cache.contents(start, min(start + BLOCK_ROWS, self.cache_rows))
            scatter(self.host.records, self.host.find(keys), 0, records)

    def warm(self) -> None:
        """Fills an empty cache with each bucket's most frequent keys."""
        frequencies = self.host.records[:, FREQUENCY_WORD : FREQUENCY_WORD + 2].view(np.uint64)[:, 0]
        hottest = np.argsort(~frequencies, kind="stable")
        # Under one stamp, a colder key never displaces a hotter one.
        tick, free = self._next_tick(0), self.cache_rows
        for start in range(0, len(hottest), BLOCK_ROWS):
            places = hottest[start : start + BLOCK_ROWS]
            counts = frequencies[places].clip(1, layout.MOST_USES).astype(np.uint32)
            free -= int(np.count_nonzero(self._admit(places, counts, tick, BLOCK_ROWS) >= 0))
            if not free:
                break
