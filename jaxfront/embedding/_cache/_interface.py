"""What the tiers ask of a cache, whichever implementation holds it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxfront.pallas.cache._layout import Tick

# Rows cross between the tiers in blocks of this many, which bounds the buffers on both sides.
BLOCK_ROWS = 4096

Array = jax.Array | np.ndarray


class Field(NamedTuple):
    """Some neighbouring words of a record, and the 32-bit type that they hold."""

    start: int
    width: int
    dtype: str


class Patch(NamedTuple):
    """Whole records for those positions of a batch whose keys are not cached."""

    positions: np.ndarray
    records: np.ndarray


class Arrivals(NamedTuple):
    """A batch's keys that are on the host: their positions in it, their lines there, and their scores."""

    positions: np.ndarray
    lines: np.ndarray
    scores: np.ndarray


class Trades(NamedTuple):
    """For each arrival, the slot that it got, or -1 where there was no room, and the score that slot had."""

    slots: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, count: int) -> Self:
        return cls(np.empty(count, np.int64), np.empty(count, np.uint32))


class Cache(Protocol):
    """A directory and its slots' records. Keys may be padded, slots and lines are int64, and -1 is none."""

    def serve(
        self,
        keys: np.ndarray,
        counts: np.ndarray,
        tick: Tick,
        arrivals: Arrivals,
        host: np.ndarray,
        row: Field,
    ) -> tuple[Array, Callable[[np.ndarray], Trades]]:
        """Scores `counts` uses of the distinct keys that it holds, and caches what it can of `arrivals`.

        Returns the keys' rows, and a function that takes `host` again and finishes the job. After that,
        each victim's record has the line of the key that displaced it.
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
        lines: np.ndarray,
    ) -> None:
        """Stores the values of neighbouring fields in the distinct slots, or else in the host's lines."""
