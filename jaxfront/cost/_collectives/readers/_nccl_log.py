"""Reads what nccl-tests and rccl-tests print.

Each run is a preamble, with the program's name, settings and ranks, and then a table. Of a row's two sets of
times the first is read, which is out of place. Every pattern allows a launcher's prefix before it.
"""

import dataclasses
import re
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._io._messages import shown
from jaxfront._io.files._text import split_lines
from jaxfront.cost._collectives._group import known_op
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives.readers._nccl_run import (
    LAUNCH_TIMES,
    WRONG_VALUES,
    Rank,
    Row,
    Run,
    measurements_of,
)
from jaxfront.cost._collectives.readers._source import OTHER_OPS, PrintedFormat, Source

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
_HEADLESS_ROW = re.compile(r"^\s*\d+ +\d+ +(float|half) .* \d+\.\d\d +\d+\.\d\d ", re.MULTILINE)
_FAILED = re.compile(r"Out of bounds values\s*:\s*[1-9]")
_COLOR = re.compile(r"\x1b\[[\d;]*m")
_ELISION = re.compile(r"(?<![\w.])(?:\.\.\.|…)")
# A row is printed in three pieces: its labels, and each set of times. A debug line can land after any of
# them, and then its host name touches the last cell. So of that word, the cell is kept if it is a type.
_DEBUG_LINE = re.compile(
    r"(?:(?<=\s)(bfloat16|float|half|double|u?int\d\d?)\S*?)?"
    r"(?:(?:\[\d{4}-[^\]]*\] )?\S*:\d+:\d+ \[\d+\] (?:\S+ )?)?NCCL (?:INFO|WARN|TRACE).*"
)
_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
# A launcher's prefix ends in a bracket, a colon or a date's letter, and never in a digit.
_REST_OF_ROW = re.compile(rf"^(?:.*[:>\]|Z])?\s+({_NUMBER}(?:\s+(?:N/A|{_NUMBER})){{2}}(?:\s.*)?)$")
_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "µs": 1e6, "μs": 1e6, "ns": 1e9}


@dataclasses.dataclass
class _Table:
    run: Run
    columns: list[str]
    units_per_second: float


class _RowStart(NamedTuple):
    """The cells that every layout's rows start with, and the `rest` of the line."""

    line: int
    nbytes: int
    elements: int
    dtype: str
    rest: str


def _is_log(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_HEADER, _SETTINGS, _HEADLESS_ROW))


def _read(text: str, source: Source) -> list[Measurement]:
    parser = _Parser()
    for number, line in enumerate(split_lines(_COLOR.sub("", text)), 1):
        parser.feed(_DEBUG_LINE.sub(r"\1", line) if "NCCL" in line else line, number)
    return measurements_of(parser.finish(), source)


class _Parser:
    """Takes a log's lines one by one."""

    def __init__(self) -> None:
        self._tables: list[_Table] = []
        self._next_run = Run()  # What the preamble has said so far of the table to come.
        self._unfinished: _RowStart | None = None  # A row whose times a debug line has pushed further down.

    def feed(self, line: str, number: int) -> None:
        if header := _HEADER.search(line):
            self._drop_unfinished(is_last=True)
            self._tables.append(_table(self._next_run, header[0], number))
            self._next_run = Run()
        elif self._tables:
            self._feed_after_header(self._tables[-1], line, number)
        else:
            _add_preamble(self._next_run, line)

    def finish(self) -> list[Run]:
        """Every run that has rows or faults."""
        self._drop_unfinished(is_last=True)
        runs = [table.run for table in self._tables if table.run.rows or table.run.faults]
        if not runs:
            raise InputError(
                "this nccl-tests output has no timed row under a `size count type ...` header; give the "
                "whole output of a run that got that far."
            )
        return runs

    def _feed_after_header(self, table: _Table, line: str, number: int) -> None:
        if row := _ROW.search(line):
            self._drop_unfinished(is_last=False)
        if units := _UNITS.search(line):
            if units[1].lower() not in _UNITS_PER_SECOND:
                raise InputError(f"line {number} gives times in {shown(units[1])}; convert them to us.")
            table.units_per_second = _UNITS_PER_SECOND[units[1].lower()]
        elif row:
            if self._next_run.local_devices or self._next_run.ranks:
                raise InputError(
                    f"the run on line {number} has no `size count type ...` header; put it back."
                )
            start = _RowStart(number, int(row[1]), int(row[2]), row[3], row[4])
            if not _add_row(table, start, start.rest.split()):
                self._unfinished = start
        elif self._unfinished and (rest := _REST_OF_ROW.match(line)):
            # The labels that the debug line overwrote matter to no time.
            labels = ["?"] * (table.columns.index("time") - 3)
            if _add_row(table, self._unfinished, labels + rest[1].split()):
                self._unfinished = None
            self._drop_unfinished(is_last=False)
        elif _FAILED.search(line):
            table.run.faults.append(WRONG_VALUES)
        elif "test concluded" in line:
            if (program := _PROGRAM.search(line)) and not self._next_run.local_devices:
                table.run.program = table.run.program or program[1]
            self._next_run = Run()
        else:
            _add_preamble(self._next_run, line)

    def _drop_unfinished(self, *, is_last: bool) -> None:
        """A row's labels are printed before it is timed, so a stopped run may end with those alone."""
        row, self._unfinished = self._unfinished, None
        if row and (not is_last or re.search(r"\s\d+[.,]\d", row.rest)):
            self._tables[-1].run.faults.append(
                f"has a row on line {row.line} with no readable time; correct or remove that line"
            )


def _table(run: Run, header: str, line: int) -> _Table:
    run.place = f"the table on line {line}"
    columns = header.lower().split()
    if "cputime" in columns:
        run.faults.append(LAUNCH_TIMES)
        columns = ["time" if name == "cputime" else name for name in columns]
    if "time" not in columns:
        raise InputError(f"the header on line {line} has no column `time`; put it back.")
    # The first layout has no line of units.
    return _Table(run, columns, _UNITS_PER_SECOND["ms" if columns[0] == "bytes" else "us"])


def _add_preamble(run: Run, line: str) -> None:
    if rank := _RANK.search(line):
        if int(rank[1]) in run.ranks:  # The run before ended without a table.
            run.ranks.clear()
        run.ranks[int(rank[1])] = Rank(
            group=int(rank[2] or 0),
            host=rank[3],
            device=int(rank[4]),
            bus=rank[5] or "",
            kind=rank[6].strip(),
        )
    elif settings := _SETTINGS.search(line):
        run.local_devices = int(settings[1]) * int(settings[2])
        run.ranks = {}
        run.elided = False
    elif program := _PROGRAM.search(line):
        if "test starting" in line:
            run.program = program[1]
        elif known_op(program[1]) or program[1] in OTHER_OPS:
            run.mentioned.add(program[1])
    elif run.ranks and _ELISION.search(line):
        run.elided = True


def _add_row(table: _Table, start: _RowStart, cells: list[str]) -> bool:
    """Adds the row if `cells`, which follow its type, hold a time and both bandwidths."""
    if not start.nbytes:
        table.run.rows.append(Row(0, 0, start.dtype, {}, 0.0, 0.0, 0.0))
        return True
    names = table.columns[3 : table.columns.index("time")]  # Of the labels, such as redop and root.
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
    seconds = time / table.units_per_second
    table.run.rows.append(Row(start.nbytes, start.elements, start.dtype, labels, seconds, algbw, busbw))
    return True


FORMAT = PrintedFormat(recognises=_is_log, read=_read)
