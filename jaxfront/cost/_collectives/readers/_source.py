"""What every reader is given, and the words of benchmarks that they all know."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfront._core._errors import whole_number
from jaxfront._io.tabular._columns import TextFormat, name_key
from jaxfront.cost._collectives._group import op_name
from jaxfront.cost._collectives._measurement import Measurement

OTHER_OPS = ("gather", "scatter", "hypercube", "alltoallv", "allgatherv", "barrier")
"""What benchmarks also time, and the model lacks."""

SKIPPED_SIZE_0 = "Skipped the rows of size 0, which move nothing."

_ITEM_NBYTES = {"char": 1, "half": 2, "float": 4, "int": 4, "double": 8}
_SIZED_TYPE = re.compile(r"(?:torch|nccl)?(?:u?int|b?float|fp|bf|f)(8|16|32|64)(?:e\dm\d\w*)?")


class Stated(NamedTuple):
    """What the user says of a file, which counts where the file itself is silent.

    `as_written` says that sizes are full buffers, that a group lies in one node unless a column or a host
    name says otherwise, and that no run or row is to be doubted.
    """

    op: str | None = None
    devices: int | None = None
    devices_per_node: int | None = None
    as_written: bool = False

    @classmethod
    def checked(cls, op: str | None, devices: int | None, devices_per_node: int | None) -> "Stated":
        if op is not None:
            op = op_name(op)
        if devices is not None:
            devices = whole_number("devices", devices, minimum=1)
        if devices_per_node is not None:
            devices_per_node = whole_number("devices_per_node", devices_per_node, minimum=1)
        return cls(op, devices, devices_per_node)


@dataclasses.dataclass
class Source:
    """The file that is being read.

    Attributes:
        name: Its path as the user gave it.
        stated: What the user says of it.
        text_format: What the user says of its text.
        columns: The user's names for a table's columns, in place of its own.
        notes: What a reader skipped. Each becomes one warning.
    """

    name: str
    stated: Stated
    text_format: TextFormat
    columns: str | Sequence[str] | None
    notes: list[str] = dataclasses.field(default_factory=list)

    def origin(self, details: str) -> str:
        """For a `Measurement`. `details` tell apart the clusters or runs within this file."""
        return f"{self.name} ({details})" if details else self.name


class PrintedFormat(NamedTuple):
    """A format that is read from a file's whole text.

    Attributes:
        recognises: Whether a text is in this format.
        read: Returns its measurements. The file's path is put before the message of an `InputError`.
    """

    recognises: Callable[[str], bool]
    read: Callable[[str, Source], list[Measurement]]


def item_nbytes(dtype: str) -> int | None:
    """The size of an element of a type as NCCL or PyTorch names it, if that is known."""
    sized = _SIZED_TYPE.fullmatch(name_key(dtype))
    return int(sized[1]) // 8 if sized else _ITEM_NBYTES.get(name_key(dtype))
