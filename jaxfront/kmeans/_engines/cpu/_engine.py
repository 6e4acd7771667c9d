"""The `Engine` of Numba kernels, on all cores."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxfront._core._dispatch import Implementation
from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._threads import ThreadPool
from jaxfront.kmeans._engines._interface import HOST_SPARE_NBYTES, Moves
from jaxfront.kmeans._engines.cpu._points import Rows, blank_points
from jaxfront.kmeans._engines.cpu._search import CpuSearch, Strategy
from jaxfront.kmeans._engines.cpu._sums import SumsShare, extend_ranges, move_rows
from jaxfront.kmeans._engines.cpu._workers import Workers
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._source import Source

_MOST_COPIED_DIGITS = 1 << 16
_LEAST_SHARE_VALUES = 1 << 16


class CpuEngine:
    """An `Engine` whose chunks are NumPy arrays."""

    implementation: Implementation = "cpu"

    def __init__(self, columns: int, cosine: bool) -> None:
        self.cosine = cosine
        self.strategy = Strategy(columns)
        self._columns = columns
        self._workers = Workers(columns)

    @property
    def kernel(self) -> str:
        return self.strategy.kernel

    def spare_nbytes(self) -> int:
        return HOST_SPARE_NBYTES

    def in_place(self, source: Source, capacity: int) -> Callable[[slice], np.ndarray] | None:
        matrix = source.matrix
        if isinstance(matrix, jax.Array) and [device.platform for device in matrix.devices()] == ["cpu"]:
            source = Source(np.asarray(matrix))
        array = source.in_memory()
        return None if array is None else array.__getitem__

    def put(self, rows: np.ndarray, capacity: int) -> np.ndarray:
        return rows

    def fetch(self, chunk: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return chunk[entries]

    def ranges(self, chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pool = self._workers.pool
        smallest = blank_points(pool.size, self._columns)
        smallest[:] = np.inf
        largest = blank_points(pool.size, self._columns)

        def work(thread: int, task: slice) -> None:
            extend_ranges(Rows.of(chunk[task], self.cosine), smallest[thread], largest[thread], np.empty(16))

        pool.run(work, self._workers.tasks(len(chunk), 0))
        return smallest.min(0)[: self._columns], largest.max(0)[: self._columns]

    def searcher(
        self, centroids: np.ndarray, shifts: np.ndarray | None = None, capacity: int = 0
    ) -> CpuSearch:
        return CpuSearch(self._workers, self.strategy, Rows.of(centroids, self.cosine), shifts)

    def sums(self, k: int, number_format: FixedPoint) -> "CpuSums":
        return CpuSums(self._workers.pool, k, self._columns, self.cosine, number_format)

    def close(self) -> None:
        self._workers.pool.close()


class CpuSums:
    """Each thread has its own copy of small `Sums`, and its own range of clusters in large ones."""

    def __init__(
        self, pool: ThreadPool, k: int, columns: int, cosine: bool, number_format: FixedPoint
    ) -> None:
        self._pool = pool
        self._columns = columns
        self._cosine = cosine
        scales = blank_points(1, columns)[0]
        scales[:columns] = number_format.scales
        shape = k, number_format.limbs, len(scales)
        copies = pool.size if math.prod(shape) <= _MOST_COPIED_DIGITS else 1
        self._copies = aligned_zeros((copies, *shape), np.int64)
        self._shares = [
            SumsShare(copy, number_format.limbs, number_format.base, scales, 0, k) for copy in self._copies
        ]

    def move(self, chunk: np.ndarray, moves: Moves) -> None:
        rows = Rows.of(chunk, self._cosine)
        count = len(moves.entries)
        k = self._shares[0].stop
        shares = min(self._pool.size, 1 + count * self._columns // _LEAST_SHARE_VALUES)

        def some_clusters(_: int, share: int) -> None:
            sums = self._shares[0]._replace(start=share * k // shares, stop=(share + 1) * k // shares)
            move_rows(rows, moves.entries, moves.old, moves.new, moves.weights, sums)

        def some_rows(_: int, share: int) -> None:
            some = slice(share * count // shares, (share + 1) * count // shares)
            sums = self._shares[share]
            move_rows(rows, moves.entries[some], moves.old[some], moves.new[some], moves.weights[some], sums)

        self._pool.run(some_clusters if len(self._copies) == 1 else some_rows, range(shares))

    def read(self) -> np.ndarray:
        sums = self._copies[0] if len(self._copies) == 1 else self._copies.sum(0)
        return sums[:, :, : self._columns]
