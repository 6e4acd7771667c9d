"""Questions about an Arrow array of cells."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa


def is_text(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_string(kind) or types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)


def plain(cells: pa.Array) -> pa.Array:
    """The values behind a dictionary, or behind an extension type such as Arrow's tensors."""
    import pyarrow as pa

    if isinstance(cells, pa.DictionaryArray):
        return cells.dictionary_decode()
    return cells.storage if isinstance(cells, pa.ExtensionArray) else cells


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    """Whether each cell of text holds the regular expression."""
    import pyarrow.compute as pc

    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def all_bytes(cells: pa.Array) -> bytes:
    """The text of the cells, and perhaps of others that share their buffer.

    Looking for a byte in it spares most files a regular expression.
    """
    return bytes(cells.buffers()[2] or b"")
