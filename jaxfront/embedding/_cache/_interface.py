"""What a shard asks of a cache, whichever implementation holds it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxfront.embedding._records._fields import Field
from jaxfront.embedding._types import Array
from jaxfront.pallas.cache._layout import Tick


class Patch(NamedTuple):
    """Whole records for those positions of a batch whose keys are not cached."""

    positions: np.ndarray
    records: np.ndarray


class Misses(NamedTuple):
    """A batch's keys that are on the host: their positions in it, their slots there, and their scores."""

    positions: np.ndarray
    host_slots: np.ndarray
    scores: np.ndarray


class Evictions(NamedTuple):
    """For each miss, the slot that it got, or -1 where there was no room, and the score of its victim."""

    slots: np.ndarray
    scores: np.ndarray


WriteBack = Callable[[np.ndarray], Evictions]
"""Takes the host's records, and leaves each victim's in the slot of the miss that displaced it."""


class Cache(Protocol):
    """Keys may be padded, slots are int64, and -1 is none. `host` is the host tier's records."""

    def serve(
        self, keys: np.ndarray, counts: np.ndarray, tick: Tick, misses: Misses, host: np.ndarray, row: Field
    ) -> tuple[Array, WriteBack]:
        """Scores `counts` uses of the distinct keys that it holds, and caches what it can of `misses`.

        Returns the keys' rows, and the function that finishes the job.
        """

    def erase(self, slots: np.ndarray) -> None:
        """Empties slots."""

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        """Returns each field as `[len(slots), width]`: zeros where there is neither slot nor patch."""

    def write(
        self,
        slots: np.ndarray,
        fields: Sequence[Field],
        values: Sequence[Array],
        host: np.ndarray,
        host_slots: np.ndarray,
    ) -> None:
        """Stores the values of neighbouring fields in the distinct slots, or else in the host's."""
