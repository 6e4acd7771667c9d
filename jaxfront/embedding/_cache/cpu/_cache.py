"""The cache in host memory, run by the Numba kernels."""

from collections.abc import Sequence

import numpy as np

from jaxfront._core._memory import require_mapping
from jaxfront._numba._threads import ThreadPool
from jaxfront.embedding._cache._interface import Evictions, Misses, Patch, WriteBack
from jaxfront.embedding._cache.cpu._kernels import evict, lookup
from jaxfront.embedding._records._fields import Field
from jaxfront.embedding._records._memory import GrowingArray
from jaxfront.embedding._records._moves import gather, in_parallel, scatter, swap
from jaxfront.embedding._types import Array
from jaxfront.pallas.cache._layout import PLANES, SCORE, WAYS, Tick


def _huge_page_zeros(rows: int, width: int) -> np.ndarray:
    words = GrowingArray(np.uint32, (width,))
    words.reserve(rows)
    return words.array[:rows]


class CpuCache:
    """Implements `Cache`."""

    def __init__(self, buckets: int, width: int, policy: int) -> None:
        rows = buckets * WAYS
        require_mapping(
            4 * rows * max(PLANES, width), f"A cache of {rows:,} rows", "give a smaller cache_rows or dim"
        )
        self._policy = policy
        self._directory = _huge_page_zeros(PLANES * buckets, WAYS).reshape(PLANES, buckets, WAYS)
        self.records = _huge_page_zeros(rows, width)
        self.threads = ThreadPool()

    def serve(
        self, keys: np.ndarray, counts: np.ndarray, tick: Tick, misses: Misses, host: np.ndarray, row: Field
    ) -> tuple[Array, WriteBack]:
        """Records swap places at once, with no buffer between them, so nothing is left to write back."""
        slots = self._lookup(keys, counts, tick)
        given, victims = evict(self._directory, keys.take(misses.positions, axis=0), misses.scores, tick)
        slots[misses.positions] = given
        fits = given >= 0
        self._swap(given[fits], host, misses.host_slots[fits])
        uncached = Patch(misses.positions[~fits], gather(host, misses.host_slots[~fits], 0, row.width))
        (rows,) = self.read(slots, [row], uncached)
        return rows, lambda _: Evictions(given, victims[:, SCORE])

    def _lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        slots = np.empty(len(keys), np.int64)

        def probe(part: slice) -> None:  # The keys are distinct, so each writes a slot of its own.
            slots[part] = lookup(self._directory, keys[part], counts[part], tick, self._policy)

        in_parallel(self.threads, len(keys), WAYS // 2, probe)
        return slots

    def _swap(self, slots: np.ndarray, host: np.ndarray, host_slots: np.ndarray) -> None:
        def swap_some(part: slice) -> None:
            swap(self.records, slots[part], host, host_slots[part])

        in_parallel(self.threads, len(slots), host.shape[1], swap_some)

    def erase(self, slots: np.ndarray) -> None:
        self._directory.reshape(PLANES, -1)[:, slots] = 0

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        values = []
        for start, width, dtype in fields:
            words = gather(self.records, slots, start, width, self.threads)
            words[patch.positions] = patch.records[:, start : start + width]
            values.append(words.view(dtype))
        return values

    def write(
        self,
        slots: np.ndarray,
        fields: Sequence[Field],
        values: Sequence[Array],
        host: np.ndarray,
        host_slots: np.ndarray,
    ) -> None:
        arrays = [np.asarray(array) for array in values]  # All of them first, so that a failure writes none.
        for field, array in zip(fields, arrays, strict=True):
            scatter(self.records, slots, field.start, array)
            scatter(host, host_slots, field.start, array)
