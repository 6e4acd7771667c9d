"""Random numbers keyed by row number, so that no split of the rows into chunks or shards changes them."""

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, a bijection of uint64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(seed: int, draw: int, rows: np.ndarray) -> np.ndarray:
    """A number strictly between 0 and 1 for each of `rows`, independent for each `seed` and `draw`."""
    key = _mix(_mix(np.array([seed], np.uint64) + _GOLDEN) + np.uint64(draw))
    bits = _mix(key + rows.astype(np.uint64) * _GOLDEN)
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` largest values, largest first, with ties to the lowest position."""
    cut = max(len(values) - count, 0)
    leaders = np.flatnonzero(values >= np.partition(values, cut)[cut])
    return leaders[np.argsort(-values[leaders], kind="stable")[:count]]
