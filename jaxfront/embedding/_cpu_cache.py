"""The cache in host memory, run by the Numba kernels."""

from collections.abc import Sequence

import numpy as np

from jaxfront._cache_layout import FEATURE, KEY_WORDS, PLANES, SCORE, SCORE_WORD, WAYS, Tick
from jaxfront.cpu import _cache as ops
from jaxfront.cpu._records import add_frequencies, gather, scatter
from jaxfront.embedding._cache import Admission, Array, Field, Patch


class CpuCache:
    """Implements `Cache`."""

    def __init__(self, buckets: int, width: int, policy: int) -> None:
        self._policy = policy
        self._directory = np.zeros((PLANES, buckets, WAYS), np.uint32)
        self._records = np.zeros((buckets * WAYS, width), np.uint32)

    def find(self, keys: np.ndarray) -> np.ndarray:
        return ops.find(self._directory, keys)

    def lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        slots = ops.lookup(self._directory, keys, counts, tick, self._policy)
        add_frequencies(self._records, slots, counts)
        return slots

    def admit(self, keys: np.ndarray, records: np.ndarray, tick: Tick, block_rows: int) -> Admission:
        slots, victims = ops.evict(self._directory, keys, records[:, SCORE_WORD].copy(), tick)
        left = victims[:, FEATURE] != 0
        victim_records = gather(self._records, slots[left], 0, records.shape[1])
        victim_records[:, SCORE_WORD] = victims[left, SCORE]
        scatter(self._records, slots, 0, records)
        return Admission(slots, victims[left, :KEY_WORDS], victim_records)

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        values = []
        for start, width, dtype in fields:
            words = gather(self._records, slots, start, width)
            words[patch.positions] = patch.records[:, start : start + width]
            values.append(words.view(dtype))
        return values

    def write(self, slots: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        for field, array in zip(fields, [np.asarray(array) for array in values], strict=True):
            scatter(self._records, slots, field.start, array)

    def contents(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        keys = self._directory[:KEY_WORDS, start // WAYS : stop // WAYS].reshape(KEY_WORDS, -1).T
        return keys, self._records[start:stop]
