"""Reads what nccl-tests and rccl-tests print. Every pattern allows a launcher's prefix before it."""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

from jaxfront._errors import InputError
from jaxfront._io._text import split_lines
from jaxfront._io.tabular._columns import shown
from jaxfront.cost._collectives._measurement import (
    SKIPPED_SIZE_0,
    Group,
    Measurement,
    Stated,
    item_nbytes,
    known_op,
)

_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+n)\s+type\s.*time\s.*algbw\s+busbw.*", re.IGNORECASE)
_UNITS = re.compile(r"\(B\)\s+\(elements\).*?\((\w?s)\)", re.IGNORECASE)
_PROGRAM = re.compile(r"\b([a-z_]+)_perf(?:_mpi)?(?![\w./])")
_SETTINGS = re.compile(r"\bnThread\s+(\d+)\s+nGpus\s+(\d+)")
_RANK = re.compile(
    r"\bRank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s+(\d+)\s*(?:\[.*?\])?(.*)"
)
_ROW = re.compile(
    r"(?:^|(?<=[\s:>|#\]]))(\d+)\s+(\d+)\s+((?:u?int|b?float|half|double|char|fp?8|bf16)\w*)(.*)"
)
_COLOR = re.compile(r"\x1b\[[\d;]*m")
_ELISION = re.compile(r"(?<![\w.])(?:\.\.\.|…)")
# A row is printed in three pieces: its labels, and each set of times. A log line can land after any of them,
# and then its host name touches the last cell. So of that word, the cell is kept if it is a type.
_LOG = re.compile(
    r"(?:(?<=\s)(bfloat16|float|half|double|u?int\d\d?)\S*?)?"
    r"(?:(?:\[\d{4}-[^\]]*\] )?\S*:\d+:\d+ \[\d+\] (?:\S+ )?)?NCCL (?:INFO|WARN|TRACE).*"
)
_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
# A launcher's prefix ends in a bracket, a colon or a date's letter, and never in a digit.
_REST_OF_ROW = re.compile(rf"^(?:.*[:>\]|Z])?\s+({_NUMBER}(?:\s+(?:N/A|{_NUMBER})){{2}}(?:\s.*)?)$")
_SECONDS = {"s": 1.0, "ms": 1e3, "us": 1e6, "µs": 1e6, "μs": 1e6, "ns": 1e9}
_MOST_SPREAD = 1.5


class _Rank(NamedTuple):
    group: str
    host: str
    device: int
    kind: str


class _Row(NamedTuple):
    nbytes: int
    elements: int
    dtype: str
    labels: dict[str, str]
    seconds: float
    algbw: float
    busbw: float


@dataclasses.dataclass
class _Run:
    """One table, with what was printed above it. `line` is that of its header.

    `program` is `announced` by the run itself, or else is just the last that a line above mentions.
    """

    program: str | None = None
    announced: bool = False
    local_devices: int | None = None
    ranks: dict[int, _Rank] = dataclasses.field(default_factory=dict)
    elided: bool = False
    line: int = 0
    columns: list[str] = dataclasses.field(default_factory=list)
    per_second: float = _SECONDS["us"]
    rows: list[_Row] = dataclasses.field(default_factory=list)


def is_nccl_tests(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_HEADER, _SETTINGS)) or bool(
        re.search(r"^\s*\d+ +\d+ +(float|half) .* \d+\.\d\d +\d+\.\d\d ", text, re.MULTILINE)
    )


def read_nccl_tests(text: str, name: str, stated: Stated, notes: list[str]) -> list[Measurement]:
    """The out-of-place times of every run in `text`."""
    runs = _runs(text, notes)
    if not runs:
        raise InputError(
            "this nccl-tests output has no timed row under a `size count type ...` header; give the whole "
            "output of a run that got that far."
        )
    for run in runs:
        _drop_contradicted(run, stated)
    _check_unnamed([run for run in runs if not run.program], stated, notes)
    measurements, one_size = [], len({run.local_devices for run in runs}) == 1
    first_runs: dict[Group, _Run] = {}
    for run in runs:
        if not (op := known_op(run.program or stated.op)):
            notes.append(f"Skipped the run of {run.program}_perf, which is not an operation of the model.")
            continue
        devices, per_node = _layout(run, op, stated, one_size, notes)
        if not _bus_factor_fits(run, op, devices):
            notes.append(
                f"The table on line {run.line} was read as {Group(op, devices, None)}, but its busbw and "
                "algbw do not fit that; check op= and devices=."
            )
        _check_repeat(first_runs.setdefault(Group(op, devices, per_node), run), run, notes)
        kinds = ", ".join(sorted({rank.kind for rank in run.ranks.values()} - {""}))
        origin = f"{name} ({kinds})" if kinds else name
        measurements += [
            Measurement(op, row.nbytes, devices, per_node, row.seconds, row.dtype, origin) for row in run.rows
        ]
    return measurements


def _runs(text: str, notes: list[str]) -> list[_Run]:
    runs: list[_Run] = []
    coming, unfinished, lost = _Run(), None, []
    for number, whole in enumerate(split_lines(_COLOR.sub("", text)), 1):
        line = _LOG.sub(r"\1", whole) if "NCCL" in whole else whole
        if header := _HEADER.search(line):
            coming.line, coming.columns = number, header[0].lower().replace("cputime", "time").split()
            if coming.columns[0] == "bytes":  # The first layout has no line of units.
                coming.per_second = _SECONDS["ms"]
            runs.append(coming)
            coming, unfinished = _Run(), None
        elif runs and (units := _UNITS.search(line)):
            if units[1].lower() not in _SECONDS:
                raise InputError(f"line {number} gives times in {shown(units[1])}; convert them to us.")
            runs[-1].per_second = _SECONDS[units[1].lower()]
        elif runs and (start := _ROW.search(line)):
            if coming.local_devices or coming.ranks:
                raise InputError(
                    f"the run on line {number} has no `size count type ...` header; put it back."
                )
            unfinished = None
            if not int(start[1]):
                notes.append(SKIPPED_SIZE_0)
            elif not _add_row(runs[-1], start, start[4], notes):
                unfinished = start
                lost.append(number)
        elif unfinished and (rest := _REST_OF_ROW.match(line)):
            # The labels that the log line overwrote matter to no time.
            labels = ["?"] * (runs[-1].columns.index("time") - 3)
            if _add_row(runs[-1], unfinished, " ".join([*labels, rest[1]]), notes):
                lost.pop()
            unfinished = None
        elif "test concluded" in line:
            program = _PROGRAM.search(line)
            if program and runs and not (runs[-1].announced or coming.local_devices):
                runs[-1].program, runs[-1].announced = program[1], True
            coming = _Run()
        else:
            _add_preamble(coming, line)
    if lost:
        notes.append(f"Skipped {len(lost)} row(s) with no readable time, the first on line {lost[0]}.")
    return [run for run in runs if run.rows]


def _add_preamble(run: _Run, line: str) -> None:
    if rank := _RANK.search(line):
        if int(rank[1]) in run.ranks:  # The run before ended without a table.
            run.ranks.clear()
        run.ranks[int(rank[1])] = _Rank(rank[2] or "0", rank[3], int(rank[4]), rank[5].strip())
    elif settings := _SETTINGS.search(line):
        run.local_devices, run.ranks, run.elided = int(settings[1]) * int(settings[2]), {}, False
    elif (program := _PROGRAM.search(line)) and (known_op(program[1]) or _is_other_test(program[1], line)):
        run.program, run.announced = program[1], "test starting" in line
    elif run.ranks and _ELISION.search(line):
        run.elided = True


def _is_other_test(program: str, line: str) -> bool:
    return "test starting" in line or program in ("gather", "scatter", "hypercube", "alltoallv")


def _add_row(run: _Run, start: re.Match[str], rest: str, notes: list[str]) -> bool:
    """Adds the row if the cells in `rest`, which follow its type, hold a time and both bandwidths."""
    names, cells = run.columns[3 : run.columns.index("time")], rest.split()
    if names[:1] in (["redop"], ["op"]) and cells and re.match(r"[-\d]", cells[0]):
        cells.insert(0, "none")  # Older versions leave it blank.
    # The out-of-place columns come first, and have the names of the in-place ones.
    by_name = dict(reversed(list(zip(run.columns[3:], cells, strict=False))))
    time, algbw, busbw = (by_name.get(name, "") for name in ("time", "algbw", "busbw"))
    rates = [0.0, 0.0] if algbw == busbw == "N/A" else [_number(algbw), _number(busbw)]
    if not (0 < _number(time) < math.inf and math.isfinite(sum(rates))):
        return False
    wrong = f"The run on line {run.line} computed wrong values, so its times may mean little."
    if _number(by_name.get("#wrong", "")) > 0:
        notes.append(wrong)
    labels = {name: by_name[name] for name in names}
    run.rows.append(
        _Row(int(start[1]), int(start[2]), start[3], labels, float(time) / run.per_second, *rates)
    )
    return True


def _number(cell: str) -> float:
    return float(cell) if re.fullmatch(_NUMBER, cell) else math.nan


def _drop_contradicted(run: _Run, stated: Stated) -> None:
    """Forgets what the lines above suggest, where the bandwidths rule it out and allow what is stated.

    A build log or a script may mention another program, and a list of ranks may be cut with no mark.
    """
    listed, mentioned = len(run.ranks), known_op(run.program)
    counts = [count for count in (listed, stated.devices) if count]

    def fits(op: str) -> list[bool]:
        return [_bus_factor_fits(run, op, count) for count in counts]

    if mentioned and stated.op and not run.announced and any(fits(stated.op)) and not any(fits(mentioned)):
        run.program = None
    op = known_op(run.program or stated.op)
    if op and fits(op) == [False, True] and counts[0] < counts[1]:
        run.elided = True


def _check_repeat(first: _Run, run: _Run, notes: list[str]) -> None:
    """A file often compares two settings, whose median is the time of neither."""
    times = [{row.nbytes: row.seconds for row in one.rows} for one in (first, run)]
    if shared := times[0].keys() & times[1].keys():
        low, high = sorted(one[max(shared)] for one in times)
        if high > _MOST_SPREAD * low:
            notes.append(
                f"The tables on lines {first.line} and {run.line} are of one curve, but differ "
                f"{high / low:.1f}x at {max(shared)} bytes. A fit merges them; if their settings differ, "
                "split the file."
            )


def _check_unnamed(runs: list[_Run], stated: Stated, notes: list[str]) -> None:
    """`op=` names every run that does not name itself, so those must not be of different operations."""
    if not runs:
        return
    if stated.op is None:
        raise InputError(
            f"no line names the operation of the table on line {runs[0].line}; give it with op= or --op."
        )
    for run in runs[1:]:
        if _traits(run) != _traits(runs[0]):
            raise InputError(
                f"the tables on lines {runs[0].line} and {run.line} are of different operations and name "
                "neither; split the file, or put a line such as `# all_reduce_perf` above each."
            )
    if len(runs) > 1:
        notes.append(f"Read all {len(runs)} runs that name no operation as {stated.op}.")


def _traits(run: _Run) -> tuple[bool, bool, bool]:
    """Whether the operation reduces, whether it has a root, and whether `count` is of one device's share."""
    row = max(run.rows, key=lambda row: ("?" not in row.labels.values(), row.nbytes))
    reduces = row.labels.get("redop", row.labels.get("op", "none")) != "none"
    is_share = row.nbytes > row.elements * (item_nbytes(row.dtype) or row.nbytes)
    return reduces, row.labels.get("root", "-1") != "-1", is_share


def _layout(run: _Run, op: str, stated: Stated, one_size: bool, notes: list[str]) -> tuple[int, int]:
    """The group's devices, and how many of them share a node.

    Unless the file's runs are all of `one_size`, a stated count cannot overrule what a run proves.
    """
    if run.ranks and len(run.ranks) == max(run.ranks) + 1 and not run.elided:
        hosts = collections.Counter(r.host for r in run.ranks.values() if r.group == run.ranks[0].group)
        return hosts.total(), max(hosts.values())
    # The settings count one process's devices, and a list with gaps may also lack its end.
    likely = max(run.ranks) + 1 if run.ranks else run.local_devices
    proved = likely if likely and likely > 1 and _bus_factor_fits(run, op, likely, prove=True) else None
    devices = (stated.devices or proved) if one_size else (proved or stated.devices)
    if devices is None:
        raise InputError(
            f"the table on line {run.line} has no full list of `Rank` lines above it; give the number of "
            "devices with devices= or --devices, and devices_per_node too if they span nodes."
        )
    if stated.devices_per_node or devices == run.local_devices:
        return devices, stated.devices_per_node or devices
    several_hosts = len({rank.host for rank in run.ranks.values()}) > 1
    per_node = max(rank.device for rank in run.ranks.values()) + 1 if several_hosts else devices
    notes.append(
        f"Took {per_node} of the {devices} devices to share a node, as no full list of `Rank` lines says; "
        "devices_per_node= or --devices_per_node sets it."
    )
    return devices, per_node


def _bus_factor(op: str, devices: int) -> float:
    """busbw over algbw, as nccl-tests defines them."""
    if op in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if op == "all_reduce" else 1) * (devices - 1) / devices


def _bus_factor_fits(run: _Run, op: str, devices: int, *, prove: bool = False) -> bool:
    """Whether the bandwidths allow this group. To `prove` it, they must also rule out one twice as large."""
    row = max(run.rows, key=lambda row: row.algbw)

    def fits(count: int) -> bool:
        # Both are rounded to two decimals, or to one from 1,000 on.
        return abs(row.busbw - row.algbw * _bus_factor(op, count)) <= 0.02 + 2e-4 * row.algbw

    return fits(devices) and not (prove and fits(2 * devices))
