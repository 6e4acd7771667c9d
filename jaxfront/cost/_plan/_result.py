"""What a plan says, and how it prints."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from jaxfront._core._printable import printable
from jaxfront._core._units import format_nbytes, format_seconds

_LISTED = 20
_FITS = {True: "", None: ", which may not fit", False: ", which DOES NOT FIT"}
_AT_PEAK = "             Both assume products at the peak. A real step is usually slower: set the efficiency."


class Bounds(NamedTuple):
    """None is a bound that cannot be known."""

    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective:
    """One collective of the step.

    Attributes:
        nbytes: the full buffer: an all-gather's result, or the operand of any other.
        devices: the size of one group, or of a `send_recv`'s ring or chain. All groups run at once.
        devices_per_node: how many of one group share a node.
        axes: the mesh axes along which a group runs.
        count: how often it runs in one step.
        count_known: False inside a loop with no fixed trip count, which counts once.
        seconds: the time of one run, with its `source` and, where the profile has one, its error band.
        name: JAX's name for the operation that it serves.
    """

    op: str
    nbytes: int
    dtype: str
    devices: int
    devices_per_node: int
    axes: tuple[str, ...]
    count: int
    count_known: bool
    seconds: float
    low: float | None
    high: float | None
    source: str
    name: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """The memory of one device.

    Attributes:
        argument_nbytes: its shards of the arguments. Exact.
        output_nbytes: its shards of the results, also those that take over a donated argument. Exact.
        peak_nbytes: the most that it holds at once, with arguments and results. An estimate, and for
            unrolled layers a low one.
        capacity_nbytes: the device's nominal size.
        fits: True if the peak is safely within that, and False if it is larger. None if the margin is thin,
            or a larger peak includes arrays in host memory.
    """

    argument_nbytes: int
    output_nbytes: int
    peak_nbytes: int
    capacity_nbytes: int
    fits: bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The cost of one call on a cluster. `print` it for a summary.

    Attributes:
        step_seconds: from full overlap of collectives and kernels (`low`) to none (`high`), and from the
            fastest branches to the slowest. `high` is None if some work cannot be timed, such as a loop of
            unknown length. The other times and counts are then lower bounds, and else those of `high`.
        mfu: from no overlap (`low`) to full overlap (`high`), where the time and `model_flops` are known.
        collectives: the costliest first.
        collective_seconds: their total, one after another.
        collective_seconds_by_source: its parts, such as "interpolated" and "analytical".
        roofline_seconds: the sum over kernels of the longer of each one's compute and memory time.
        compute_seconds: `flops` at the device's peaks, times `efficiency`.
        memory_seconds: `accessed_nbytes` at its memory's bandwidth.
        roofline_source: whether those peaks are "published", or were "given" as a `DeviceSpec`.
        flops: what one device multiplies, with recomputed and replicated work.
        accessed_nbytes: what one device's kernels read and write. An estimate.
        model_flops: the numerator of MFU, over all devices. None if it was not given and cannot be counted.
        peak_flops: the dense peak of one device, for the model's mix of types. None if it multiplies nothing.
        caveats: what is missing from these figures, or assumed in them, for this function.
    """

    device: str
    mesh: Mapping[str, int] = dataclasses.field(hash=False)
    devices: int
    devices_per_node: int
    step_seconds: Bounds
    mfu: Bounds
    memory: Memory
    collectives: tuple[Collective, ...]
    collective_seconds: float
    collective_seconds_by_source: Mapping[str, float] = dataclasses.field(hash=False)
    roofline_seconds: float
    compute_seconds: float
    memory_seconds: float
    roofline_source: Literal["published", "given"]
    efficiency: float
    flops: int
    accessed_nbytes: int
    model_flops: float | None
    peak_flops: float | None
    caveats: tuple[str, ...]

    def __str__(self) -> str:
        time, size, memory, step = format_seconds, format_nbytes, self.memory, self.step_seconds
        mesh = ", ".join(f"{axis}={length}" for axis, length in self.mesh.items())
        share = "" if self.efficiency == 1 else f", products at {self.efficiency:.0%} of them"
        sources = ", ".join(f"{time(s)} {name}" for name, s in self.collective_seconds_by_source.items())
        return "\n".join(
            printable(line)
            for line in [
                f"Cluster      {self.devices:,} x {self.device}, {self.devices_per_node} to a node; {mesh}",
                f"Step         {_span(step.low, step.high, time, 'at least')}",
                f"MFU          {_span(self.mfu.high, self.mfu.low, '{:.1%}'.format, 'at most')}",
                *([_AT_PEAK] if self.efficiency == 1 else []),
                f"Roofline     {time(self.roofline_seconds)} from {self.roofline_source} peaks{share}: "
                f"compute alone {time(self.compute_seconds)}, memory alone {time(self.memory_seconds)}",
                f"Collectives  {time(self.collective_seconds)}: {sources}"
                if sources
                else "Collectives  none",
                f"Memory       about {size(memory.peak_nbytes)} of {size(memory.capacity_nbytes)} a device"
                f"{_FITS[memory.fits]}; "
                f"arguments {size(memory.argument_nbytes)}, results {size(memory.output_nbytes)}",
                *(f"Caveat       {caveat}" for caveat in self.caveats),
                *_table(self.collectives),
            ]
        )


def _span(overlapped: float | None, serial: float | None, show: Callable[[float], str], bound: str) -> str:
    if overlapped is None:
        return "not known"
    if serial is None:
        return f"{bound} {show(overlapped)}; the other bound is not known"
    return f"{show(overlapped)} with full overlap, {show(serial)} with none"


def _table(collectives: tuple[Collective, ...]) -> list[str]:
    if not collectives:
        return []
    rows: list[tuple[str, ...]] = [
        ("op", "buffer", "type", "group", "per node", "axes", "count", "each", "source", "for")
    ]
    rows += map(_cells, collectives[:_LISTED])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(format, row, map("{}{}".format, "<><>><>><<", widths))).rstrip() for row in rows]
    if rest := collectives[_LISTED:]:
        seconds = sum(one.seconds * one.count for one in rest)
        lines.append(f"and {len(rest)} more, of {format_seconds(seconds)} in all")
    return ["", *lines]


def _cells(one: Collective) -> tuple[str, ...]:
    count = f"{one.count:,}{'' if one.count_known else ' x ?'}"
    name = one.name if len(one.name) <= 40 else "..." + one.name[-37:]
    group = str(one.devices), str(one.devices_per_node), ",".join(one.axes)
    return (
        one.op,
        format_nbytes(one.nbytes),
        one.dtype,
        *group,
        count,
        format_seconds(one.seconds),
        one.source,
        name,
    )
