"""The operations that the model knows, and the group of devices that runs one."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._spelling import spell
from jaxfront._io.tabular._columns import name_key

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send_recv")
"""The collectives that can be measured and predicted."""

USUAL_DEVICES_PER_NODE = 8
"""A group of at most this many devices lies in one node, if nothing says otherwise."""

_OPS_BY_KEY = {name_key(op): op for op in OPS}


def known_op(name: object) -> str | None:
    """As `op_name`, with None for what is no collective."""
    return _OPS_BY_KEY.get(name_key(name)) if isinstance(name, str) else None


def op_name(name: object) -> str:
    """Returns the name in `OPS` that `name` spells, whatever its case and punctuation.

    Raises:
        InputError: If it spells none.

    Example:
        >>> from jaxfront import cost
        >>> cost.op_name("AllToAll")
        'all_to_all'
    """
    if op := known_op(name):
        return op
    raise InputError(f"op is {name!r}, which is not a collective; give one of {', '.join(OPS)}.")


class Group(NamedTuple):
    """One operation on one arrangement of devices, which is what a curve describes."""

    op: str
    devices: int
    devices_per_node: int | None  # None leaves it open.

    @classmethod
    def checked(cls, op: object, devices: object, devices_per_node: object) -> "Group":
        """With `op` spelt as in `OPS`, and with at most `devices` to a node."""
        name = op_name(op)
        count = whole_number("devices", devices, minimum=1)
        if devices_per_node is None:
            return cls(name, count, None)
        return cls(name, count, min(count, whole_number("devices_per_node", devices_per_node, minimum=1)))

    def __str__(self) -> str:
        layout = "" if self.devices_per_node is None else f" ({self.devices_per_node} per node)"
        return f"{self.op} on {self.devices} devices{layout}"


def list_groups(groups: Iterable[Group]) -> str:
    """Names every group, in one line of a message."""
    layouts: dict[str, list[str]] = {}
    for op, devices, per_node in sorted(set(groups)):
        layouts.setdefault(op, []).append(f"{devices} ({per_node} per node)")
    return "; ".join(f"{op} on {', '.join(counts)} devices" for op, counts in layouts.items())


def unknown_nodes(cause: str) -> InputError:
    return InputError(f"{cause}; say how many of a group share a node with {spell('devices_per_node')}.")
