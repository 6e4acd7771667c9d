"""(user, item) interactions, as integer codes and the names behind them."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """One entry for each row of the source, in its order and with its repeats.

    Attributes:
        users: int32[n], indices into `user_names`, numbered by first appearance.
        items: int32[n], likewise into `item_names`.
        user_names: The distinct user ids, as text.
        item_names: The distinct item ids, as text.
        source: One line that says where the data came from.
        notes: What the reader skipped or inferred, to be shown to the user.
    """

    users: np.ndarray
    items: np.ndarray
    user_names: pa.LargeStringArray
    item_names: pa.LargeStringArray
    source: str
    notes: tuple[str, ...] = ()

    def checksum(self) -> str:
        """Returns the SHA-256 of the codes and names, which the format of their file does not change."""
        digest = hashlib.sha256()
        for part in (self.users, self.items, *_layout(self.user_names), *_layout(self.item_names)):
            digest.update(part.nbytes.to_bytes(8, "little"))
            digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
        return digest.hexdigest()


def _layout(names: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the names' lengths and their joined UTF-8 bytes."""
    import pyarrow as pa

    names = names.cast(pa.large_string())
    _, offset_buffer, text = names.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[names.offset : names.offset + len(names) + 1]
    return np.diff(offsets), np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]]
