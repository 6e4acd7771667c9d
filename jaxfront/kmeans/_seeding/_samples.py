"""Random rows of a stream."""

from typing import NamedTuple

import numpy as np

from jaxfront._core._mesh import Processes
from jaxfront.kmeans._engines._interface import Chunk
from jaxfront.kmeans._points._fixed_point import exact_sum
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._seeding._random import Draw, lottery, priority_sample, top_rows
from jaxfront.kmeans._stream._row_stream import RowStream

_MOST_DISTANCE_RATIO = 1e20  # To the typical one. It keeps an outlier's priority finite.


class Sample(NamedTuple):
    """Rising row numbers, and the weight that each stands for, on the scale of `Weights.values`."""

    rows: np.ndarray
    weights: np.ndarray


def random_rows(stream: RowStream, weights: Weights, k: int, seed: int) -> np.ndarray:
    """The values of k different rows, drawn in proportion to their weights."""

    def priority(rows: np.ndarray) -> np.ndarray:
        return lottery(weights.of(rows), seed, Draw.RANDOM_ROWS, rows)

    rows, _ = top_rows(stream.rows, stream.processes, k, priority)
    return stream.take("seed", rows)


def sample_for_fit(stream: RowStream, weights: Weights, size: int, seed: int) -> Sample:
    """`size` rows, drawn in proportion to their weights."""
    rows, copies = priority_sample(stream.rows, stream.processes, size, weights.of, seed, Draw.FIT_SAMPLE)
    return Sample(rows, copies * weights.of(rows))


def sample_for_seeding(stream: RowStream, weights: Weights, k: int, seed: int) -> Sample:
    """The rows that k-means++ chooses among.

    A uniform sample would miss the small, far clusters that k-means++ exists to find. So a row is the more
    likely to be drawn the farther it is from k random ones.
    """
    size = max(8192, min(16 * k, 2**17), 8 * k)
    if weights.nonzero <= size:
        rows = np.arange(weights.rows) if weights.values is None else np.flatnonzero(weights.values)
        return Sample(rows, weights.of(rows))

    distances = _distances_to(stream, random_rows(stream, weights, k, seed))
    with stream.timeline.computing("seed"):
        # Leaving the farthest rows out of the mean keeps one outlier from hiding the others.
        typical = _sum_without_largest(weights.weigh(distances), size // 2, stream.processes) / weights.total
        typical = max(typical, float(np.finfo(np.float64).tiny))

        def importance(rows: np.ndarray) -> np.ndarray:
            capped = np.minimum(distances[rows - stream.rows.start], _MOST_DISTANCE_RATIO * typical)
            return weights.of(rows) * (1 + capped / typical)

        rows, copies = priority_sample(
            stream.rows, stream.processes, size, importance, seed, Draw.SEED_SAMPLE
        )
    return Sample(rows, copies * weights.of(rows))


def _distances_to(stream: RowStream, centroids: np.ndarray) -> np.ndarray:
    searches = stream.searchers(centroids)
    distances = np.empty(len(stream.rows))

    def measure(device: int, span: slice, chunk: Chunk) -> None:
        _, distances[span] = searches[device](chunk)

    stream.sweep("seed", measure)
    return distances


def _sum_without_largest(values: np.ndarray, count: int, processes: Processes) -> float:
    """The exact sum of all processes' `values` but the `count` largest."""
    cut = max(len(values) - count, 0)
    if len(values):
        values = np.partition(values, cut)
    kept = values[:cut]
    # Each process sets its own largest aside. Process 0 adds those that are not among the largest of all.
    (set_aside,) = processes.joined(values[cut:])
    if processes.index == 0 and len(set_aside) > count:
        kept = np.concatenate([kept, np.sort(set_aside)[:-count]])
    return exact_sum(kept, processes)
