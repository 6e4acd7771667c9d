"""One timing of a collective, and the group of devices that it belongs to."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxfront._core._errors import InputError, is_number, whole_number
from jaxfront._core._spelling import spell
from jaxfront._io.tabular._columns import name_key

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send_recv")
OTHER_OPS = ("gather", "scatter", "hypercube", "alltoallv", "allgatherv", "barrier")
"""What benchmarks also time, and the model lacks."""
SKIPPED_SIZE_0 = "Skipped the rows of size 0, which move nothing."
USUAL_NODE = 8
"""A group of at most this many devices lies in one node, if nothing says otherwise."""
_OPS_BY_KEY = {name_key(op): op for op in OPS}
_ITEM_NBYTES = {"char": 1, "half": 2, "float": 4, "int": 4, "double": 8}
_SIZED_TYPE = re.compile(r"(?:torch|nccl)?(?:u?int|b?float|fp|bf|f)(8|16|32|64)(?:e\dm\d\w*)?")


def item_nbytes(dtype: str) -> int | None:
    """The size of an element of a type as NCCL or PyTorch names it, if that is known."""
    sized = _SIZED_TYPE.fullmatch(name_key(dtype))
    return int(sized[1]) // 8 if sized else _ITEM_NBYTES.get(name_key(dtype))


def known_op(name: object) -> str | None:
    """The operation that `all_to_all`, `alltoall` or `AllToAll` spells, if any."""
    return _OPS_BY_KEY.get(name_key(name)) if isinstance(name, str) else None


def checked_op(name: object) -> str:
    if op := known_op(name):
        return op
    raise InputError(f"op is {name!r}, which is not a collective; give one of {', '.join(OPS)}.")


op_name = checked_op


def unknown_nodes(cause: str) -> InputError:
    return InputError(f"{cause}; say how many of a group share a node with {spell('devices_per_node')}.")


class Group(NamedTuple):
    """What one curve describes. `devices_per_node` counts the group's own devices; None leaves it open."""

    op: str
    devices: int
    devices_per_node: int | None

    @classmethod
    def checked(cls, op: object, devices: object, devices_per_node: object) -> "Group":
        name, count = checked_op(op), whole_number("devices", devices, minimum=1)
        if devices_per_node is None:
            return cls(name, count, None)
        return cls(name, count, min(count, whole_number("devices_per_node", devices_per_node, minimum=1)))

    def __str__(self) -> str:
        layout = "" if self.devices_per_node is None else f" ({self.devices_per_node} per node)"
        return f"{self.op} on {self.devices} devices{layout}"


def listing(groups: Iterable[Group]) -> str:
    """Names every group, in one line of a message."""
    layouts: dict[str, list[str]] = {}
    for op, devices, per_node in sorted(set(groups)):
        layouts.setdefault(op, []).append(f"{devices} ({per_node} per node)")
    return "; ".join(f"{op} on {', '.join(counts)} devices" for op, counts in layouts.items())


@dataclasses.dataclass(frozen=True)
class Measurement:
    """How long one collective took.

    Attributes:
        op: One of `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast`, `reduce` and
            `send_recv`.
        nbytes: The full buffer, as in nccl-tests: the larger of one device's operand and result.
        devices: The size of the group.
        devices_per_node: How many of them share a node. More than `devices` is read as `devices`.
        seconds: The time of one call.
        dtype: The elements' type as the file spells it, if it does.
        origin: The file and hardware that it comes from, by which a fit keeps clusters apart.
    """

    op: str
    nbytes: int
    devices: int
    devices_per_node: int
    seconds: float
    dtype: str | None = dataclasses.field(default=None, compare=False)
    origin: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        per_node = whole_number("devices_per_node", self.devices_per_node, minimum=1)
        group = Group.checked(self.op, self.devices, per_node)
        whole = isinstance(self.nbytes, float) and self.nbytes.is_integer()
        nbytes = whole_number("nbytes", int(self.nbytes) if whole else self.nbytes, minimum=0, maximum=2**53)
        if not is_number(self.seconds) or not 0 < self.seconds < math.inf:
            raise InputError(f"seconds is {self.seconds!r}; give a finite time above 0.")
        for name, value in {**group._asdict(), "nbytes": nbytes, "seconds": float(self.seconds)}.items():
            object.__setattr__(self, name, value)


def group_of(measurement: Measurement) -> Group:
    return Group(measurement.op, measurement.devices, measurement.devices_per_node)


class Stated(NamedTuple):
    """What the user says of a file, which counts where the file itself is silent.

    `as_written` says that sizes are full buffers, that a group lies in one node unless a column or a host
    name says otherwise, and that no run or row is to be doubted.
    """

    op: str | None = None
    devices: int | None = None
    devices_per_node: int | None = None
    as_written: bool = False
