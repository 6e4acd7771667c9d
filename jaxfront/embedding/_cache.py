"""What the tiers ask of a cache, whichever implementation holds it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxfront._cache_layout import Tick

# Rows cross between the tiers in blocks of at most this many, which bounds the buffers on both sides.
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


class Cache(Protocol):
    """A directory and its slots' records. Keys may be padded, slots are int64, and -1 is no slot."""

    def lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        """Returns the distinct keys' slots, and adds `counts` uses to the scores of the hits."""

    def admit(
        self,
        keys: np.ndarray,
        scores: np.ndarray,
        tick: Tick,
        host: np.ndarray,
        lines: np.ndarray,
        padded: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Caches what it can of up to `padded` distinct absent keys, whose records are `host[lines]`.

        Each victim's record takes the line of the key that displaced it. Returns the keys' slots, with -1
        where there was no room, and the scores that those slots had.
        """

    def erase(self, slots: np.ndarray) -> None:
        """Empties slots."""

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        """Returns each field as `[len(slots), width]`: zeros where there is neither slot nor patch."""

    def write(self, slots: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        """Stores each field's values in the distinct slots."""
