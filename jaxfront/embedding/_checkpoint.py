"""The table's checkpoint format, which docs/formats.md describes."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfront._cache_layout import FEATURE, FREQUENCY_WORD, KEY_WORDS
from jaxfront._errors import InputError
from jaxfront.embedding._host import HostTier
from jaxfront.embedding._optimizer import RowOptimizer
from jaxfront.io._checkpoint import Checkpoint, write_checkpoint
from jaxfront.io._document import Format
from jaxfront.io._tree import decode_tree, encode_tree

_FORMAT = Format("jaxfront.table", 1)
_BLOCK_NBYTES = 1 << 23


def _entry_dtype(optimizer: RowOptimizer) -> np.dtype:
    """A key and its record without the score, word for word."""
    state = [leaf for leaf in optimizer.leaves if leaf.per_row]
    return np.dtype(
        [("id", "<i8"), ("feature", "<u4"), ("frequency", "<u8"), ("version", "<u8")]
        + [("row", "<f4", (optimizer.row_field.width,))]
        + [(f"state_{number}", leaf.stored_dtype, leaf.shape) for number, leaf in enumerate(state)]
    )


def _block_rows(dtype: np.dtype) -> int:
    return max(1, _BLOCK_NBYTES // dtype.itemsize)


def entries(host: HostTier, optimizer: RowOptimizer) -> Iterator[np.ndarray]:
    """Yields all that a flushed host tier holds, as blocks of a structured array."""
    dtype = _entry_dtype(optimizer)
    for start in range(0, len(host), _block_rows(dtype)):
        block = slice(start, start + _block_rows(dtype))
        yield np.hstack([host.keys[block], host.records[block, FREQUENCY_WORD:]]).view(dtype)[:, 0]


def _describe_optimizer(optimizer: RowOptimizer) -> list[dict[str, Any]]:
    return [
        {"path": leaf.path, "shape": list(leaf.shape), "dtype": str(leaf.dtype), "per_row": leaf.per_row}
        for leaf in optimizer.leaves
    ]


def write_table(
    folder: Path,
    host: HostTier,
    optimizer: RowOptimizer,
    *,
    shared: list[jax.Array],
    extra: Any,
    names: dict[int, str],
    settings: dict[str, Any],
) -> None:
    """Commits a flushed host tier with the optimizer's shared state and the user's `extra`."""
    shared_tree, shared_pieces = encode_tree(shared, "the optimizer's state")
    extra_tree, extra_pieces = encode_tree(extra, "extra")
    header = io.BytesIO()
    descr = np.lib.format.dtype_to_descr(_entry_dtype(optimizer))
    np.lib.format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": (len(host),)}
    )
    tags = np.unique(host.keys[:, FEATURE]).tolist()
    content = {
        **settings,
        "features": dict(sorted((names[tag], tag) for tag in tags)),
        "optimizer": _describe_optimizer(optimizer),
        "shards": [{"file": "shard-0.npy", "rows": len(host), "header_nbytes": header.tell()}],
        "shared": shared_tree,
        "extra": extra_tree,
    }
    blocks = (block.view(np.uint8).data for block in entries(host, optimizer))
    shard = itertools.chain([header.getbuffer()], blocks)
    write_checkpoint(
        folder,
        _FORMAT,
        content,
        {"shard-0.npy": shard, "shared.bin": shared_pieces, "extra.bin": extra_pieces},
    )


class StoredTable:
    """A table's checkpoint, open for reading."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._checkpoint = Checkpoint(folder, _FORMAT)
        self.content = self._checkpoint.content

    def tree(self, name: str, like: Any = None) -> Any:
        """Returns the pytree called `shared` or `extra`."""
        return decode_tree(self.content[name], b"".join(self._checkpoint.read(f"{name}.bin")), name, like)

    def check_optimizer(self, optimizer: RowOptimizer) -> None:
        def words(leaf: dict[str, Any]) -> str:
            # A shared leaf's type may follow `jax_enable_x64`, and is cast.
            kind = f"{leaf['dtype']}{leaf['shape']} a row" if leaf["per_row"] else f"shared {leaf['shape']}"
            return f"state{leaf['path']} ({kind})"

        stored, given = map(words, self.content["optimizer"]), map(words, _describe_optimizer(optimizer))
        for was, now in itertools.zip_longest(stored, given, fillvalue="nothing"):
            if was != now:
                raise InputError(
                    f"The optimizer of {self._folder} has {was} where the given one has {now}. "
                    "Restore with the same kind of optimizer; its hyperparameters may change."
                )

    def load(self, host: HostTier, optimizer: RowOptimizer) -> None:
        """Streams every shard into `host`, one block at a time."""
        dtype = _entry_dtype(optimizer)
        host.reserve(sum(shard["rows"] for shard in self.content["shards"]))
        for shard in self.content["shards"]:
            for piece in self._checkpoint.read(
                shard["file"], skip=shard["header_nbytes"], piece_nbytes=_block_rows(dtype) * dtype.itemsize
            ):
                words = np.frombuffer(piece, np.uint32).reshape(-1, dtype.itemsize // 4)
                records = np.pad(words[:, KEY_WORDS:], ((0, 0), (FREQUENCY_WORD, 0)))
                host.append(words[:, :KEY_WORDS].copy(), records)
