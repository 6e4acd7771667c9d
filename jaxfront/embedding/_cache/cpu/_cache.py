"""The cache in host memory, run by the Numba kernels."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxfront._core._memory import require_mapping
from jaxfront._numba._threads import Team
from jaxfront.embedding._cache._interface import Array, Arrivals, Field, Patch, Trades
from jaxfront.embedding._cache.cpu import _kernels as ops
from jaxfront.embedding._host._pool import GrowingArray
from jaxfront.embedding._host._records import gather, in_shares, scatter, swap
from jaxfront.pallas.cache._layout import PLANES, SCORE, WAYS, Tick


def _huge_page_zeros(lines: int, width: int) -> np.ndarray:
    words = GrowingArray(np.uint32, (width,))
    words.reserve(lines)
    return words.array[:lines]


class CpuCache:
    """Implements `Cache`."""

    def __init__(self, buckets: int, width: int, policy: int) -> None:
        rows = buckets * WAYS
        require_mapping(
            4 * rows * max(PLANES, width), f"A cache of {rows:,} rows", "give a smaller cache_rows or dim"
        )
        self._policy, self.team = policy, Team()
        self._directory = _huge_page_zeros(PLANES * buckets, WAYS).reshape(PLANES, buckets, WAYS)
        self.records = _huge_page_zeros(rows, width)

    def _lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        slots = np.empty(len(keys), np.int64)

        def probe(part: slice) -> None:  # The keys are distinct, so each writes a slot of its own.
            slots[part] = ops.lookup(self._directory, keys[part], counts[part], tick, self._policy)

        in_shares(self.team, len(keys), WAYS // 2, probe)
        return slots

    def serve(
        self,
        keys: np.ndarray,
        counts: np.ndarray,
        tick: Tick,
        arrivals: Arrivals,
        host: np.ndarray,
        row: Field,
    ) -> tuple[Array, Callable[[np.ndarray], Trades]]:
        """Records swap places with no buffer between them, so the arrivals need no blocks."""
        slots, (positions, lines, scores) = self._lookup(keys, counts, tick), arrivals
        given, victims = ops.evict(self._directory, keys.take(positions, axis=0), scores, tick)
        slots[positions], fits = given, given >= 0
        ours, theirs, width = given[fits], lines[fits], host.shape[1]
        in_shares(
            self.team, len(ours), width, lambda part: swap(self.records, ours[part], host, theirs[part])
        )
        left_out = Patch(positions[~fits], gather(host, lines[~fits], 0, row.width))
        return self.read(slots, [row], left_out)[0], lambda _: Trades(given, victims[:, SCORE])

    def erase(self, slots: np.ndarray) -> None:
        self._directory.reshape(PLANES, -1)[:, slots] = 0

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        values = []
        for start, width, dtype in fields:
            words = gather(self.records, slots, start, width, self.team)
            words[patch.positions] = patch.records[:, start : start + width]
            values.append(words.view(dtype))
        return values

    def write(
        self,
        slots: np.ndarray,
        fields: Sequence[Field],
        values: Sequence[Array],
        host: np.ndarray,
        lines: np.ndarray,
    ) -> None:
        for field, array in zip(fields, [np.asarray(array) for array in values], strict=True):
            scatter(self.records, slots, field.start, array)
            scatter(host, lines, field.start, array)
