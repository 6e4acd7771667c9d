"""One timing of a collective."""

import dataclasses
import math

from jaxfront._core._errors import InputError, is_number, whole_number
from jaxfront.cost._collectives._group import Group


@dataclasses.dataclass(frozen=True)
class Measurement:
    """How long one collective took.

    Attributes:
        op: One of `OPS`.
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
        is_whole_float = isinstance(self.nbytes, float) and self.nbytes.is_integer()
        nbytes = int(self.nbytes) if is_whole_float else self.nbytes
        nbytes = whole_number("nbytes", nbytes, minimum=0, maximum=2**53)
        if not is_number(self.seconds) or not 0 < self.seconds < math.inf:
            raise InputError(f"seconds is {self.seconds!r}; give a finite time above 0.")
        for name, value in {**group._asdict(), "nbytes": nbytes, "seconds": float(self.seconds)}.items():
            object.__setattr__(self, name, value)


def group_of(measurement: Measurement) -> Group:
    return Group(measurement.op, measurement.devices, measurement.devices_per_node)
