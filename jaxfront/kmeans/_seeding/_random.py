"""Random numbers keyed by row number, so that no split of the rows into chunks or shards changes them."""

import enum
from collections.abc import Callable

import numpy as np

from jaxfront._core._mesh import Processes
from jaxfront._core._splitmix import GOLDEN, finalise

_BLOCK_ROWS = 1 << 18


class Draw(enum.IntEnum):
    """What random numbers are for, so that no two uses share any. Each round of k-means++ has its own."""

    FIT_SAMPLE = 0
    RANDOM_ROWS = 1
    SEED_SAMPLE = 2
    NEXT_START = 3
    FIRST_ROUND = 4


def uniform(seed: int, draw: int, rows: np.ndarray) -> np.ndarray:
    """A number strictly between 0 and 1 for each of `rows`, independent for each `seed` and `draw`."""
    key = finalise(finalise(np.array([seed], np.uint64) + GOLDEN) + np.uint64(draw))
    bits = finalise(key + rows.astype(np.uint64) * GOLDEN)
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def lottery(odds: np.ndarray, seed: int, draw: int, rows: np.ndarray) -> np.ndarray:
    """A priority for each of `rows`. Taking the largest draws rows by their `odds`, without replacement."""
    return odds / -np.log(uniform(seed, draw, rows))


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` largest values, largest first, with ties to the lowest position."""
    if not len(values):
        return np.empty(0, np.int64)
    cut = max(len(values) - count, 0)
    contenders = np.flatnonzero(values >= np.partition(values, cut)[cut])
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]


def seed_of_start(seed: int, start: int) -> int:
    """The seed of one of several starts. The first has the user's, so more starts never do worse."""
    return int(uniform(seed, Draw.NEXT_START, np.array([start]))[0] * 2**53) if start else seed


def top_rows(
    rows: range, processes: Processes, count: int, priority: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Of all processes' `rows`, the `count` of highest `priority(row numbers)`, and their priorities.

    The highest come first, and of equal ones the lowest row.
    """
    best, priorities = np.empty(0, np.int64), np.empty(0)
    step = max(_BLOCK_ROWS, 4 * count)
    for start in rows[::step]:
        block = np.arange(start, min(start + step, rows.stop))
        best = np.concatenate([best, block])
        priorities = np.concatenate([priorities, priority(block)])
        keep = largest(priorities, count)
        best, priorities = best[keep], priorities[keep]
    best, priorities = processes.joined(best, priorities)
    keep = largest(priorities, count)
    return best[keep], priorities[keep]


def priority_sample(
    rows: range,
    processes: Processes,
    size: int,
    importance: Callable[[np.ndarray], np.ndarray],
    seed: int,
    draw: Draw,
) -> tuple[np.ndarray, np.ndarray]:
    """`size` rising row numbers, drawn by `importance(row numbers)`, and how many rows each stands for.

    This is priority sampling (Duffield, Lund and Thorup). More than `size` rows must have some importance.
    Each process is asked only about its own `rows`.
    """
    best, priorities = top_rows(
        rows, processes, size + 1, lambda block: importance(block) / uniform(seed, draw, block)
    )
    chosen = np.sort(best[:-1])
    threshold = priorities[-1]  # That of the first row left out.
    is_own = (rows.start <= chosen) & (chosen < rows.stop)
    (importances,) = processes.joined(importance(chosen[is_own]))
    return chosen, np.maximum(1, threshold / importances)
