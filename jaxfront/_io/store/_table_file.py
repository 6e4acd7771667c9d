"""An embedding table's checkpoint as files, which docs/formats.md describes."""

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._splitmix import GOLDEN, finalise
from jaxfront._core._types import Json
from jaxfront._io.store._checkpoint import Checkpoint
from jaxfront._io.store._document import Format

FORMAT = Format("jaxfront.table", 2)

DELETED, COUNTS, ROWS = "deleted", "counts", "rows"
FILE_NAMES = rf"(shared|extra)\.bin|[0-9]+-({DELETED}|{COUNTS}|{ROWS})\.npy"

KEY = np.dtype([("id", "<i8"), ("feature", "<u4")])
COUNT = np.dtype([*KEY.descr, ("frequency", "<i8"), ("version", "<i8")])

_BLOCK_NBYTES = 1 << 23


class Part(NamedTuple):
    """A `.npy` file of keys of one `kind`. A key's last appearance among the parts decides what it is."""

    kind: str
    file: str
    length: int
    header_nbytes: int


def shard_of(keys: np.ndarray, shards: int) -> np.ndarray:
    """The shard that owns each of `[n, 3]` keys. The shards cut the range of a hash into equal lengths.

    The hash is the half of SplitMix64's result that the host index leaves unused.
    """
    word = finalise(keys[:, :2].view(np.uint64)[:, 0] + keys[:, 2] * GOLDEN)
    return ((word >> 32) * np.uint64(shards) >> 32).astype(np.min_scalar_type(shards))


def element_dtype(kind: str, dim: int, optimizer: list[dict[str, Json]]) -> np.dtype:
    """The type of a part's elements. After a `COUNT`, one of `ROWS` is the key's record, word for word."""
    if kind != ROWS:
        return KEY if kind == DELETED else COUNT
    state = [leaf for leaf in optimizer if leaf["per_row"]]
    fields = [
        (f"state_{number}", leaf["stored_dtype"], tuple(leaf["shape"])) for number, leaf in enumerate(state)
    ]
    return np.dtype([*COUNT.descr, ("row", "<f4", (dim,)), *fields])


def encode_part(
    kind: str, file: str, dtype: np.dtype, length: int, blocks: Iterable[np.ndarray]
) -> tuple[Part, Iterator[bytes | memoryview]]:
    """Describes a part, and streams its bytes from blocks that hold `length` elements in all."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": (length,)}
    )
    pieces = (block.reshape(-1).view(np.uint8).data for block in blocks)
    return Part(kind, file, length, header.tell()), itertools.chain([header.getvalue()], pieces)


class TableFile(Checkpoint):
    """A table's checkpoint, open for reading."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, FORMAT)
        self.parts = [Part(**part) for part in self.content["parts"]]
        for part in self.parts:
            nbytes = self.content["files"][part.file]["nbytes"]
            if part.header_nbytes + part.length * self.dtype(part).itemsize != nbytes:
                raise InputError(
                    f"{folder} claims {part.length:,} keys in {part.file}, which has {nbytes:,} bytes: it "
                    "was altered. Use an intact copy."
                )
        self.shards: dict[str, list[int]] = self.content.get("shards", {})
        """For each part with the keys of one shard alone: that shard's number, and how many there were."""

    def dtype(self, part: Part) -> np.dtype:
        return element_dtype(part.kind, self.content["dim"], self.content["optimizer"])

    def may_hold(self, part: Part, numbers: range, shards: int) -> bool:
        """Whether `part` can have a key of these shards, out of so many."""
        number, count = self.shards.get(part.file, (0, 1))
        return number * shards < numbers.stop * count and numbers.start * count < (number + 1) * shards

    def blocks(self, part: Part) -> Iterator[np.ndarray]:
        """Yields a part's elements in order. A wrong checksum raises after the last block."""
        dtype = self.dtype(part)
        nbytes = max(1, _BLOCK_NBYTES // dtype.itemsize) * dtype.itemsize
        for piece in self.read(part.file, skip=part.header_nbytes, piece_nbytes=nbytes):
            yield np.frombuffer(piece, dtype)
