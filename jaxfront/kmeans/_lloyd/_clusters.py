"""Each row's cluster, and what the rows of each cluster add up to."""

import numpy as np

from jaxfront.kmeans._engines._interface import Chunk, Moves
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._stream._row_stream import RowStream


class Clusters:
    """A partition of the rows, whose sums follow the rows that change cluster.

    Each device keeps sums and counts of its own. All are integers, so how the rows are shared out changes no
    bit. The arrays with an entry a row cover this process's rows, and the others all processes'.

    Attributes:
        labels: Each row's cluster, or -1 before the first sweep.
        distances: Each row's squared distance to the centroid that it was last labelled with.
        lower_bounds: Those of `Hints`.
        sizes: The rows in each cluster, as of the last `count_moves`.
        masses: Likewise, the sum of their weights.
        outdated: Whether each cluster's sum has changed since its mean was taken.
    """

    def __init__(self, stream: RowStream, weights: Weights, k: int, number_format: FixedPoint) -> None:
        self.stream = stream
        self.weights = weights
        self.labels = np.full(len(stream.rows), -1, np.int32)
        self.distances = np.empty(len(stream.rows))
        self.lower_bounds = np.zeros(len(stream.rows), np.float32)
        self.sizes = np.zeros(k, np.int64)
        self.masses = np.zeros(k)
        self.outdated = np.zeros(k, bool)

        devices = stream.placement.devices
        self._sums = stream.on_each_device(lambda device: stream.engines[device].sums(k, number_format))
        # Each device's moves since the last `count_moves`.
        self._joined = np.zeros((devices, k), np.int64)
        self._left = np.zeros((devices, k), np.int64)
        self._changed = np.zeros(devices, np.int64)
        self._ones = [np.ones(0)] * devices  # The weights of unweighted rows, for every chunk.

    def move(
        self, device: int, span: slice, chunk: Chunk | None, entries: np.ndarray, new: np.ndarray
    ) -> None:
        """Gives some rows of a span `new` labels. The sums follow if their `chunk` is given."""
        labels = self.labels[span]
        k = len(self.sizes)
        if labels[0] < 0:  # The first sweep moves every row, out of no cluster.
            old = labels.copy()
            labels[:] = new
        else:
            old = labels.take(entries)
            labels[entries] = new
            self._left[device] += np.bincount(old, minlength=k)
        self._joined[device] += np.bincount(new, minlength=k)

        if self.weights.own_values is None:
            if len(self._ones[device]) < len(entries):
                self._ones[device] = np.ones(len(entries))
            weights = self._ones[device][: len(entries)]
            self._changed[device] += len(entries)
        else:
            weights = self.weights.own_values[span].take(entries)
            self._changed[device] += np.count_nonzero(weights)
        if chunk is not None and len(entries):
            self._sums[device].move(chunk, Moves(entries, old, new, weights))

    def count_moves(self) -> int:
        """Brings sizes and masses up to date after a sweep. Returns how many rows of some weight moved."""
        counts = (self._joined, self._left, self._changed)
        joined, left, changed = self.stream.processes.total(*(count.sum(0) for count in counts))
        for count in counts:
            count[:] = 0
        self.sizes += joined - left
        self.outdated |= joined + left > 0
        self.masses = self.weights.masses(self.labels, self.sizes)
        return int(changed)

    def sums(self) -> np.ndarray:
        """The sums of all devices of all processes, as int64 [k, limbs, d]."""
        parts = self.stream.on_each_device(lambda device: self._sums[device].read())
        return self.stream.placement.total(parts)

    def any_empty(self) -> bool:
        """Whether a cluster has no row of any weight."""
        return not self.masses.all()

    def inertia(self) -> float:
        return self.weights.inertia(self.distances)
