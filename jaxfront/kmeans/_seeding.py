"""Initial centroids."""

import math

import numpy as np

from jaxfront.kmeans._chunks import Chunks
from jaxfront.kmeans._engine import Engine
from jaxfront.kmeans._fixed_point import exact_sum
from jaxfront.kmeans._predict import label_chunks
from jaxfront.kmeans._random import largest, uniform

_RANDOM_ROWS_DRAW, _SAMPLE_DRAW, _FIRST_GREEDY_DRAW = range(3)
_LEAST_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER = 8192, 16


def random_rows(chunks: Chunks, k: int, seed: int) -> np.ndarray:
    """k different rows, each as likely as any other."""
    return chunks.take(largest(uniform(seed, _RANDOM_ROWS_DRAW, np.arange(chunks.rows)), k))


def kmeans_plus_plus(chunks: Chunks, engine: Engine, k: int, seed: int) -> np.ndarray:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007) on a weighted sample of the rows.

    Each step draws rows in proportion to their squared distance from the centroids so far, and keeps the one
    that lowers the inertia most. It draws twice the usual 2 + ln k, which wins back what sampling loses on
    well-separated clusters. Once no row is off a centroid, the first one is repeated.
    """
    rows, weights = _sample(chunks, engine, k, seed)
    sample = chunks.take(rows)
    measure = engine.pairwise(sample)
    trials = 2 * (2 + int(math.log(k)))

    def draw(step: int, odds: np.ndarray, count: int) -> np.ndarray:
        """A race of exponential clocks, which each row wins in proportion to its odds."""
        return largest(odds / -np.log(uniform(seed, _FIRST_GREEDY_DRAW + step, rows)), count)

    chosen = np.repeat(draw(0, weights, 1), k)
    closest = measure(np.repeat(chosen[0], trials))[0]
    for step in range(1, k):
        if not closest.any():
            break
        picks = draw(step, weights * closest, trials)
        distances = measure(picks)
        # Gains rather than totals, in which a far row that no pick helps would swamp the differences.
        best = np.argmax([(np.maximum(closest - row, 0) * weights).sum() for row in distances])
        chosen[step], closest = picks[best], np.minimum(closest, distances[best])
    return sample[chosen]


def _sample(chunks: Chunks, engine: Engine, k: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers, and how many rows each stands for, scaled to at most 1.

    A uniform sample would miss the small, far clusters that k-means++ exists to find. So rows count for more
    the farther they are from k random ones, and are drawn by priority sampling (Duffield, Lund and Thorup).
    """
    size = max(_LEAST_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER * k)
    if chunks.rows <= size:
        return np.arange(chunks.rows), np.ones(chunks.rows)
    distances = np.empty(chunks.rows)
    for span, _, _, found in label_chunks(chunks, engine, random_rows(chunks, k, seed)):
        distances[span] = found
    # Leaving the farthest rows out of the mean keeps one outlier from hiding the others.
    ordinary = chunks.rows - size // 2
    typical = exact_sum(np.partition(distances, ordinary)[:ordinary]) / ordinary or np.finfo(np.float64).tiny
    importance = 1 + np.minimum(distances, 1e20 * typical) / typical
    priorities = importance / uniform(seed, _SAMPLE_DRAW, np.arange(chunks.rows))
    leaders = largest(priorities, size + 1)
    rows = np.sort(leaders[:-1])
    weights = np.maximum(1, priorities[leaders[-1]] / importance[rows])
    return rows, weights / weights.max()
