"""What a plan says, and how it prints."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from jaxfront._core._printable import printable
from jaxfront._core._units import format_nbytes, format_seconds

_LISTED = 20
_COLUMNS = ("op", "buffer", "type", "group", "per node", "axes", "count", "each", "source", "for")
_NUMBER_COLUMNS = ("buffer", "group", "per node", "count", "each")
_FITS = {True: "", None: ", which may not fit", False: ", which DOES NOT FIT"}
_AT_PEAK = "             Both assume products at the peak. A real step is usually slower: set the efficiency."


class Bounds(NamedTuple):
    """The range of a figure.

    Attributes:
        low: The least that it can be, or None if that cannot be known.
        high: Likewise the most.
    """

    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective:
    """One collective of a planned step.

    An all-reduce of which each member keeps a different equal part is one `reduce_scatter`. A permutation is
    a `send_recv` among the devices of its longest ring or chain. If the profile lacks that group, it takes
    the time of 2 devices, across nodes if any pair is.

    Attributes:
        op: One of `OPS`.
        nbytes: The full buffer: an all-gather's result, or the operand of any other.
        dtype: The type of its elements.
        devices: The size of one group. All groups run at once.
        devices_per_node: How many of one group share a node, in the group that spans most nodes.
        axes: The mesh axes along which a group runs.
        count: How often it runs in one step.
        count_known: False inside a loop with no fixed trip count, which counts once.
        seconds: The time of one run.
        low: The lower end of that time's error band, if the profile has one.
        high: Likewise its upper end.
        source: As in a `Prediction`.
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
    """The memory of one device in a planned step.

    Attributes:
        argument_nbytes: Its shards of the arguments that are used. Exact.
        output_nbytes: Its shards of the results, also those that take over a donated argument. Exact.
        peak_nbytes: The most that it holds at once, with arguments and results. An estimate, and for unrolled
            layers a low one. Scratch space, NCCL's buffers and prefetched weights are left out.
        capacity_nbytes: The device's nominal size.
        fits: True if the arguments and twice the rest of the peak are within the 75% of a GPU that JAX takes
            by default. False if the peak exceeds the nominal size. None between the two, and where too large
            a peak includes arrays in host memory.
    """

    argument_nbytes: int
    output_nbytes: int
    peak_nbytes: int
    capacity_nbytes: int
    fits: bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The cost of one call on a cluster. `print` it for a summary.

    A figure that cannot be known is None, and `caveats` says why:

    - A loop of unknown length, or arrays in host memory, leave no `step_seconds.high` and `mfu.low`. The
      other times and counts are then lower bounds, for one trip of the loop.
    - Operations that `count_flops` leaves `uncounted` do the same, and without `model_flops` leave no
      `mfu.high` either.
    - Branches that differ in FLOPs leave neither bound on `mfu` without `model_flops`.

    Attributes:
        device: The kind of device.
        mesh: Each axis's size.
        devices: Their product.
        devices_per_node: How many devices share a node.
        step_seconds: From full overlap of collectives and kernels (`low`) to none (`high`). `low` takes each
            conditional's fastest branch, and `high` and the other figures its slowest.
        mfu: From no overlap (`low`) to full overlap (`high`).
        memory: What one device holds.
        collectives: The costliest first.
        collective_seconds: Their total, one after another.
        collective_seconds_by_source: Its parts, such as "interpolated" and "analytical".
        roofline_seconds: The sum over kernels of the longer of each one's compute and memory time.
        compute_seconds: `flops` at `efficiency` times the device's peaks.
        memory_seconds: `accessed_nbytes` at its memory's bandwidth.
        roofline_source: Whether those peaks are "published", or were "given" as a `DeviceSpec`.
        efficiency: The share of the peak that products are taken to reach.
        flops: What one device multiplies, with recomputed and replicated work.
        accessed_nbytes: What one device's kernels read and write. An estimate.
        model_flops: The numerator of MFU, over all devices. None if it was not given and cannot be counted.
        peak_flops: The dense peak of one device, for the model's mix of types. None if it multiplies nothing.
        caveats: What is missing from these figures or assumed in them, and which products devices repeat for
            lack of sharding.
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
        return "\n".join(map(printable, [*_summary(self), *_table(self.collectives)]))


def _summary(plan: Plan) -> Iterator[str]:
    mesh = ", ".join(f"{axis}={size}" for axis, size in plan.mesh.items())
    yield f"Cluster      {plan.devices:,} x {plan.device}, {plan.devices_per_node} to a node; {mesh}"
    yield f"Step         {_span(plan.step_seconds.low, plan.step_seconds.high, format_seconds, 'at least')}"
    yield f"MFU          {_span(plan.mfu.high, plan.mfu.low, '{:.1%}'.format, 'at most')}"
    if plan.efficiency == 1:
        yield _AT_PEAK
    share = "" if plan.efficiency == 1 else f", products at {plan.efficiency:.0%} of them"
    yield (
        f"Roofline     {format_seconds(plan.roofline_seconds)} from {plan.roofline_source} peaks{share}: "
        f"compute alone {format_seconds(plan.compute_seconds)}, "
        f"memory alone {format_seconds(plan.memory_seconds)}"
    )
    if by_source := plan.collective_seconds_by_source:
        parts = ", ".join(f"{format_seconds(seconds)} {source}" for source, seconds in by_source.items())
        yield f"Collectives  {format_seconds(plan.collective_seconds)}: {parts}"
    else:
        yield "Collectives  none"
    memory = plan.memory
    yield (
        f"Memory       about {format_nbytes(memory.peak_nbytes)} of {format_nbytes(memory.capacity_nbytes)} "
        f"a device{_FITS[memory.fits]}; arguments {format_nbytes(memory.argument_nbytes)}, "
        f"results {format_nbytes(memory.output_nbytes)}"
    )
    for caveat in plan.caveats:
        yield f"Caveat       {caveat}"


def _span(overlapped: float | None, serial: float | None, show: Callable[[float], str], bound: str) -> str:
    if overlapped is None:
        return "not known"
    if serial is None:
        return f"{bound} {show(overlapped)}; the other bound is not known"
    return f"{show(overlapped)} with full overlap, {show(serial)} with none"


def _table(collectives: tuple[Collective, ...]) -> list[str]:
    if not collectives:
        return []
    rows = [_COLUMNS, *map(_cells, collectives[:_LISTED])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [
        f">{width}" if title in _NUMBER_COLUMNS else f"<{width}"
        for title, width in zip(_COLUMNS, widths, strict=True)
    ]
    lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
    if rest := collectives[_LISTED:]:
        seconds = sum(one.seconds * one.count for one in rest)
        lines.append(f"and {len(rest)} more, of {format_seconds(seconds)} in all")
    return ["", *lines]


def _cells(one: Collective) -> tuple[str, ...]:
    return (
        one.op,
        format_nbytes(one.nbytes),
        one.dtype,
        str(one.devices),
        str(one.devices_per_node),
        ",".join(one.axes),
        f"{one.count:,}{'' if one.count_known else ' x ?'}",
        format_seconds(one.seconds),
        one.source,
        one.name if len(one.name) <= 40 else "..." + one.name[-37:],
    )
