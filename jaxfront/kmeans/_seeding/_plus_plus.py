"""Greedy k-means++ (Arthur and Vassilvitskii, 2007), in batches.

A round draws some candidates for each seed that it may add, in proportion to their squared distance from the
seeds so far. One search gives each candidate the rows that it would serve best, and so its gain. Batches grow
with the seeds so far and shrink toward the end, so a moderate k takes O(log k) rounds, each a matrix product.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxfront.kmeans._engines._interface import Chunk, Engine
from jaxfront.kmeans._points._fixed_point import exact_sum
from jaxfront.kmeans._points._rows import as_points
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._seeding._random import Draw, largest, lottery
from jaxfront.kmeans._seeding._samples import sample_for_seeding
from jaxfront.kmeans._stream._progress import Progress
from jaxfront.kmeans._stream._row_stream import RowStream

_SEEDS_PER_NEW_SEED = 8  # A batch adds at most one seed for so many that there are.
_LARGEST_BATCH = 256
_SHRINKAGE = 1 / 8  # What is left of a seed's distance from the mean.
_OUTLIER_RATIO = 3  # To the rows' mean squared distance from their mean.


class _LoadedSample(NamedTuple):
    """A `Sample` as an engine's `chunk` and as `values` on the host, with each row's weight by itself."""

    engine: Engine[Chunk]
    chunk: Chunk
    values: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    own_weights: np.ndarray

    def weights_with_seeds(self, seeds: np.ndarray) -> np.ndarray:
        """The weights with seeds at some positions, where a row then stands only for itself.

        The rows that it was drawn for are not on the seed. If they were taken to be, a lone far row would
        pass for a cluster.
        """
        weights = self.weights.copy()
        weights[seeds] = self.own_weights[seeds]
        return weights

    def search(self, centroids: np.ndarray, capacity: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Each row's nearest centroid, and its squared distance."""
        return self.engine.searcher(centroids, None, capacity)(self.chunk)

    def search_rows(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Likewise among some of the rows. Few capacities make few compilations."""
        capacity = 32
        while capacity < len(positions):
            capacity *= 4
        return self.search(self.values[positions], capacity)


def kmeans_plus_plus(stream: RowStream, weights: Weights, k: int, seed: int, *, refined: bool) -> np.ndarray:
    """k initial centroids.

    Unless `refined`, a sampled row keeps the weight that it stands for when it becomes a seed, and the seeds
    stay on their rows. Only the checkpoints of seeding version 1 ask for that.
    """
    rows, stands_for = sample_for_seeding(stream, weights, k, seed)
    values = stream.take("seed", rows)
    own_weights = weights.of(rows) if refined else stands_for
    heaviest = stands_for.max()
    candidates_per_seed = _candidates_per_seed(k, weights.rows, *values.shape)
    engine = stream.engines[0]
    with stream.timeline.computing("seed"), stream.placement.on(0):
        chunk = engine.put(values, len(rows))
        sample = _LoadedSample(engine, chunk, values, rows, stands_for / heaviest, own_weights / heaviest)
        seeds, distances = _choose_seeds(sample, k, candidates_per_seed, seed, stream.timeline.progress)
        return _shrunk_if_better(sample, seeds, distances) if refined else values[seeds]


def _candidates_per_seed(k: int, data_rows: int, sample_rows: int, columns: int) -> int:
    """Twice the usual 2 + ln k, which wins back what sampling loses.

    Where that would cost more than a few passes over the data, and more than a moment, as few as 3.
    """
    affordable = max(4 * data_rows, 2**38 // (k * columns)) // sample_rows
    return max(3, min(2 * (2 + int(math.log(k))), affordable))


def _choose_seeds(
    sample: _LoadedSample, k: int, candidates_per_seed: int, seed: int, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """k positions in `sample`, and each of its rows' squared distance from the nearest.

    Once every row is on a seed, the first seed is repeated.
    """
    progress.begin("seed", k, " centroids")
    draw = int(Draw.FIRST_ROUND)
    seeds = np.repeat(largest(lottery(sample.weights, seed, draw, sample.rows), 1), k)
    _, distances = sample.search_rows(seeds[:1])
    count = 1
    progress.advance(1)
    while count < k and (odds := sample.weights * distances).any():
        draw += 1
        batch = max(1, min(count // _SEEDS_PER_NEW_SEED, (k - count) // 3, _LARGEST_BATCH))
        drawn = min(candidates_per_seed * batch, int(np.count_nonzero(odds)))
        candidates = largest(lottery(odds, seed, draw, sample.rows), drawn)
        winners = _best_candidates(sample, candidates, distances, batch)
        seeds[count : count + len(winners)] = winners
        distances = np.minimum(distances, sample.search_rows(winners)[1])
        count += len(winners)
        progress.advance(len(winners))
    return seeds, distances


def _best_candidates(
    sample: _LoadedSample, candidates: np.ndarray, distances: np.ndarray, batch: int
) -> np.ndarray:
    """Up to `batch` of the `candidates`: those that take most off the rows' `distances`."""
    labels, to_candidates = sample.search_rows(candidates)
    # Gains rather than totals, in which a far row that no candidate helps would swamp the differences.
    row_gains = sample.weights_with_seeds(candidates) * np.maximum(distances - to_candidates, 0)
    gains = np.bincount(labels, row_gains, len(candidates))
    best = largest(gains, batch + batch // 2)
    finalists = candidates[best]
    points = as_points(sample.values[finalists], sample.engine.cosine)
    return finalists[_spread_out(points, gains[best], distances[finalists], batch)]


def _spread_out(points: np.ndarray, gains: np.ndarray, distances: np.ndarray, count: int) -> list[int]:
    """Up to `count` of the `points`, by falling `gains`, so that two do not settle on one bare cluster.

    A point that is nearer to a winner than to any older seed, at `distances`, loses that share of its gain.
    """
    winners = [0]
    nearest = distances
    least_gain = gains[min(count, len(gains)) - 1] / 2
    while len(winners) < count:
        gaps = points - points[winners[-1]]
        nearest = np.minimum(nearest, np.einsum("ij,ij->i", gaps, gaps))
        gains_left = gains * (nearest / distances)
        if gains_left.max() <= least_gain:
            break
        winners.append(int(gains_left.argmax()))
    return winners


def _shrunk_if_better(sample: _LoadedSample, seeds: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The rows at `seeds`, moved 7/8 of the way to the mean if the sample is then nearer than `distances`.

    In many noisy columns, as in embeddings and more so in their residuals, a row is nearer to the mean than
    to most other rows. The seeds nearest the mean then take most rows, and Lloyd's iteration never frees
    those that are left alone with their own. Near the mean, the seeds share the rows out by direction.
    Outliers stay where they are, since each is worth a cluster of its own.
    """
    on_rows = sample.values[seeds]
    if sample.engine.cosine:  # All are as far out as each other.
        return on_rows
    mean = np.einsum("i,ij->j", sample.weights / sample.weights.sum(), sample.values)
    shrunk = (mean + _SHRINKAGE * (on_rows - mean)).astype(on_rows.dtype)

    weights = sample.weights_with_seeds(seeds)
    _, to_mean = sample.search(mean[None].astype(on_rows.dtype))
    is_outlier = to_mean[seeds] > _OUTLIER_RATIO * exact_sum(weights * to_mean) / weights.sum()
    shrunk[is_outlier] = on_rows[is_outlier]

    _, to_shrunk = sample.search(shrunk)
    return shrunk if exact_sum(weights * to_shrunk) < exact_sum(weights * distances) else on_rows
