"""Times things that take turns, so that all meet the same noise."""

import time
from collections.abc import Callable, Iterable

import jax
import numpy as np


def seconds_of(work: Callable[[], object]) -> float:
    """The time of one call, until the arrays that it returns are ready."""
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def seconds_in_turns(works: Iterable[Callable[[], object]], rounds: int) -> np.ndarray:
    """A row for each round and a column for each of `works`, after a first round that compiles them."""
    works = list(works)
    return np.array([[seconds_of(work) for work in works] for _ in range(1 + rounds)])[1:]
