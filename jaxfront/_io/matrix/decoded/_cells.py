"""Parquet's numbers as NumPy's."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._cells import is_number
from jaxfront._io.tabular._columns import Locate

if TYPE_CHECKING:
    import pyarrow as pa


def other_columns() -> str:
    """The remedy for a column that cannot be read."""
    return f"choose other columns with {spell('select')}"


def as_numpy(values: pa.Array, label: str, locate: Locate) -> np.ndarray:
    """The numbers in their own type. A missing one is refused."""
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
