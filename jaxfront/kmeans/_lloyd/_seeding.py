"""Initial centroids."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxfront._core._mesh import Processes
from jaxfront.kmeans._engines._interface import Engine
from jaxfront.kmeans._lloyd._random import Draw, largest, leaders, priority_sample, uniform
from jaxfront.kmeans._points._fixed_point import exact_sum
from jaxfront.kmeans._points._rows import unit_rows
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._stream._lanes import Lanes
from jaxfront.kmeans._stream._timeline import Timeline

NEWEST_VERSION = 2
"""Stored runs must repeat, so a change to the centroids that a seed gives is a new version beside the old."""
_GROWTH = 8
_MOST_BATCH = 256
_DRAWN_IN = 1 / 8
_OUTLYING = 3  # Times the rows' mean squared distance from their mean.


class _Sample(NamedTuple):
    """Rows, also as a chunk, with their numbers, the weight that each stands for, and its own."""

    values: np.ndarray
    chunk: Any
    rows: np.ndarray
    weights: np.ndarray
    own_weights: np.ndarray

    def counted(self, centroids: np.ndarray) -> np.ndarray:
        """The weights with centroids on some of the rows, each of which then stands only for itself.

        The rows that it was drawn for are not on the centroid. If they were taken to be, a lone far row would
        pass for a cluster.
        """
        weights = self.weights.copy()
        weights[centroids] = self.own_weights[centroids]
        return weights


def random_rows(lanes: Lanes, weights: Weights, k: int, seed: int) -> np.ndarray:
    """k different rows, drawn in proportion to their weights."""
    rows, _ = leaders(
        lanes.rows, lanes.processes, k, lambda block: _race(weights.of(block), seed, Draw.RANDOM_ROWS, block)
    )
    return lanes.take("seed", rows)


def kmeans_plus_plus(lanes: Lanes, weights: Weights, k: int, seed: int, version: int) -> np.ndarray:
    """Greedy k-means++ on a weighted sample of the rows."""
    rows, stands_for = _sample(lanes, weights, k, seed)
    values, top = lanes.take("seed", rows), stands_for.max()
    # Twice the usual 2 + ln k wins back what sampling loses. Where that would cost more than a few passes
    # over the data, and more than a moment, there are fewer.
    affordable = max(4 * weights.rows, 2**38 // (k * values.shape[1])) // len(rows)
    trials = max(3, min(2 * (2 + int(math.log(k))), affordable))
    with lanes.timeline.computing("seed"), lanes.first_engine() as engine:
        own_weights = stands_for if version == 1 else weights.of(rows)
        sample = _Sample(values, engine.put(values, len(rows)), rows, stands_for / top, own_weights / top)
        chosen, distances = _greedy(engine, lanes.timeline, sample, k, trials, seed)
        return values[chosen] if version == 1 else _drawn_in_if_better(engine, sample, chosen, distances)


def _race(odds: np.ndarray, seed: int, draw: int, rows: np.ndarray) -> np.ndarray:
    """A race of exponential clocks: each row has the largest result in proportion to its odds."""
    return odds / -np.log(uniform(seed, draw, rows))


def _sample(lanes: Lanes, weights: Weights, k: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers, and the weight that each stands for.

    A uniform sample would miss the small, far clusters that k-means++ exists to find. So rows count for more
    the farther they are from k random ones.
    """
    size = max(8192, min(16 * k, 2**17), 8 * k)
    if weights.counted <= size:
        rows = np.arange(weights.rows) if weights.values is None else np.flatnonzero(weights.values)
        return rows, weights.of(rows)
    searches, distances = lanes.searchers(random_rows(lanes, weights, k, seed)), np.empty(len(lanes.rows))

    def measure(lane: int, span: slice, chunk: Any) -> None:
        distances[span] = searches[lane](chunk)[1]

    lanes.sweep("seed", measure)
    with lanes.timeline.computing("seed"):
        # Leaving the farthest rows out of the mean keeps one outlier from hiding the others.
        typical = _sum_without_largest(weights.weigh(distances), size // 2, lanes.processes) / weights.total
        typical = max(typical, float(np.finfo(np.float64).tiny))

        def importance(rows: np.ndarray) -> np.ndarray:
            return weights.of(rows) * (
                1 + np.minimum(distances[rows - lanes.rows.start], 1e20 * typical) / typical
            )

        rows, copies = priority_sample(lanes.rows, lanes.processes, size, importance, seed, Draw.SEED_SAMPLE)
    return rows, copies * weights.of(rows)


def _sum_without_largest(values: np.ndarray, count: int, processes: Processes) -> float:
    """The exact sum of all processes' `values` but the `count` largest."""
    cut = max(len(values) - count, 0)
    values = np.partition(values, cut) if len(values) else values
    (candidates,) = processes.joined(values[cut:])
    others = np.sort(candidates)[:-count] if processes.index == 0 else candidates[:0]
    return exact_sum(np.concatenate([values[:cut], others]) if len(others) else values[:cut], processes)


def _greedy(
    engine: Engine, timeline: Timeline, sample: _Sample, k: int, trials: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007) in batches.

    Returns k positions in `sample`, and each of its rows' squared distance from the nearest.

    A round draws `trials` candidates for each centroid that it may add, in proportion to their squared
    distance from the centroids so far. One search gives each candidate the rows that it would serve best, and
    so its gain. Batches grow with the centroids so far and shrink toward the end, so there are O(log k)
    rounds for a moderate k, each a matrix product. Once no row is off a centroid, the first one is repeated.
    """
    values, chunk, rows, weights, _ = sample

    def nearest(picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        room = 32 << 2 * ((((len(picks) - 1) // 32).bit_length() + 1) // 2)  # 32 times a power of 4.
        return engine.searcher(values[picks], room=room)(chunk)

    timeline.begin_bar("seed", k, " centroids")
    chosen = np.repeat(largest(_race(weights, seed, Draw.FIRST_ROUND, rows), 1), k)
    closest = nearest(chosen[:1])[1]
    count, draw = 1, int(Draw.FIRST_ROUND)
    timeline.advance(1)
    while count < k and (odds := weights * closest).any():
        draw += 1
        batch = max(1, min(count // _GROWTH, (k - count) // 3, _MOST_BATCH))
        picks = largest(_race(odds, seed, draw, rows), min(trials * batch, int(np.count_nonzero(odds))))
        labels, distances = nearest(picks)
        # Gains rather than totals, in which a far row that no pick helps would swamp the differences.
        gains = np.bincount(labels, sample.counted(picks) * np.maximum(closest - distances, 0), len(picks))
        best = largest(gains, batch + batch // 2)
        points = unit_rows(values[picks[best]]) if engine.cosine else values[picks[best]].astype(np.float64)
        winners = picks[best[_spread_out(points, gains[best], closest[picks[best]], batch)]]
        chosen[count : count + len(winners)] = winners
        closest = np.minimum(closest, nearest(winners)[1])
        count += len(winners)
        timeline.advance(len(winners))
    return chosen, closest


def _drawn_in_if_better(
    engine: Engine, sample: _Sample, chosen: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    """The `chosen` rows, or those rows drawn toward the mean if the sample is then nearer than `distances`.

    In many noisy columns, as in embeddings and more so in their residuals, a row is nearer to the mean than
    to most other rows. The seeds nearest the mean then take most rows, and Lloyd's iteration never frees
    those that are left alone with their own. Drawn in, the seeds share the rows out by direction.
    Outliers stay where they are, since each is worth a cluster of its own.
    """
    seeds = sample.values[chosen]
    if engine.cosine:  # All are as far out as each other.
        return seeds
    mean = np.einsum("i,ij->j", sample.weights / sample.weights.sum(), sample.values)
    drawn_in = (mean + _DRAWN_IN * (seeds - mean)).astype(seeds.dtype)
    counted = sample.counted(chosen)
    squares = engine.searcher(mean[None].astype(seeds.dtype))(sample.chunk)[1]
    outliers = squares[chosen] > _OUTLYING * exact_sum(counted * squares) / counted.sum()
    drawn_in[outliers] = seeds[outliers]
    better = exact_sum(counted * engine.searcher(drawn_in)(sample.chunk)[1]) < exact_sum(counted * distances)
    return drawn_in if better else seeds


def _spread_out(points: np.ndarray, gains: np.ndarray, closest: np.ndarray, count: int) -> list[int]:
    """Up to `count` of the candidates `points`, by gain, so that two do not settle on one bare cluster.

    A candidate that is nearer to a winner than to any older centroid loses that share of its gain.
    """
    winners, nearest = [0], closest.copy()
    least = gains[min(count, len(gains)) - 1] / 2
    while len(winners) < count:
        gaps = points - points[winners[-1]]
        nearest = np.minimum(nearest, np.einsum("ij,ij->i", gaps, gaps))
        left = gains * (nearest / closest)
        if left.max() <= least:
            break
        winners.append(int(left.argmax()))
    return winners
