"""The types of a table's cells, and Parquet's numbers as NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown

if TYPE_CHECKING:
    import pyarrow as pa


def is_text(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_string(kind) or types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)


def plain(column: pa.Array) -> pa.Array:
    """The values behind a dictionary, or behind an extension type such as Arrow's tensors."""
    import pyarrow as pa

    if isinstance(column, pa.DictionaryArray):
        return column.dictionary_decode()
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def other_columns() -> str:
    """The remedy for a column that cannot be read."""
    return f"choose other columns with {spell('select')}"


def typed(values: pa.Array, label: str, locate: Callable[[int], str]) -> np.ndarray:
    """Parquet's numbers, in their own type."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if values.null_count:
        raise InputError(
            f"{locate(pc.index(values.is_null(), True).as_py())} has no value in {label}; fill in or remove "
            f"such rows, or {other_columns()}."
        )
    if not is_number(values.type) and not pa.types.is_boolean(values.type):
        raise InputError(f"{label} holds {shown(str(values.type))} values, not numbers; {other_columns()}.")
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string()).cast(pa.float64())  # Arrow's direct cast is not correctly rounded.
    return values.to_numpy(zero_copy_only=False)
