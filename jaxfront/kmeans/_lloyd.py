"""The two halves of Lloyd's iteration."""

from typing import Any

import numpy as np

from jaxfront.kmeans._chunks import Chunks, read_only
from jaxfront.kmeans._engine import Engine
from jaxfront.kmeans._fixed_point import FixedPoint
from jaxfront.kmeans._predict import label_chunks
from jaxfront.kmeans._random import largest
from jaxfront.kmeans._space import LARGEST, check_rows, unit_rows


def survey(chunks: Chunks, engine: Engine) -> FixedPoint:
    """One pass that refuses bad rows, and finds a number format for the sums of the others."""
    low, high = np.full(chunks.columns, np.inf), np.zeros(chunks.columns)
    for span, rows in chunks:
        chunk_low, chunk_high = engine.ranges(engine.put(rows))
        if chunk_high.max() > LARGEST:
            check_rows("data", rows, engine.cosine, span.start)
        low, high = np.minimum(low, chunk_low), np.maximum(high, chunk_high)
    return FixedPoint.covering(low, high, chunks.rows, chunks.dtype)


class Lloyd:
    """Centroids, with the labels, distances and sums that belong to them."""

    def __init__(
        self, chunks: Chunks, engine: Engine, number_format: FixedPoint, centroids: np.ndarray
    ) -> None:
        self._chunks, self._engine, self._format = chunks, engine, number_format
        self._sums = engine.sums(len(centroids), number_format)
        # Under cosine, rounding a row to length one moves it this far at most, squared.
        self._resolution = (4 * float(np.finfo(chunks.dtype).eps)) ** 2 if engine.cosine else 0.0
        self.centroids = centroids
        self.labels = np.full(chunks.rows, -1, np.int32)  # No row is in any sum yet.
        self.distances = np.empty(chunks.rows)
        self.sizes = np.zeros(len(centroids), np.int64)

    def relabel(self, *, last: bool) -> int:
        """Labels every row, and returns how many changed cluster. The `last` pass leaves the sums alone."""
        changed = 0
        for span, chunk, labels, distances in label_chunks(self._chunks, self._engine, self.centroids):
            changed += self._move(None if last else chunk, self.labels[span], labels)
            self.labels[span], self.distances[span] = labels, distances
        return changed

    def update(self) -> float:
        """Moves each centroid to the mean of its rows, and returns the sum of the squared moves."""
        if not self.sizes.all():
            self._fill_empty_clusters()
        means = self._format.means(self._sums.read(), self.sizes)
        if self._engine.cosine:
            means = unit_rows(means)
        undefined = (self.sizes == 0) | np.isnan(means[:, 0])  # Opposite directions can cancel.
        means[undefined] = self.centroids[undefined]
        previous, self.centroids = self.centroids, means.astype(self._chunks.dtype)
        moves = np.subtract(self.centroids, previous, dtype=np.float64)
        return float(np.square(moves, out=moves).sum())

    def out_of_points(self) -> bool:
        """Whether a cluster is empty although every row is on its centroid."""
        return not self.sizes.all() and bool(self.distances.max() <= self._resolution)

    def _move(self, chunk: Any, old: np.ndarray, new: np.ndarray) -> int:
        """Updates the sizes, and the sums if there is a chunk, for only the rows whose label changes."""
        joining = np.flatnonzero(old != new)
        leaving = joining[old[joining] >= 0]
        np.add.at(self.sizes, new[joining], 1)
        np.subtract.at(self.sizes, old[leaving], 1)
        if chunk is not None and len(joining):
            entries, clusters = (
                np.concatenate([joining, leaving]),
                np.concatenate([new[joining], old[leaving]]),
            )
            self._sums.add(chunk, entries, clusters, np.repeat([1.0, -1.0], [len(joining), len(leaving)]))
        return len(joining)

    def _fill_empty_clusters(self) -> None:
        """Gives each empty cluster one of the rows farthest from their centroids, as scikit-learn does."""
        empty = np.flatnonzero(self.sizes == 0).astype(np.int32)
        rows, values = self._farthest_distinct_rows(len(empty))
        if len(rows):
            self._move(self._engine.put(read_only(values)), self.labels[rows], empty[: len(rows)])
            self.labels[rows] = empty[: len(rows)]

    def _farthest_distinct_rows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Numbers and values of up to `count` rows that are not alone in their clusters."""
        rows, values = np.empty(0, np.int64), np.empty((0, self._chunks.columns), self._chunks.dtype)
        cutoff = self._resolution
        for span, chunk in self._chunks:
            far = np.flatnonzero((self.distances[span] > cutoff) & (self.sizes[self.labels[span]] > 1))
            if not len(far):
                continue
            rows, values = np.concatenate([rows, span.start + far]), np.concatenate([values, chunk[far]])
            first = np.sort(np.unique(values.view(f"V{values[0].nbytes}"), return_index=True)[1])
            keep = first[largest(self.distances[rows[first]], count)]
            rows, values = rows[keep], values[keep]
            if len(rows) == count:
                cutoff = self.distances[rows[-1]]
        return rows, values
