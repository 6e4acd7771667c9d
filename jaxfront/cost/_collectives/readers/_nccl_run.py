"""A run of nccl-tests or rccl-tests, and which group of devices it timed.

A run may not name its operation, and may list only some of its ranks. But every row has two bandwidths, whose
ratio depends on the operation and the number of devices. So the rows can prove or refute what the rest says.
"""

import collections
import dataclasses
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront.cost._collectives._group import USUAL_DEVICES_PER_NODE, Group, known_op, unknown_nodes
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives.readers._source import SKIPPED_SIZE_0, Source, Stated, item_nbytes

# Repeats of one set-up differ by a few percent, and across nodes by more.
_MOST_SPREAD = 1.25
LAUNCH_TIMES = (
    "has cputime, the time to launch a collective and not to finish it; run the test again without -C"
)
WRONG_VALUES = "computed wrong values, so its times are of a faulty collective; remove it"


class Rank(NamedTuple):
    """One line of the list of ranks. `group` is its communicator, where the run splits them."""

    group: int
    host: str
    device: int
    bus: str
    kind: str


class Row(NamedTuple):
    """`nbytes` is the full buffer, since 2017. The bandwidths are in GB/s, and 0 if not given."""

    nbytes: int
    elements: int
    dtype: str
    labels: dict[str, str]
    seconds: float
    algbw: float
    busbw: float


@dataclasses.dataclass
class Run:
    """One table, with what the program says of it.

    Attributes:
        place: Where it is, for a message.
        program: The name that the run gives itself, without `_perf`.
        mentioned: The programs that the lines above it mention, as an echoed command or a build log does.
        local_devices: Those of one process.
        elided: Whether `ranks` is marked as cut short.
        faults: Why its times must not be used, each as the end of a sentence about the run.
    """

    place: str = "the run"
    program: str | None = None
    mentioned: set[str] = dataclasses.field(default_factory=set)
    local_devices: int | None = None
    ranks: dict[int, Rank] = dataclasses.field(default_factory=dict)
    elided: bool = False
    rows: list[Row] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)


def measurements_of(runs: list[Run], source: Source) -> list[Measurement]:
    """Those of all `runs`, which are one file's."""
    stated = source.stated
    for run in runs:
        if run.faults and not stated.as_written:
            raise InputError(f"{run.place} {run.faults[0]}.")
    runs = [run for run in runs if run.rows]
    programs = [_program(run, stated) for run in runs]
    _check_unnamed([run for run, program in zip(runs, programs, strict=True) if not program], stated)
    by_group: dict[Group, list[Run]] = {}
    for run, program in zip(runs, programs, strict=True):
        if op := known_op(program or stated.op):
            by_group.setdefault(_group(run, op, stated), []).append(run)
        else:
            source.notes.append(f"Skipped the run of {program}_perf, which is not an operation of the model.")
    return [one for group, repeats in by_group.items() for one in _measurements(group, repeats, source)]


def _measurements(group: Group, repeats: list[Run], source: Source) -> Iterator[Measurement]:
    """Runs whose times differ get origins of their own, which a fit keeps apart."""
    op, devices, per_node = group
    assert per_node is not None
    are_alike = all(_spread(repeats[0], run) <= _MOST_SPREAD for run in repeats[1:])
    for run in repeats:
        kinds = sorted({rank.kind for rank in run.ranks.values()} - {""})
        origin = source.origin(", ".join(kinds if are_alike else [run.place, *kinds]))
        for row in run.rows:
            if row.nbytes:
                yield Measurement(op, row.nbytes, devices, per_node, row.seconds, row.dtype, origin)
            else:
                source.notes.append(SKIPPED_SIZE_0)


def _program(run: Run, stated: Stated) -> str | None:
    """A mention names the run if it is the only one, unless the bandwidths favour what is stated."""
    if run.program or len(run.mentioned) != 1:
        return run.program
    (mention,) = run.mentioned
    op = known_op(mention)
    if op and stated.op and _devices(run, stated.op, stated) and not _devices(run, op, stated):
        return None
    return mention


def _check_unnamed(runs: list[Run], stated: Stated) -> None:
    """The stated operation names all of them, so they must not be of different ones."""
    if runs and stated.op is None:
        raise InputError(f"no line names the operation of {runs[0].place}; give it with {spell('op')}.")
    for run in runs[1:]:
        if _traits(run) != _traits(runs[0]):
            raise InputError(
                f"{runs[0].place} and {run.place} are of different operations and name neither; split the "
                "file, or put a line such as `# all_reduce_perf` above each."
            )


def _traits(run: Run) -> tuple[bool, bool, bool]:
    """Whether the operation reduces, whether it has a root, and whether `count` is of one device's share."""
    row = max(run.rows, key=lambda row: ("?" not in row.labels.values(), row.nbytes))
    reduces = row.labels.get("redop", row.labels.get("op", "none")) != "none"
    is_share = row.nbytes > row.elements * (item_nbytes(row.dtype) or row.nbytes)
    return reduces, row.labels.get("root", "-1") != "-1", is_share


def _group(run: Run, op: str, stated: Stated) -> Group:
    devices = _devices(run, op, stated)
    if stated.as_written and (count := devices or _listed_devices(run) or stated.devices):
        return Group.checked(op, count, _per_host_name(run, count, stated))
    if devices is None and (tried := stated.devices or _listed_devices(run)):
        raise InputError(
            f"the busbw and algbw of {run.place} are not those of {Group(op, tried, None)}; give the right "
            f"{spell('op')} and {spell('devices')}."
        )
    if devices is None:
        raise InputError(f"{run.place} has no full list of its ranks; count them with {spell('devices')}.")
    if devices == _listed_devices(run):
        return Group.checked(op, devices, _listed_per_node(run, stated))
    if stated.devices_per_node or devices == run.local_devices:
        return Group.checked(op, devices, stated.devices_per_node or devices)
    if devices > USUAL_DEVICES_PER_NODE or len({rank.host for rank in run.ranks.values()}) > 1:
        raise unknown_nodes(f"{run.place} has no full list of its ranks")
    return Group(op, devices, devices)


def _devices(run: Run, op: str, stated: Stated) -> int | None:
    """The count that the run lists, or proves, or else is stated, provided that its bandwidths allow it."""
    listed = _listed_devices(run)
    if listed and _bandwidths_allow(run, op, listed):
        return listed
    # A list with gaps may also lack its end, and the settings count only one process's devices.
    least = max(run.ranks) + 1 if run.ranks else run.local_devices
    if least and least > 1:
        with_another_process = least + (run.local_devices or 1)
        if _bandwidths_allow(run, op, least) and not _bandwidths_allow(run, op, with_another_process):
            return least
    if stated.devices and stated.devices > (listed or 0) and _bandwidths_allow(run, op, stated.devices):
        return stated.devices
    return None


def _listed_devices(run: Run) -> int | None:
    if not run.ranks or run.elided or len(run.ranks) != max(run.ranks) + 1:
        return None
    return sum(rank.group == run.ranks[0].group for rank in run.ranks.values())


def _listed_per_node(run: Run, stated: Stated) -> int:
    if (sizes := _node_sizes(run)) and len(set(sizes[1:])) <= 1:  # The last node may be part full.
        return sizes[-1]
    if stated.devices_per_node:
        return stated.devices_per_node
    raise unknown_nodes(f"the ranks of {run.place} do not show nodes of one size")


def _per_host_name(run: Run, devices: int, stated: Stated) -> int:
    """Takes each host name for one node, and a group that shows none for one node too."""
    hosts = collections.Counter(rank.host for rank in run.ranks.values() if rank.group == 0)
    if devices == _listed_devices(run):
        return max(hosts.values())
    if len(hosts) < 2 or devices == run.local_devices:
        return stated.devices_per_node or devices
    return stated.devices_per_node or max(rank.device for rank in run.ranks.values()) + 1


def _node_sizes(run: Run) -> list[int] | None:
    """How many of the first group each node has, from the fewest up. None if the ranks leave that open.

    Nodes in containers may share a host name, so a device that comes again is on another node. But a process
    that sees only its own devices numbers them from 0 too, and only their buses tell them apart.
    """
    seen: collections.Counter[tuple[str, int, str]] = collections.Counter()
    nodes: collections.Counter[tuple[str, int]] = collections.Counter()
    for rank in run.ranks.values():
        device = rank.host, rank.device, rank.bus
        nodes[rank.host, seen[device]] += rank.group == run.ranks[0].group
        seen[device] += 1
    sizes = sorted(size for size in nodes.values() if size)
    numbers = {(host, number) for host, number, _ in seen}
    if len(numbers) == len(run.ranks):  # No host has a number twice.
        return sizes
    if any(number for _, number in numbers):  # Nodes share a name, if each number has just one bus.
        return sizes if len(numbers) == len(seen) else None
    # Every process sees one device, as number 0.
    return sizes if len(seen) == len(run.ranks) and sizes[-1] <= USUAL_DEVICES_PER_NODE else None


def _bandwidths_allow(run: Run, op: str, devices: int) -> bool:
    """Whether busbw is algbw times the factor that nccl-tests defines for this group."""
    row = max(run.rows, key=lambda row: row.algbw)
    factor = (2 if op == "all_reduce" else 1) * (devices - 1) / devices
    if op in ("broadcast", "reduce", "send_recv"):
        factor = 1.0
    rounding = 0.02 + 2e-4 * row.algbw  # To two decimals, or to one from 1,000 on.
    if abs(row.busbw - row.algbw * factor) <= rounding:
        return True
    # Until mid-2020 these two had the factor in both columns, and `count` tells their devices.
    has_shares = row.nbytes == devices * row.elements * (item_nbytes(row.dtype) or 0)
    return op in ("all_gather", "reduce_scatter") and row.busbw == row.algbw and has_shares


def _spread(first: Run, second: Run) -> float:
    """By what factor two runs differ: at their largest common size, or typically if that is more."""
    times = {(row.dtype, row.nbytes): row.seconds for row in first.rows}
    rows = [row for row in second.rows if row.nbytes and (row.dtype, row.nbytes) in times]
    rows.sort(key=lambda row: row.nbytes)
    ratios = [row.seconds / times[row.dtype, row.nbytes] for row in rows] or [1.0]
    return max(max(ratio, 1 / ratio) for ratio in (ratios[-1], statistics.median(ratios)))
