"""Reads what nccl-tests and rccl-tests print. Every pattern allows a launcher's prefix before it."""

import dataclasses
import re

from jaxfront._core._errors import InputError
from jaxfront._io._text import split_lines
from jaxfront._io.tabular._columns import shown
from jaxfront.cost._collectives._measurement import OTHER_OPS, known_op
from jaxfront.cost._collectives.readers._nccl_run import LAUNCH_TIMES, WRONG_VALUES, Rank, Row, Run

_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+n)\s+type\s.*time\s.*algbw\s+busbw.*", re.IGNORECASE)
_UNITS = re.compile(r"\(B\)\s+\(elements\).*?\((\w?s)\)", re.IGNORECASE)
_PROGRAM = re.compile(r"\b([a-z_]+)_perf(?:_mpi)?(?![\w./])")
_SETTINGS = re.compile(r"\bnThread\s+(\d+)\s+nGpus\s+(\d+)")
_RANK = re.compile(
    r"\bRank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s+(\d+)\s*(\[.*?\])?(.*)"
)
_ROW = re.compile(
    r"(?:^|(?<=[\s:>|#\]]))(\d+)\s+(\d+)\s+((?:u?int|b?float|half|double|char|fp?8|bf16)\w*)(.*)"
)
_FAILED = re.compile(r"Out of bounds values\s*:\s*[1-9]")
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


@dataclasses.dataclass
class _Table:
    run: Run
    columns: list[str]
    per_second: float


def is_nccl_log(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_HEADER, _SETTINGS)) or bool(
        re.search(r"^\s*\d+ +\d+ +(float|half) .* \d+\.\d\d +\d+\.\d\d ", text, re.MULTILINE)
    )


def logged_runs(text: str) -> list[Run]:
    """Every run in `text` that has rows or faults, with the first of its times, which is out of place."""
    tables: list[_Table] = []
    coming = Run()
    broken: tuple[int, re.Match[str]] | None = None  # A row whose times a log line has pushed further down.
    for number, whole in enumerate(split_lines(_COLOR.sub("", text)), 1):
        line = _LOG.sub(r"\1", whole) if "NCCL" in whole else whole
        header, start = _HEADER.search(line), _ROW.search(line)
        if broken and (header or start):
            _leave_out(tables[-1].run, *broken, is_last=bool(header))
            broken = None
        if header:
            tables.append(_table(coming, header[0], number))
            coming = Run()
        elif not tables:
            _add_preamble(coming, line)
        elif units := _UNITS.search(line):
            if units[1].lower() not in _SECONDS:
                raise InputError(f"line {number} gives times in {shown(units[1])}; convert them to us.")
            tables[-1].per_second = _SECONDS[units[1].lower()]
        elif start:
            if coming.local_devices or coming.ranks:
                raise InputError(
                    f"the run on line {number} has no `size count type ...` header; put it back."
                )
            if not _add_row(tables[-1], start, start[4]):
                broken = number, start
        elif broken and (rest := _REST_OF_ROW.match(line)):
            # The labels that the log line overwrote matter to no time.
            labels = ["?"] * (tables[-1].columns.index("time") - 3)
            if not _add_row(tables[-1], broken[1], " ".join([*labels, rest[1]])):
                _leave_out(tables[-1].run, *broken, is_last=False)
            broken = None
        elif _FAILED.search(line):
            tables[-1].run.faults.append(WRONG_VALUES)
        elif "test concluded" in line:
            if (program := _PROGRAM.search(line)) and not coming.local_devices:
                tables[-1].run.program = tables[-1].run.program or program[1]
            coming = Run()
        else:
            _add_preamble(coming, line)
    if broken:
        _leave_out(tables[-1].run, *broken, is_last=True)
    if not (runs := [table.run for table in tables if table.run.rows or table.run.faults]):
        raise InputError(
            "this nccl-tests output has no timed row under a `size count type ...` header; give the whole "
            "output of a run that got that far."
        )
    return runs


def _leave_out(run: Run, line: int, start: re.Match[str], *, is_last: bool) -> None:
    """A row's labels are printed before it is timed, so a run that was stopped ends with those alone."""
    if not is_last or re.search(r"\s\d+[.,]\d", start[4]):
        run.faults.append(f"has a row on line {line} with no readable time; correct or remove that line")


def _table(run: Run, header: str, line: int) -> _Table:
    run.place, columns = f"the table on line {line}", header.lower().split()
    if "cputime" in columns:
        run.faults.append(LAUNCH_TIMES)
        columns = ["time" if name == "cputime" else name for name in columns]
    if "time" not in columns:
        raise InputError(f"the header on line {line} has no column `time`; put it back.")
    # The first layout has no line of units.
    return _Table(run, columns, _SECONDS["ms" if columns[0] == "bytes" else "us"])


def _add_preamble(run: Run, line: str) -> None:
    if rank := _RANK.search(line):
        if int(rank[1]) in run.ranks:  # The run before ended without a table.
            run.ranks.clear()
        run.ranks[int(rank[1])] = Rank(
            int(rank[2] or 0), rank[3], int(rank[4]), rank[5] or "", rank[6].strip()
        )
    elif settings := _SETTINGS.search(line):
        run.local_devices = int(settings[1]) * int(settings[2])
        run.ranks, run.elided = {}, False
    elif program := _PROGRAM.search(line):
        if "test starting" in line:
            run.program = program[1]
        elif known_op(program[1]) or program[1] in OTHER_OPS:
            run.mentioned.add(program[1])
    elif run.ranks and _ELISION.search(line):
        run.elided = True


def _add_row(table: _Table, start: re.Match[str], rest: str) -> bool:
    """Adds the row if the cells in `rest`, which follow its type, hold a time and both bandwidths."""
    if not int(start[1]):
        table.run.rows.append(Row(0, 0, start[3], {}, 0.0, 0.0, 0.0))
        return True
    names, cells = table.columns[3 : table.columns.index("time")], rest.split()
    if names[:1] in (["redop"], ["op"]) and cells and re.match(r"[-\d]", cells[0]):
        cells.insert(0, "none")  # Older versions leave it blank.
    # The out-of-place columns come first, and have the names of the in-place ones.
    by_name = dict(reversed(list(zip(table.columns[3:], cells, strict=False))))
    figures = [by_name.get(name, "") for name in ("time", "algbw", "busbw")]
    if figures[1:] == ["N/A", "N/A"]:
        figures[1:] = "0", "0"
    if not all(re.fullmatch(_NUMBER, cell) for cell in figures):
        return False
    time, algbw, busbw = map(float, figures)
    if not time:
        return False
    if re.match("[1-9]", by_name.get("#wrong", "")):
        table.run.faults.append(WRONG_VALUES)
    labels = {name: by_name[name] for name in names}
    row = Row(int(start[1]), int(start[2]), start[3], labels, time / table.per_second, algbw, busbw)
    table.run.rows.append(row)
    return True
