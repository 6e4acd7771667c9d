"""The standard workload of the embedding benchmarks. It needs NumPy alone, so that peers can import it."""

import numpy as np

DIM, BATCH_IDS, CACHE_ROWS, LEARNING_RATE, EXPONENT = 64, 65_536, 262_144, 0.1, 1.05


def zipf_ranks(universe: int, steps: int) -> np.ndarray:
    """`[steps, BATCH_IDS]` ranks below `universe`, where rank r has the weight `(r + 1) ** -EXPONENT`."""
    cumulative = np.cumsum(np.arange(1, universe + 1, dtype=np.float64) ** -EXPONENT)
    draws = np.random.default_rng(0).random((steps, BATCH_IDS)) * cumulative[-1]
    return np.searchsorted(cumulative, draws)


def scrambled(ranks: np.ndarray) -> np.ndarray:
    """Distinct ids all over int64, for distinct ranks."""
    return (ranks.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
