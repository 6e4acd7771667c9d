"""The Numba kernels, on all cores."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxfront._dispatch import Implementation
from jaxfront.cpu import _cluster_sums
from jaxfront.cpu._aligned import aligned_zeros
from jaxfront.cpu._nearest import UNSETTLED, Ranking, Scratch
from jaxfront.cpu._points import LANES, blank_points
from jaxfront.cpu._screen import MOST_INT8_COLUMNS, SLAB, Screen
from jaxfront.cpu._simd import HAS_INT8, HAS_VNNI
from jaxfront.cpu._team import Team
from jaxfront.kmeans._engine import HOST_SPARE_NBYTES, Hints, Moves
from jaxfront.kmeans._fixed_point import FixedPoint
from jaxfront.kmeans._source import Source, read_only
from jaxfront.kmeans._space import unit_rows

_FEW_ROWS = 16  # Measuring every centroid for so few takes less time than building another screen.
_LEAST_TASK_ROWS = 48
_LEAST_TASK_WORK = 1 << 23  # Byte products, of which 2^23 take about as long as handing a task out.


class CpuEngine:
    """An `Engine` whose chunks are NumPy arrays."""

    implementation: Implementation = "cpu"

    def __init__(self, columns: int, cosine: bool) -> None:
        self.cosine, self.columns = cosine, columns
        # In few columns, neighbours are too close for int8, and the product is not what takes the time.
        self.int8 = HAS_INT8 and LANES < columns <= MOST_INT8_COLUMNS
        self.needed_floats = False
        self.team = Team()
        self.scratch = functools.cache(lambda member: Scratch(columns))

    @property
    def kernel(self) -> str:
        if not self.int8:
            return "portable"
        return ("vnni" if HAS_VNNI else "avx2") + ("+portable" if self.needed_floats else "")

    def spare_nbytes(self) -> int:
        return HOST_SPARE_NBYTES

    def in_place(self, source: Source, room: int) -> Callable[[slice], np.ndarray] | None:
        matrix = source.matrix
        if isinstance(matrix, jax.Array) and [d.platform for d in matrix.devices()] == ["cpu"]:
            source = Source(np.asarray(matrix))
        array = source.in_memory()
        return None if array is None else array.__getitem__

    def put(self, rows: np.ndarray, room: int) -> np.ndarray:
        return rows

    def fetch(self, chunk: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return chunk[entries]

    def ranges(self, chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = [blank_points(2, self.columns) for _ in range(self.team.size)]
        for smallest, _ in found:
            smallest[:] = np.inf
        self.team.run(
            lambda member, span: _cluster_sums.extend_ranges(chunk[span], self.cosine, *found[member]),
            self.spans(len(chunk), 0),
        )
        return np.min(found, axis=0)[0, : self.columns], np.max(found, axis=0)[1, : self.columns]

    def searcher(self, centroids: np.ndarray, *, moves: np.ndarray | None = None, room: int = 0) -> "_Search":
        return _Search(self, centroids, moves)

    def sums(self, k: int, number_format: FixedPoint) -> "_Sums":
        return _Sums(self, k, number_format)

    def close(self) -> None:
        self.team.close()

    def spans(self, rows: int, k: int) -> list[slice]:
        """Tasks that shrink toward the end: few calls, and yet all threads finish together."""
        row_work = (k + 32) * (self.columns + 32)
        unit = _LEAST_TASK_ROWS * (1 + _LEAST_TASK_WORK // (row_work * _LEAST_TASK_ROWS))
        most = max(1, 2**35 // (row_work * unit))  # Ctrl-C waits for the tasks in hand.
        spans, start = [], 0
        while start < rows:
            size = unit * min(most, max(1, 2 * (rows - start) // (3 * self.team.size * unit)))
            spans.append(slice(start, min(start + size, rows)))
            start += size
        return spans


class _Search:
    def __init__(self, engine: CpuEngine, centroids: np.ndarray, moves: np.ndarray | None) -> None:
        self._engine, self._k = engine, len(centroids)
        if moves is not None and engine.cosine:  # Centroids are of length one only to their last bit.
            moves = np.where(moves > 0, moves * (1 + 1e-5) + 1e-14, 0)
        self._ranking = Ranking.of(self._k, moves)
        self._centroids = read_only(np.ascontiguousarray(centroids))
        some = centroids[:: -(-self._k // 31)]
        some = unit_rows(some) if engine.cosine else some
        self._centre = np.sort(some, axis=0)[len(some) // 2].astype(
            np.float64
        )  # An outlier would drag a mean.
        self._first = self._screen(int8=engine.int8)
        self._finer = functools.cache(lambda: self._screen(int8=False))

    def __call__(self, chunk: np.ndarray, hints: Hints | None = None, /) -> tuple[np.ndarray, np.ndarray]:
        rows = len(chunk)
        hints = hints or Hints(np.full(rows, -1, np.int32), np.zeros(rows, np.float32))
        labels, distances = np.empty(rows, np.int32), np.empty(rows)
        results = (*hints, labels, distances)
        # int8 leaves the rows for which it rules out so little that float32 would be faster.
        patience = 16 + min(self._k, SLAB) // 8 if self._first.stretch else SLAB
        if not self._run(chunk, np.arange(rows), self._first, patience, results):
            entries = np.flatnonzero(distances == UNSETTLED)
            many = len(entries) > _FEW_ROWS
            self._engine.needed_floats |= many
            self._run(chunk, entries, self._finer() if many else self._first, SLAB, results)
        return labels, distances

    def _screen(self, *, int8: bool) -> Screen:
        return Screen.build(
            self._centroids, self._engine.cosine, self._ranking.order, self._centre, int8=int8
        )

    def _run(
        self,
        chunk: np.ndarray,
        entries: np.ndarray,
        screen: Screen,
        patience: int,
        results: tuple[np.ndarray, ...],
    ) -> bool:
        """Returns whether all `entries` settled, with at most `patience` centroids of a slab measured."""
        engine, settled = self._engine, []

        def work(member: int, span: slice) -> None:
            task = (chunk, entries[span], engine.cosine, screen, self._ranking, patience, results)
            settled.append(engine.scratch(member).search(*task))

        engine.team.run(work, engine.spans(len(entries), self._k))
        return all(settled)


class _Sums:
    def __init__(self, engine: CpuEngine, k: int, number_format: FixedPoint) -> None:
        self._engine, self._base = engine, number_format.base
        self._scales = blank_points(1, engine.columns)[0]
        self._scales[: engine.columns] = number_format.scales
        self._sums = aligned_zeros((k, number_format.limbs, len(self._scales)), np.int64)

    def move(self, chunk: np.ndarray, moves: Moves) -> None:
        entries, clusters, weights = moves.signed()
        # In order of cluster, each sum is fetched once, and cutting between clusters gives it one writer.
        order = np.argsort(clusters.astype(np.min_scalar_type(len(self._sums))), kind="stable")
        entries, clusters, weights = entries[order], clusters[order], weights[order]
        share = max(2**16 // chunk.shape[1] + 1, -(-len(order) // self._engine.team.size))
        cuts = [*np.searchsorted(clusters, clusters[::share]), len(order)]

        def work(_: int, span: slice) -> None:
            mine = entries[span], clusters[span], weights[span]
            _cluster_sums.add_rows(chunk, self._engine.cosine, *mine, self._scales, self._base, self._sums)

        self._engine.team.run(work, map(slice, cuts, cuts[1:]))

    def read(self) -> np.ndarray:
        return self._sums[:, :, : self._engine.columns]
