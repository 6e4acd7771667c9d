"""Adds up what one device does in a partitioned program, through its loops and conditionals."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jaxfront.cost._plan.hlo._collectives import Layout, Transfer, transfers
from jaxfront.cost._plan.hlo._graph import Computation, Instruction, Module, nbytes
from jaxfront.cost._plan.hlo._kernels import Kernel, fuse, kernel
from jaxfront.cost._plan.hlo._memory import Schedulable, body_nbytes, entry_nbytes
from jaxfront.cost._plan.hlo._values import Values, known_values, trip_count

_UNPRICED = ("send", "recv", "async-start", "infeed", "outfeed")


@dataclasses.dataclass
class Work:
    """How often each kernel and collective runs.

    A collective's key also says whether that is known. `opaque` names the custom calls, of which the text
    shows only operands and results. `is_partial` says that some work is missing, and `varies` that less may
    be done.
    """

    kernels: collections.Counter[Kernel] = dataclasses.field(default_factory=collections.Counter)
    transfers: collections.Counter[tuple[Transfer, bool]] = dataclasses.field(
        default_factory=collections.Counter
    )
    opaque: set[str] = dataclasses.field(default_factory=set)
    caveats: list[str] = dataclasses.field(default_factory=list)
    is_partial: bool = False
    varies: bool = False

    def add(self, other: "Work", times: int | None) -> None:
        """Work that runs an unknown number of times counts once."""
        if times == 0:
            return
        for one, count in other.kernels.items():
            self.kernels[one] += count * (times or 1)
        for (transfer, known), count in other.transfers.items():
            self.transfers[transfer, known and times is not None] += count * (times or 1)
        self.opaque |= other.opaque
        self.caveats += other.caveats
        self.is_partial |= other.is_partial or times is None
        self.varies |= other.varies


class Footprint(NamedTuple):
    argument_nbytes: int
    output_nbytes: int
    peak_nbytes: int


def device_work(
    module: Module, layout: Layout, seconds: Callable[[Work], float], *, least: bool = False
) -> tuple[Work, Footprint]:
    """The most that a device may do or, with `least`, the least. `seconds` ranks a conditional's branches."""
    work, entry = _walk(module.entry, known_values(module.entry, layout.devices), layout, seconds, least)
    parameters = [one for one in module.entry.instructions if one.opcode == "parameter"]
    sizes = {int(one.literal): nbytes(one.shape) for one in parameters}
    peak = sum(sizes.values()) + entry_nbytes(entry, [sizes[number] for number in module.donated])
    return work, Footprint(sum(sizes.values()), nbytes(module.entry.root.shape), peak)


def _walk(
    computation: Computation, values: Values, layout: Layout, seconds: Callable[[Work], float], least: bool
) -> tuple[Work, Schedulable]:
    work, fusion, moved = Work(), fuse(computation), transfers(computation, values, layout)
    inner: dict[Instruction, int] = {}
    for one, reads in fusion.items():
        if one.bodies:
            walked = [_walk(body, values, layout, seconds, least) for body in one.bodies]
            parts, bodies = zip(*walked, strict=True)
            inner[one] = max(body_nbytes(body, is_loop=one.opcode == "while") for body in bodies)
            if one.opcode == "while":
                _add_loop(work, one.name, trip_count(one, values), *parts)
            else:
                work.add((min if least else max)(parts, key=seconds), 1)
                work.is_partial |= any(part.is_partial for part in parts)
                if len(set(map(seconds, parts))) > 1:
                    work.varies = True
                    work.caveats.append(f"The bounds span the fastest and the slowest branch of {one.name}.")
        elif one.opcode == "ragged-all-to-all" and one in moved:
            work.transfers[moved[one], True] += not least
            work.varies = True
            work.caveats.append(f"The bounds span {one.name} sending none and all of its operand.")
        elif one in moved:
            work.transfers[moved[one], True] += 1
        elif one.opcode in _UNPRICED:
            work.is_partial = True
            work.caveats.append(f"The time of {one.name} ({one.opcode}) is not known.")
        elif found := kernel(one, reads):
            work.kernels[found] += 1
            if one.opcode == "custom-call":
                work.opaque.add(one.quoted("custom_call_target") or one.name)
    return work, Schedulable(computation, fusion, moved, inner)


def _add_loop(work: Work, name: str, trips: int | None, test: Work, body: Work) -> None:
    work.add(test, None if trips is None else trips + 1)
    work.add(body, trips)
    if trips is None:
        work.caveats.append(
            f"The loop {name} has no fixed trip count, so the figures are those of one trip. For an upper "
            "bound, plan it as a scan."
        )
