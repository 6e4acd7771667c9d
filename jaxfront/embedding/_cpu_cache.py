"""The cache in host memory, run by the Numba kernels."""

from collections.abc import Sequence

import numpy as np

from jaxfront._cache_layout import PLANES, SCORE, WAYS, Tick
from jaxfront.cpu import _cache as ops
from jaxfront.cpu._records import gather, in_shares, scatter, swap
from jaxfront.cpu._team import Team
from jaxfront.embedding._cache import Array, Field, Patch
from jaxfront.embedding._pool import GrowingArray


def _aligned_zeros(lines: int, width: int) -> np.ndarray:
    words = GrowingArray(np.uint32, (width,))
    words.reserve(lines)
    return words.array[:lines]


class CpuCache:
    """Implements `Cache`."""

    def __init__(self, buckets: int, width: int, policy: int) -> None:
        self._policy, self.team = policy, Team()
        self._directory = _aligned_zeros(PLANES * buckets, WAYS).reshape(PLANES, buckets, WAYS)
        self.records = _aligned_zeros(buckets * WAYS, width)

    def lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        slots = np.empty(len(keys), np.int64)

        def probe(part: slice) -> None:  # The keys are distinct, so each writes a slot of its own.
            slots[part] = ops.lookup(self._directory, keys[part], counts[part], tick, self._policy)

        in_shares(self.team, len(keys), WAYS // 2, probe)
        return slots

    def admit(
        self,
        keys: np.ndarray,
        scores: np.ndarray,
        tick: Tick,
        host: np.ndarray,
        lines: np.ndarray,
        padded: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        slots, victims = ops.evict(self._directory, keys, scores, tick)
        ours, theirs = slots[slots >= 0], lines[slots >= 0]
        in_shares(
            self.team,
            len(ours),
            host.shape[1],
            lambda part: swap(self.records, ours[part], host, theirs[part]),
        )
        return slots, victims[:, SCORE]

    def erase(self, slots: np.ndarray) -> None:
        self._directory.reshape(PLANES, -1)[:, slots] = 0

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        values = []
        for start, width, dtype in fields:
            words = gather(self.records, slots, start, width, self.team)
            words[patch.positions] = patch.records[:, start : start + width]
            values.append(words.view(dtype))
        return values

    def write(self, slots: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        for field, array in zip(fields, [np.asarray(array) for array in values], strict=True):
            scatter(self.records, slots, field.start, array)
