"""Gives each empty cluster one of the rows farthest from their centroids, as scikit-learn does.

The row's copies go with it, so that repeating a row and weighting it come to the same. One sweep finds the
rows, and a second moves them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfront.kmeans._engines._interface import Chunk
from jaxfront.kmeans._lloyd._clusters import Clusters
from jaxfront.kmeans._points._rows import as_points
from jaxfront.kmeans._seeding._random import largest


class _FarRows(NamedTuple):
    """Distinct rows by number, key and distance: the farthest first, and of equal ones the lowest."""

    rows: np.ndarray
    keys: np.ndarray
    distances: np.ndarray

    @classmethod
    def merged(cls, lists: Sequence[tuple[np.ndarray, ...]], count: int) -> "_FarRows":
        """The first `count` of several lists."""
        rows, keys, distances = map(np.concatenate, zip(*lists, strict=True))
        order = np.lexsort([rows, -distances])
        _, firsts = np.unique(keys[order], return_index=True)
        kept = order[np.sort(firsts)[:count]]
        return cls(rows[kept], keys[kept], distances[kept])

    def cutoff(self, count: int) -> float:
        """The distance that a later row must exceed to be among the first `count`."""
        return self.distances[-1] if len(self.rows) == count else 0.0


def cannot_refill(clusters: Clusters, centroids: np.ndarray) -> bool:
    """Whether a cluster is empty although every row of any weight is on its centroid."""
    if not clusters.any_empty():
        return False
    off_centroid = _is_off_centroid(clusters, slice(None), _rounding_distances(clusters, centroids))
    (anywhere,) = clusters.stream.processes.total(off_centroid.any())
    return not anywhere


def refill(clusters: Clusters, centroids: np.ndarray, means: np.ndarray) -> None:
    """Moves rows into the empty clusters. The labels belong to `centroids`, which will move to `means`."""
    stream = clusters.stream
    empty = np.flatnonzero(clusters.masses == 0).astype(np.int32)
    farthest = _farthest_distinct_rows(clusters, len(empty), centroids, means)
    if not len(farthest.keys):
        return
    order = np.argsort(farthest.keys)
    keys = farthest.keys[order]
    destinations = empty[order]

    def relocate(device: int, span: slice, chunk: Chunk) -> None:
        entries = np.flatnonzero(np.isin(clusters.distances[span], farthest.distances))
        if not len(entries):
            return
        found = _keys(stream.engines[device].fetch(chunk, entries))
        positions = np.minimum(np.searchsorted(keys, found), len(keys) - 1)
        is_copy = keys[positions] == found
        clusters.move(device, span, chunk, entries[is_copy], destinations[positions[is_copy]])
        clusters.lower_bounds[span][entries] = 0

    stream.sweep("relocate", relocate)
    clusters.count_moves()


def _farthest_distinct_rows(
    clusters: Clusters, count: int, centroids: np.ndarray, means: np.ndarray
) -> _FarRows:
    """Up to `count` rows, but none that its own cluster's mean is about to settle on."""
    stream = clusters.stream
    rounding = _rounding_distances(clusters, centroids)
    found = [_FarRows(np.empty(0, np.int64), _keys(means[:0]), np.empty(0))] * stream.placement.devices

    def search(device: int, span: slice, chunk: Chunk) -> None:
        distances = clusters.distances[span]
        waiting = np.flatnonzero(_is_off_centroid(clusters, span, rounding))
        batch = 2 * count
        # The farthest may all be copies of one row, so ever larger batches follow while any can still count.
        while len(waiting := waiting[distances[waiting] > found[device].cutoff(count)]):
            taken = largest(distances[waiting], batch)
            entries = waiting[taken]
            waiting = np.delete(waiting, taken)
            batch *= 4

            values = stream.engines[device].fetch(chunk, entries)
            labels = clusters.labels[span][entries]
            is_off_mean = (
                np.square(as_points(values, stream.cosine) - means[labels]).sum(1) > rounding[labels]
            )
            entries = entries[is_off_mean]
            more = _FarRows(stream.rows[span.start] + entries, _keys(values[is_off_mean]), distances[entries])
            found[device] = _FarRows.merged([found[device], more], count)

    stream.sweep("relocate", search)
    own = _FarRows.merged(found, count)
    return _FarRows.merged(stream.processes.gather(*own), count)


def _rounding_distances(clusters: Clusters, centroids: np.ndarray) -> np.ndarray:
    """How far from its rows, squared, rounding can leave each centroid if they are all equal."""
    is_weighted = clusters.weights.values is not None
    if clusters.stream.cosine or (is_weighted and centroids.dtype == np.float64):
        relative_error = 4 * float(np.finfo(centroids.dtype).eps)
        return relative_error**2 * np.square(centroids, dtype=np.float64).sum(1)
    return np.zeros(len(centroids))


def _is_off_centroid(clusters: Clusters, span: slice, rounding: np.ndarray) -> np.ndarray:
    """Whether each row of a span has some weight, and is farther from its centroid than `rounding`."""
    is_off = clusters.distances[span] > (rounding[clusters.labels[span]] if rounding.any() else 0)
    weights = clusters.weights.own_values
    return is_off if weights is None else is_off & (weights[span] > 0)


def _keys(rows: np.ndarray) -> np.ndarray:
    """Each row as one value that can be sorted. Adding zero makes -0.0 equal to 0.0."""
    return np.ascontiguousarray(rows + 0).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
