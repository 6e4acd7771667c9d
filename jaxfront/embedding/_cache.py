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


class Admission(NamedTuple):
    """The slots that keys got (-1 where there was no room), and the keys and records that left."""

    slots: np.ndarray
    victim_keys: np.ndarray
    victim_records: np.ndarray


class Cache(Protocol):
    """A directory and its slots' records. Keys may be padded, slots are int64, and -1 is no slot."""

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the keys' slots and changes nothing."""

    def lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        """Returns the distinct keys' slots, and adds `counts` to the scores and frequencies of the hits."""

    def admit(self, keys: np.ndarray, records: np.ndarray, tick: Tick, block_rows: int) -> Admission:
        """Caches what it can of up to `block_rows` distinct absent keys."""

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        """Returns each field as `[len(slots), width]`: zeros where there is neither slot nor patch."""

    def write(self, slots: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        """Stores each field's values in the distinct slots."""

    def contents(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys and records of a range of whole buckets' slots."""
