"""The two halves of Lloyd's iteration."""

import numpy as np

from jaxfront.kmeans._engines._interface import Chunk, Hints
from jaxfront.kmeans._lloyd._clusters import Clusters
from jaxfront.kmeans._lloyd._empty_clusters import cannot_refill, refill
from jaxfront.kmeans._points._fixed_point import FixedPoint, exact_sum
from jaxfront.kmeans._points._rows import LARGEST_VALUE, unit_rows
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._stream._row_stream import RowStream

_BLOCK_VALUES = 1 << 15  # NumPy's temporaries stay in cache.


def column_ranges(stream: RowStream) -> tuple[np.ndarray, np.ndarray]:
    """One sweep that refuses bad rows, and finds each column's smallest and largest nonzero magnitude."""
    shape = (stream.placement.devices, stream.source.columns)
    smallest = np.full(shape, np.inf)
    largest = np.zeros(shape)

    def extend(device: int, span: slice, chunk: Chunk) -> None:
        low, high = stream.engines[device].ranges(chunk)
        if high.max() > LARGEST_VALUE:
            stream.refuse_bad_rows(device, span, chunk)
        smallest[device] = np.minimum(smallest[device], low)
        largest[device] = np.maximum(largest[device], high)

    stream.sweep("check", extend)
    lows, highs = stream.processes.joined(smallest, largest)
    return lows.min(0), highs.max(0)


class Lloyd:
    """Centroids, with the clusters that belong to them.

    After `relabel` the clusters follow from the centroids alone, which is why a checkpoint needs no more.
    """

    def __init__(
        self, stream: RowStream, weights: Weights, number_format: FixedPoint, centroids: np.ndarray
    ) -> None:
        self.centroids = centroids
        self.clusters = Clusters(stream, weights, len(centroids), number_format)
        self._stream = stream
        self._format = number_format
        self._squared_shifts = np.zeros(len(centroids))  # How far each centroid moved in the last update.
        self._has_updated = False

    def relabel(self, title: str, *, last: bool) -> int:
        """Labels every row, and returns how many of some weight changed. The `last` sweep leaves the sums."""
        stream = self._stream
        clusters = self.clusters
        with stream.timeline.computing("update"):
            shifts = np.sqrt(self._squared_shifts) if self._has_updated else None
            searches = stream.searchers(self.centroids, shifts)

        def label(device: int, span: slice, chunk: Chunk) -> None:
            hints = Hints(clusters.labels[span], clusters.lower_bounds[span])
            labels, distances = searches[device](chunk, hints, clusters.distances[span])
            if not distances.max() < np.inf:  # The source has changed since it was checked.
                stream.refuse_bad_rows(device, span, chunk)
            entries = np.flatnonzero(labels != clusters.labels[span])
            clusters.move(device, span, None if last else chunk, entries, labels.take(entries))

        stream.sweep("iterate", label, title)
        return clusters.count_moves()

    def update(self) -> None:
        """Moves each centroid to the mean of its rows, and refills empty clusters."""
        means = self.centroids.copy()
        self._squared_shifts[:] = 0
        self._take_means(means)
        if self.clusters.any_empty():
            refill(self.clusters, self.centroids, means)
            self._take_means(means)
        self.centroids = means
        self._has_updated = True

    def has_converged(self, changed: int, tol: float) -> bool:
        """Whether to stop after a `relabel` that `changed` so many labels."""
        if self.clusters.any_empty():
            return cannot_refill(self.clusters, self.centroids)
        if not self._has_updated:
            return False
        return not changed or (tol > 0 and self._variance_reaches(float(self._squared_shifts.sum()) / tol))

    def _variance_reaches(self, level: float) -> bool:
        """Whether the variance within clusters, for each column and unit of weight, is at least `level`."""
        weights = self.clusters.weights
        processes = self._stream.processes
        weighted = weights.weigh(self.clusters.distances)
        needed = level * weights.total * self.centroids.shape[1]
        # The quick sum decides only where its rounding cannot matter.
        (quick_sum,) = processes.total(weighted.sum())
        return bool(quick_sum >= needed * (1 - 1e-6)) and exact_sum(weighted, processes) >= needed

    def _take_means(self, out: np.ndarray) -> None:
        """Writes the means of the outdated clusters into `out`, and notes how far those have moved."""
        with self._stream.timeline.computing("update"):
            sums = self.clusters.sums()
            outdated = np.flatnonzero(self.clusters.outdated)
            step = max(1, _BLOCK_VALUES // out.shape[1])
            for start in range(0, len(outdated), step):
                block = outdated[start : start + step]
                before = self.centroids[block]
                masses = self.clusters.masses[block]
                means = self._format.means(sums[block], masses, out.dtype)
                means = (unit_rows(means) if self._stream.cosine else means).astype(out.dtype)
                undefined = (masses == 0) | np.isnan(means[:, 0])  # Opposite directions can cancel.
                means[undefined] = before[undefined]
                out[block] = means
                shifts = np.subtract(means, before, dtype=np.float64)
                self._squared_shifts[block] = np.square(shifts, out=shifts).sum(1)
            self.clusters.outdated[:] = False
