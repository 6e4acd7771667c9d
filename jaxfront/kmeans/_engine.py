"""The operations that `fit` and `predict` ask of an implementation."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from jaxfront._dispatch import Implementation, choose
from jaxfront.kmeans._fixed_point import FixedPoint


class Sums(Protocol):
    """The fixed-point sum of each cluster's points."""

    def add(self, chunk: Any, entries: np.ndarray, clusters: np.ndarray, signs: np.ndarray) -> None:
        """Adds `signs[i]`, 1.0 or -1.0, times the chunk's row `entries[i]` to `clusters[i]`."""

    def read(self) -> np.ndarray:
        """The sums, as int64 [k, limbs, d]."""


class Engine(Protocol):
    """Computes on points: rows in float64, at length one under the cosine metric.

    What it finds for a row never depends on the other rows of the chunk.
    """

    implementation: Implementation
    kernel: str
    cosine: bool

    def put(self, rows: np.ndarray) -> Any:
        """`rows` as a chunk where the engine computes."""

    def ranges(self, chunk: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each column's smallest nonzero magnitude, and its largest, which is infinite if it has a NaN."""

    def searcher(self, centroids: np.ndarray) -> Callable[[Any], tuple[np.ndarray, np.ndarray]]:
        """A function from a chunk to its labels and squared distances, which are not finite for bad rows."""

    def pairwise(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A function from t row numbers to those rows' squared distances to all `rows`, [t, len(rows)]."""

    def sums(self, k: int, number_format: FixedPoint) -> Sums:
        """Sums of zero."""

    def close(self) -> None:
        """Ends the engine's threads."""


@contextlib.contextmanager
def open_engine(implementation: str | None, columns: int, cosine: bool) -> Iterator[Engine]:
    """The requested engine, or the fastest."""
    engine: Engine
    if choose("KMeans", implementation) == "cpu":
        from jaxfront.kmeans._cpu_engine import CpuEngine

        engine = CpuEngine(columns, cosine)
    else:
        from jaxfront.kmeans._xla_engine import XlaEngine

        engine = XlaEngine(cosine)
    with contextlib.closing(engine):
        yield engine
