"""The parts of a record."""

from typing import NamedTuple

BLOCK_ROWS = 4096
"""Records cross between the tiers in blocks of this many, which bounds the buffers on both sides."""


class Field(NamedTuple):
    """Some neighbouring words of a record, and the 32-bit type that they hold."""

    start: int
    width: int
    dtype: str
