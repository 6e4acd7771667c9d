"""Runs the points of a sweep, one after another and each in a process of its own."""

import contextlib
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._io.store._csv_output import write_csv
from jaxfront._io.store._lock import sole_writer
from jaxfront._run._job import AnyJob
from jaxfront._run._outcome import Results, scalars
from jaxfront._run._progress import say
from jaxfront._run.launch._local_processes import start_command
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Flags, Role
from jaxfront._run.sweep._index import TABLE, Index
from jaxfront._run.sweep._points import Point
from jaxfront._run.sweep._stamp import stamp

_INTERRUPTED = (128 + signal.SIGINT, -signal.SIGINT)


class Row(NamedTuple):
    """What became of a point. `flags` are the swept ones, and `exit_status` is None if nothing was run."""

    workdir: str
    flags: Flags
    state: Literal["new", "unfinished", "finished", "failed", "outdated"]
    exit_status: int | None
    results: Results | None


def sweep(
    job: AnyJob, points: Sequence[Point], order: Sequence[str], folder: Path, *, dry_run: bool
) -> list[Row]:
    """`order` is that of the flags in the workdirs' names. A `dry_run` writes nothing."""
    with contextlib.ExitStack() as stack:
        if not dry_run:
            stack.enter_context(sole_writer(folder))
            stack.enter_context(_exiting_on_sigterm())
        index = Index(folder, job)
        placed = index.place(points, order)
        statuses: dict[str, int] = {}
        if not dry_run:
            index.save()
            stack.callback(_write_table, index, placed, statuses)
            waiting = [
                name
                for name, point in placed.items()
                if job.has_unseen_input(point.options) or _row(index, name, point).results is None
            ]
            if len(waiting) < len(placed):
                say(f"Skipping {len(placed) - len(waiting):,} of {len(placed):,} points, which are finished")
            for number, name in enumerate(waiting, 1):
                say(f"[{number}/{len(waiting)}] {name}")
                statuses[name] = _run(index, name, placed[name])
        return [_row(index, name, point, statuses.get(name)) for name, point in placed.items()]


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Has `kill` end the running point too."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield


def _run(index: Index, name: str, point: Point) -> int:
    entry = index.entries[name]
    workdir = index.workdir(name)
    flags = _flags.stored(point.options)
    now = stamp(point.options)
    before = _written_at(workdir.results)
    if before is None:
        entry.flags = flags
        entry.stamp = None
        index.save()
    status = exit_status([*index.job.name.split(), *point.arguments, f"--workdir={workdir.path}"])
    if status in _INTERRUPTED:
        raise KeyboardInterrupt
    if status:
        say(
            f"{name} " + (f"failed with status {status}" if status > 0 else f"was killed by signal {-status}")
        )
    else:
        if before == _written_at(workdir.results):  # It gave stored results, which have the old tuning.
            flags |= {flag: entry.flags[flag] for flag in _flags.with_role(point.options, Role.TUNING)}
        entry.flags = flags
        entry.stamp = now
        index.save()
    return status


def exit_status(arguments: Sequence[str]) -> int:
    """A run survives a kill at any moment, so it gets one when the sweep ends early."""
    with start_command(arguments, stdout=subprocess.DEVNULL) as child:
        try:
            return child.wait()
        finally:
            child.kill()


def _written_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _row(index: Index, name: str, point: Point | None, status: int | None = None) -> Row:
    """Without a `point`, the workdir is an earlier sweep's."""
    entry = index.entries[name]
    workdir = index.workdir(name)
    results = None
    has_finished = not status and entry.stamp is not None
    if has_finished and (status == 0 or point is None or entry.stamp == stamp(point.options)):
        with contextlib.suppress(InputError):  # The command says what is wrong with them.
            results = workdir.stored_results()
    row = Row(str(workdir.path), {flag: entry.flags[flag] for flag in index.swept}, "new", status, results)
    if status or results is not None:
        return row._replace(state="failed" if status else "finished")
    return row._replace(state="unfinished") if workdir.environment.exists() else row


def _write_table(index: Index, placed: Mapping[str, Point], statuses: Mapping[str, int]) -> None:
    """Earlier sweeps' workdirs keep their rows, but not the results of an input that has changed since."""
    every = {name: _row(index, name, placed.get(name), statuses.get(name)) for name in index.entries}
    rows = {name: row for name, row in every.items() if name in placed or row.state != "new"}
    current = [name for name in placed if rows[name].state == "finished"]
    for name in index.outdated(current) - placed.keys():
        rows[name] = rows[name]._replace(state="outdated", results=None)
    unswept = index.unswept_differences(list(rows))
    _warn_if_incomparable(index, list(rows), unswept)
    lines = []
    for name, row in rows.items():
        flags = row.flags | {flag: index.flags_of(name)[flag] for flag in unswept}
        about = {"workdir": name, "state": row.state} | scalars(flags, "flags.")
        lines.append(about | scalars(row.results or {}) | about)
    columns = dict.fromkeys(column for line in lines for column in line)
    write_csv(index.folder / TABLE, {column: [line.get(column) for line in lines] for column in columns})


def _warn_if_incomparable(index: Index, names: Sequence[str], unswept: Sequence[str]) -> None:
    harmless = _flags.with_role(index.job.options, Role.TUNING)
    if len({index.checksum(name) for name in names}) == 1:
        harmless += _flags.with_role(index.job.options, Role.INPUT)
    if telling := [f"--{flag}" for flag in unswept if flag not in harmless]:
        say(
            f"Warning: the workdirs in {index.folder} also differ in {', '.join(telling)}, so their results "
            f"may not be comparable. {TABLE} has each one's value."
        )
