"""The operations that `fit` and `predict` ask of an implementation.

A chunk is some consecutive rows in the form that an engine computes on. Its entries are the positions of rows
within it. Its capacity is the most rows that it could hold: chunks of one capacity share compiled code.
"""

from collections.abc import Callable
from typing import NamedTuple, NewType, Protocol, TypeVar

import jax
import numpy as np

from jaxfront._core._dispatch import Implementation
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._source import Source

Chunk = NewType("Chunk", object)
"""A chunk outside its engine, where it can only be handed back."""

ChunkT = TypeVar("ChunkT")
ChunkT_contra = TypeVar("ChunkT_contra", contravariant=True)

HOST_SPARE_NBYTES = 256 << 20
"""The default budget where the device is the host, whose page cache keeps a file's chunks anyway."""


class Hints(NamedTuple):
    """What the previous search found for a chunk's rows. Hints save time and change no answer.

    Attributes:
        labels: The previous labels, or -1 for all rows if there are none.
        lower_bounds: In float32, on the distance, not squared, to every centroid but the label's, before the
            centroids moved. A search that uses them brings them up to date in place. Zero is always right.
    """

    labels: np.ndarray
    lower_bounds: np.ndarray


class Search(Protocol[ChunkT_contra]):
    """Finds the nearest of some centroids."""

    def __call__(
        self, chunk: ChunkT_contra, hints: Hints | None = None, out: np.ndarray | None = None, /
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chunk's int32 labels and float64 squared distances, which are not finite for bad rows.

        The distances are written to `out`, if given.
        """


class Moves(NamedTuple):
    """Rows of a chunk that go from the clusters `old`, or -1 for none, to `new`. Weights are float64."""

    entries: np.ndarray
    old: np.ndarray
    new: np.ndarray
    weights: np.ndarray


class Sums(Protocol[ChunkT_contra]):
    """The fixed-point sum of each cluster's weighted points."""

    def move(self, chunk: ChunkT_contra, moves: Moves, /) -> None:
        """Takes each weighted point out of its old sum and adds it to its new one."""

    def read(self) -> np.ndarray | jax.Array:
        """The sums, as int64 [k, limbs, d] where the engine keeps them, valid until the next `move`."""


class Engine(Protocol[ChunkT]):
    """Computes on one device, on points: rows in float64, at length one under the cosine metric.

    What it finds for a row never depends on the other rows of the chunk. No call may return while it still
    reads a chunk, whose memory can be reused. `put` is called from another thread than the rest.
    """

    implementation: Implementation
    cosine: bool

    @property
    def kernel(self) -> str:
        """What has screened the distances so far."""

    def spare_nbytes(self) -> int:
        """The memory that chunks may take where the user sets no budget."""

    def in_place(self, source: Source, capacity: int, /) -> Callable[[slice], ChunkT] | None:
        """If the source is already where the engine computes, a function from rows to a chunk of them."""

    def put(self, rows: np.ndarray, capacity: int, /) -> ChunkT:
        """`rows` as a chunk, once they have arrived."""

    def fetch(self, chunk: ChunkT, entries: np.ndarray, /) -> np.ndarray:
        """A copy of some of a chunk's rows, in the working type."""

    def ranges(self, chunk: ChunkT, /) -> tuple[np.ndarray, np.ndarray]:
        """Each column's smallest nonzero magnitude, and its largest, which is infinite if it has a NaN."""

    def searcher(
        self, centroids: np.ndarray, shifts: np.ndarray | None = None, capacity: int = 0, /
    ) -> Search[ChunkT]:
        """A search of `centroids`, which have moved by the distances `shifts` since its hints were found.

        Searches of up to `capacity` centroids share compiled code.
        """

    def sums(self, k: int, number_format: FixedPoint, /) -> Sums[ChunkT]:
        """Sums of zero."""

    def close(self) -> None:
        """Ends the engine's threads."""
