"""The two halves of Lloyd's iteration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfront.kmeans._engines._interface import Hints, Moves
from jaxfront.kmeans._lloyd._random import largest
from jaxfront.kmeans._points._fixed_point import FixedPoint, exact_sum
from jaxfront.kmeans._points._rows import LARGEST, unit_rows
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._stream._lanes import Lanes

_BLOCK_VALUES = 1 << 15  # NumPy's temporaries stay in cache.


def column_ranges(lanes: Lanes) -> tuple[np.ndarray, np.ndarray]:
    """One sweep that refuses bad rows, and finds each column's smallest and largest nonzero magnitude."""
    shape = (len(lanes.engines), lanes.source.columns)
    lows, highs = np.full(shape, np.inf), np.zeros(shape)

    def extend(lane: int, span: slice, chunk: Any) -> None:
        low, high = lanes.engines[lane].ranges(chunk)
        if high.max() > LARGEST:
            lanes.pipelines[lane].check(span, chunk)
        lows[lane], highs[lane] = np.minimum(lows[lane], low), np.maximum(highs[lane], high)

    lanes.sweep("check", extend)
    low, high = lanes.processes.joined(lows, highs)
    return low.min(0), high.max(0)


class Lloyd:
    """Centroids, with the labels, distances and sums that belong to them.

    After `relabel` all of these follow from the centroids alone, which is why a checkpoint needs no more.
    Labels and distances are those of this process's rows. Each lane keeps sums and counts of its own, all
    integers, so that how the rows are shared out changes no bit.
    """

    def __init__(
        self, lanes: Lanes, weights: Weights, number_format: FixedPoint, centroids: np.ndarray
    ) -> None:
        self._lanes, self._weights, self._format = lanes, weights, number_format
        k, rows = len(centroids), len(lanes.rows)
        self._sums = lanes.each(lambda lane: lanes.engines[lane].sums(k, number_format))
        # The rows that have joined and left each cluster in each lane, since the last tally.
        self._traffic = np.zeros((len(lanes.engines), 2, k), np.int64)
        self._changed = np.zeros(len(lanes.engines), np.int64)
        self._stale = np.zeros(k, bool)  # The clusters whose sums have changed since their means were taken.
        self._moves: np.ndarray | None = None
        self._floors = np.zeros(rows, np.float32)
        self._masses, self._ones = np.zeros(k), [np.ones(0)] * len(lanes.engines)
        self.centroids = centroids
        self.labels = np.full(rows, -1, np.int32)  # No row is in any sum yet.
        self.distances = np.empty(rows)
        self.sizes = np.zeros(k, np.int64)

    def relabel(self, title: str, *, last: bool) -> int:
        """Labels every row, and returns how many that count changed. The `last` pass leaves the sums."""
        with self._lanes.timeline.computing("update"):
            searches = self._lanes.searchers(self.centroids, self._moves)

        def label(lane: int, span: slice, chunk: Any) -> None:
            hints = Hints(self.labels[span], self._floors[span])
            labels, distances = searches[lane](chunk, hints, self.distances[span])
            if not distances.max() < np.inf:  # The source has changed since it was checked.
                self._lanes.pipelines[lane].check(span, chunk)
            entries = np.flatnonzero(labels != self.labels[span])
            self._move(lane, None if last else chunk, span, entries, labels.take(entries))

        self._lanes.sweep("iterate", label, title)
        return self._tally()

    def update(self) -> float:
        """Moves each centroid to the mean of its rows, and returns the sum of the squared moves."""
        centroids, squares = self.centroids.copy(), np.zeros(len(self.centroids))
        self._take_means(centroids, squares)
        if self.empty_clusters():
            self._fill_empty_clusters(centroids)
            self._take_means(centroids, squares)
        self.centroids, self._moves = centroids, np.sqrt(squares)
        return float(squares.sum())

    def empty_clusters(self) -> int:
        return int(np.count_nonzero(self._masses == 0))

    def out_of_points(self) -> bool:
        """Whether a cluster is empty although every row that counts is on its centroid."""
        if not self.empty_clusters():
            return False
        any_off = self._off_centroid(slice(0, len(self.labels)), self._resolutions()).any()
        return not self._lanes.processes.total(any_off)[0]

    def variance_reaches(self, level: float) -> bool:
        """Whether the variance within clusters, for each column and unit of weight, is at least `level`."""
        weighted, processes = self._weights.weigh(self.distances), self._lanes.processes
        needed = level * self._weights.total * self.centroids.shape[1]
        # The quick sum decides only where its rounding cannot matter.
        (quick,) = processes.total(weighted.sum())
        return bool(quick >= needed * (1 - 1e-6)) and exact_sum(weighted, processes) >= needed

    def _move(self, lane: int, chunk: Any, span: slice, entries: np.ndarray, new: np.ndarray) -> None:
        """Gives some rows new labels, and updates the sums if there is a chunk."""
        labels, values, (joined, left) = self.labels[span], self._weights.values, self._traffic[lane]
        if values is None:
            if len(self._ones[lane]) < len(entries):
                self._ones[lane] = np.ones(len(entries))
            weights = self._ones[lane][: len(entries)]
        else:
            weights = values[self._lanes.rows[span.start] :].take(entries)
        if labels[0] < 0:  # The first pass moves every row, out of no cluster.
            old, labels[:] = labels.copy(), new
        else:
            old, labels[entries] = labels.take(entries), new
            left += np.bincount(old, minlength=len(left))
        joined += np.bincount(new, minlength=len(joined))
        self._changed[lane] += len(entries) if values is None else np.count_nonzero(weights)
        if chunk is not None and len(entries):
            self._sums[lane].move(chunk, Moves(entries, old, new, weights))

    def _tally(self) -> int:
        """Brings sizes and masses up to date with a sweep's moves, and returns how many of those count."""
        (joined, left), changed = self._lanes.processes.total(self._traffic.sum(0), self._changed.sum())
        self._traffic[:], self._changed[:] = 0, 0
        self.sizes += joined - left
        self._stale |= joined + left > 0
        self._masses = self._weights.masses(self.labels, self.sizes)
        return int(changed)

    def _take_means(self, centroids: np.ndarray, squares: np.ndarray) -> None:
        """Writes the means of the stale clusters into `centroids`, and their squared moves into `squares`."""
        with self._lanes.timeline.computing("update"):
            sums, stale = self._lanes.total(self._sums), np.flatnonzero(self._stale)
            step = max(1, _BLOCK_VALUES // centroids.shape[1])
            for start in range(0, len(stale), step):
                block = stale[start : start + step]
                before, masses = self.centroids[block], self._masses[block]
                means = self._format.means(sums[block], masses, centroids.dtype)
                means = (unit_rows(means) if self._lanes.cosine else means).astype(centroids.dtype)
                undefined = (masses == 0) | np.isnan(means[:, 0])  # Opposite directions can cancel.
                means[undefined] = before[undefined]
                centroids[block] = means
                gaps = np.subtract(means, before, dtype=np.float64)
                squares[block] = np.square(gaps, out=gaps).sum(1)
            self._stale[:] = False

    def _resolutions(self) -> np.ndarray:
        """How far from each centroid, squared, rounding can leave it if all its rows are equal."""
        dtype = self.centroids.dtype
        if self._lanes.cosine or (self._weights.values is not None and dtype == np.float64):
            return (4 * float(np.finfo(dtype).eps)) ** 2 * np.square(self.centroids, dtype=np.float64).sum(1)
        return np.zeros(len(self.centroids))

    def _off_centroid(self, span: slice, resolutions: np.ndarray) -> np.ndarray:
        off = self.distances[span] > (resolutions[self.labels[span]] if resolutions.any() else 0)
        if self._weights.values is None:
            return off
        return off & (self._weights.values[self._lanes.rows.start :][span] > 0)

    def _fill_empty_clusters(self, means: np.ndarray) -> None:
        """Gives each empty cluster one of the rows farthest from their centroids, as scikit-learn does.

        The row's copies go with it, so that repeating a row and weighting it come to the same.
        """
        empty = np.flatnonzero(self._masses == 0).astype(np.int32)
        _, keys, distances = self._farthest_distinct_rows(len(empty), means)
        if not len(keys):
            return
        order = np.argsort(keys)
        keys, homes = keys[order], empty[order]

        def relocate(lane: int, span: slice, chunk: Any) -> None:
            entries = np.flatnonzero(np.isin(self.distances[span], distances))
            if len(entries):
                found = _keys(self._lanes.engines[lane].fetch(chunk, entries))
                at = np.minimum(np.searchsorted(keys, found), len(keys) - 1)
                copies = keys[at] == found
                self._move(lane, chunk, span, entries[copies], homes[at[copies]])
                self._floors[span][entries] = 0

        self._lanes.sweep("relocate", relocate)
        self._tally()

    def _farthest_distinct_rows(self, count: int, means: np.ndarray) -> "_Far":
        """Up to `count` rows, but none that its own cluster is about to settle on."""
        found = [_Far(np.empty(0, np.int64), _keys(means[:0]), np.empty(0))] * len(self._lanes.engines)
        resolutions = self._resolutions()

        def search(lane: int, span: slice, chunk: Any) -> None:
            distances, batch = self.distances[span], 2 * count
            waiting = np.flatnonzero(self._off_centroid(span, resolutions))
            while len(waiting := waiting[distances[waiting] > found[lane].cutoff(count)]):
                ahead = largest(distances[waiting], batch)
                entries, waiting, batch = waiting[ahead], np.delete(waiting, ahead), 4 * batch
                values, labels = self._lanes.engines[lane].fetch(chunk, entries), self.labels[span][entries]
                points = unit_rows(values) if self._lanes.cosine else values.astype(np.float64)
                free = np.square(points - means[labels]).sum(1) > resolutions[labels]
                rows = self._lanes.rows[span.start] + entries[free]
                more = _Far(rows, _keys(values[free]), distances[entries[free]])
                found[lane] = _Far.farthest([found[lane], more], count)

        self._lanes.sweep("relocate", search)
        return _Far.farthest(self._lanes.processes.gather(*_Far.farthest(found, count)), count)


class _Far(NamedTuple):
    """Distinct rows by number, key and distance: the farthest first, and of equal ones the lowest."""

    rows: np.ndarray
    keys: np.ndarray
    distances: np.ndarray

    @classmethod
    def farthest(cls, lists: Sequence[tuple[np.ndarray, ...]], count: int) -> "_Far":
        rows, keys, distances = map(np.concatenate, zip(*lists, strict=True))
        order = np.lexsort([rows, -distances])
        keep = order[np.sort(np.unique(keys[order], return_index=True)[1])[:count]]
        return cls(rows[keep], keys[keep], distances[keep])

    def cutoff(self, count: int) -> float:
        """The distance that a later row must exceed to be among the first `count`."""
        return self.distances[-1] if len(self.rows) == count else 0.0


def _keys(rows: np.ndarray) -> np.ndarray:
    """Each row as one value that can be sorted. Adding zero makes -0.0 equal to 0.0."""
    return np.ascontiguousarray(rows + 0).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
