"""Adds up what one device does in a partitioned program, through its loops and conditionals."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfront.cost._plan.hlo._collectives import Layout, Transfer, transfers
from jaxfront.cost._plan.hlo._graph import Computation, Instruction, Module, nbytes
from jaxfront.cost._plan.hlo._kernels import Kernel, fuse, kernel
from jaxfront.cost._plan.hlo._memory import Analysed, body_nbytes, entry_nbytes
from jaxfront.cost._plan.hlo._values import Values, known_values, trip_count

_UNPRICED = ("send", "recv", "async-start", "infeed", "outfeed")


@dataclasses.dataclass
class Work:
    """What one device does in a computation.

    Attributes:
        kernels: How often each runs.
        transfers: Likewise, by the collective and by whether its count is known.
        custom_calls: Their names. The text shows only their operands and results.
        caveats: For the user.
        is_partial: Whether some work is missing.
        varies: Whether less may be done.
    """

    kernels: collections.Counter[Kernel] = dataclasses.field(default_factory=collections.Counter)
    transfers: collections.Counter[tuple[Transfer, bool]] = dataclasses.field(
        default_factory=collections.Counter
    )
    custom_calls: set[str] = dataclasses.field(default_factory=set)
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
        self.custom_calls |= other.custom_calls
        self.caveats += other.caveats
        self.is_partial |= other.is_partial or times is None
        self.varies |= other.varies


class Footprint(NamedTuple):
    """One device's memory."""

    argument_nbytes: int
    output_nbytes: int
    peak_nbytes: int


def device_work(
    module: Module, layout: Layout, seconds: Callable[[Work], float], *, least: bool = False
) -> tuple[Work, Footprint]:
    """The most that a device may do or, with `least`, the least. `seconds` ranks a conditional's branches."""
    walker = _Walker(layout, known_values(module.entry, layout.devices), seconds, least)
    work, entry = walker.walk(module.entry)
    parameters = [one for one in module.entry.instructions if one.opcode == "parameter"]
    sizes = {int(one.literal): nbytes(one.shape) for one in parameters}
    peak = sum(sizes.values()) + entry_nbytes(entry, [sizes[number] for number in module.donated])
    return work, Footprint(sum(sizes.values()), nbytes(module.entry.root.shape), peak)


@dataclasses.dataclass(frozen=True)
class _Walker:
    layout: Layout
    values: Values
    seconds: Callable[[Work], float]
    least: bool

    def walk(self, computation: Computation) -> tuple[Work, Analysed]:
        work = Work()
        fusion = fuse(computation)
        sent = transfers(computation, self.values, self.layout)
        inner_nbytes: dict[Instruction, int] = {}
        for one, reads in fusion.items():
            if one.bodies:
                parts, bodies = zip(*map(self.walk, one.bodies), strict=True)
                inner_nbytes[one] = max(body_nbytes(body, is_loop=one.opcode == "while") for body in bodies)
                if one.opcode == "while":
                    _add_loop(work, one.name, trip_count(one, self.values), *parts)
                else:
                    self._add_conditional(work, one.name, parts)
            elif one.opcode == "ragged-all-to-all" and one in sent:
                work.transfers[sent[one], True] += 0 if self.least else 1
                work.varies = True
                work.caveats.append(f"The bounds span {one.name} sending none and all of its operand.")
            elif one in sent:
                work.transfers[sent[one], True] += 1
            elif one.opcode in _UNPRICED:
                work.is_partial = True
                work.caveats.append(f"The time of {one.name} ({one.opcode}) is not known.")
            elif found := kernel(one, reads):
                work.kernels[found] += 1
                if one.opcode == "custom-call":
                    work.custom_calls.add(one.quoted("custom_call_target") or one.name)
        return work, Analysed(computation, fusion, sent, inner_nbytes)

    def _add_conditional(self, work: Work, name: str, branches: Sequence[Work]) -> None:
        choose = min if self.least else max
        work.add(choose(branches, key=self.seconds), 1)
        work.is_partial |= any(branch.is_partial for branch in branches)
        if len(set(map(self.seconds, branches))) > 1:
            work.varies = True
            work.caveats.append(f"The bounds span the fastest and the slowest branch of {name}.")


def _add_loop(work: Work, name: str, trips: int | None, test: Work, body: Work) -> None:
    work.add(test, None if trips is None else trips + 1)
    work.add(body, trips)
    if trips is None:
        work.caveats.append(
            f"The loop {name} has no fixed trip count, so the figures are those of one trip. For an upper "
            "bound, plan it as a scan."
        )
