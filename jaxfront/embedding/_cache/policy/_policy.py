"""One cache's policy, as it runs on the host for every implementation."""

import numpy as np

from jaxfront.embedding._cache.policy._names import DECAY
from jaxfront.embedding._cache.policy._scores import MOST_USES, scores_after, tick_at
from jaxfront.embedding._cache.policy._shadow import clock_speed, compare_with_lru, new_shadow
from jaxfront.pallas.cache._layout import WAYS, Tick


class Policy:
    """Keeps the time, and scores the keys that are not cached. The cache scores its hits from `tick`.

    Attributes:
        code: `LRU`, `LFU` or `DECAY`.
        tick: The time of the latest lookup.
    """

    def __init__(self, code: int, buckets: int) -> None:
        self.code = code
        self._buckets = buckets
        self._lookups = 0
        self._requests = 0
        self._shadow = new_shadow(buckets)
        self.tick = self._tick()

    def _tick(self) -> Tick:
        return tick_at(self.code, self._lookups, self._requests, self._buckets * WAYS)

    def begin_lookup(self, requests: int) -> None:
        """Advances the time by a lookup of so many ids, repeats included."""
        self._lookups += 1
        self._requests += requests * clock_speed(self._shadow.lead[0], self._buckets)
        self.tick = self._tick()

    def observe(self, keys: np.ndarray, slots: np.ndarray) -> None:
        """Learns from the slots that this lookup's keys had in the cache. Keys not admitted are blank."""
        if self.code == DECAY:
            compare_with_lru(self._shadow, self._buckets, keys, slots, self.tick.stamp)

    def scores_after(self, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The scores of keys after `counts` more uses, now."""
        return scores_after(self.code, scores, counts, self.tick.now)

    def scores_from_frequencies(self, frequencies: np.ndarray) -> np.ndarray:
        """The scores that keys would have if all their uses were now."""
        counts = frequencies.clip(1, MOST_USES).astype(np.uint32)
        return self.scores_after(np.zeros_like(counts), counts)

    def coldest_first(self, scores: np.ndarray) -> np.ndarray:
        """The positions of `scores`, in the order in which their keys should be evicted."""
        return np.argsort((scores - np.uint32(self.tick.now)).view(np.int32))
