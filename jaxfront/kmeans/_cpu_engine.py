"""The Numba kernels, on all cores."""

import functools
from collections.abc import Callable

import numpy as np

from jaxfront._dispatch import Implementation
from jaxfront.cpu import _cluster_sums, _points
from jaxfront.cpu._nearest import Scratch, Screen
from jaxfront.cpu._simd import HAS_VNNI
from jaxfront.cpu._team import Team
from jaxfront.kmeans._chunks import read_only
from jaxfront.kmeans._fixed_point import FixedPoint

_MOST_INT8_COLUMNS = 2**31 // 127**2  # A longer product of codes could overflow int32.
_LEAST_TASK_ROWS = 240


class CpuEngine:
    """An `Engine` whose chunks are NumPy arrays."""

    implementation: Implementation = "cpu"

    def __init__(self, columns: int, cosine: bool) -> None:
        self.cosine = cosine
        self._columns = columns
        self._int8 = HAS_VNNI and columns <= _MOST_INT8_COLUMNS
        self.kernel = "vnni" if self._int8 else "portable"
        self._team = Team()
        self._scratch = functools.cache(lambda member: Scratch(columns))

    def put(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def ranges(self, chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = []

        def work(member: int, span: slice) -> None:
            smallest, largest = np.full(self._columns, np.inf), np.zeros(self._columns)
            _cluster_sums.extend_ranges(
                chunk[span], self.cosine, self._scratch(member).points, smallest, largest
            )
            found.append((smallest, largest))

        self._team.run(work, self._spans(len(chunk)))
        return np.min(found, axis=0)[0], np.max(found, axis=0)[1]

    def searcher(self, centroids: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        points = self._widen(centroids)
        first = Screen.build(points, self._columns, int8=self._int8)
        finer = functools.cache(lambda: Screen.build(points, self._columns, int8=False))

        def search(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            labels, distances = np.empty(len(chunk), np.int32), np.empty(len(chunk))

            def work(member: int, span: slice) -> None:
                scratch = self._scratch(member)
                done = first.search(chunk[span], self.cosine, scratch, labels[span], distances[span])
                rest = slice(span.start + done, span.stop)
                if rest.start < rest.stop:
                    self.kernel = "vnni+portable"
                    finer().search(chunk[rest], self.cosine, scratch, labels[rest], distances[rest])

            self._team.run(work, self._spans(len(chunk)))
            return labels, distances

        return search

    def pairwise(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        points = self._widen(rows)
        spans = self._spans(len(points))

        def measure(picks: np.ndarray) -> np.ndarray:
            out = np.empty((len(picks), len(points)))
            self._team.run(
                lambda _, s: _points.distances_to_picks(points, picks, s.start, s.stop, out), spans
            )
            return out

        return measure

    def sums(self, k: int, number_format: FixedPoint) -> "_Sums":
        return _Sums(self._team, self.cosine, k, number_format)

    def close(self) -> None:
        self._team.close()

    def _widen(self, rows: np.ndarray) -> np.ndarray:
        points = _points.blank_points(*rows.shape)
        _points.widen_rows(read_only(np.ascontiguousarray(rows)), self.cosine, points)
        return points

    def _spans(self, rows: int) -> list[slice]:
        """Tasks that shrink toward the end: few calls, and yet all threads finish together."""
        spans, start = [], 0
        while start < rows:
            size = _LEAST_TASK_ROWS * max(1, (rows - start) // (2 * self._team.size * _LEAST_TASK_ROWS))
            spans.append(slice(start, min(start + size, rows)))
            start += size
        return spans


class _Sums:
    def __init__(self, team: Team, cosine: bool, k: int, number_format: FixedPoint) -> None:
        self._team, self._cosine, self._base = team, cosine, number_format.base
        self._columns = len(number_format.scales)
        self._scales = _points.blank_points(1, self._columns)[0]
        self._scales[: self._columns] = number_format.scales
        self._sums = _points.aligned_zeros((k, number_format.limbs, len(self._scales)), np.int64)

    def add(self, chunk: np.ndarray, entries: np.ndarray, clusters: np.ndarray, signs: np.ndarray) -> None:
        # In order of cluster, each sum is fetched once, and cutting between clusters gives it one writer.
        order = np.argsort(clusters.astype(np.min_scalar_type(len(self._sums))), kind="stable")
        moves = entries[order], clusters[order], signs[order]
        share = max(_LEAST_TASK_ROWS, -(-len(order) // self._team.size))
        cuts = [*np.searchsorted(moves[1], moves[1][::share]), len(order)]

        def work(_: int, span: slice) -> None:
            mine, scratch = (part[span] for part in moves), _points.blank_points(1, self._columns)
            _cluster_sums.move_rows(chunk, self._cosine, *mine, self._scales, self._base, scratch, self._sums)

        self._team.run(work, map(slice, cuts, cuts[1:]))

    def read(self) -> np.ndarray:
        return self._sums[:, :, : self._columns]
