"""Compares two fingerprint logs."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxfront._errors import InputError
from jaxfront.determinism._format import Line, LogReader, is_record

_LOGS = ("the first log", "the second log")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """Where two logs part, and a one-line `reason`. The rest is None where no one record is at fault."""

    step: int | None = None
    stage: str | None = None
    tensor: str | None = None
    request: str | int | None = None
    position: int | None = None
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `diff`.

    Attributes:
        identical: whether both logs are finished and sound, hold records, and agree in every digest.
        first: the first difference; None exactly if they are identical.
        records: how many pairs of records were compared.
        environment: the two values of each fact that differs between the runs' environments.
    """

    identical: bool
    first: Difference | None
    records: int
    environment: dict[str, tuple[Any, Any]]


class _Record(NamedTuple):
    """A record in little memory, since a whole log may have to wait for its partners."""

    step: int
    number: int
    stage: str | None
    tensor: str
    request: str | int | None
    position: int | None
    digest: str
    layout: str
    sum: Any
    max: Any
    argmax: Any

    def key(self) -> tuple[Any, ...]:
        """A request's step and stage depend on how it was batched, so they do not identify its records."""
        if self.request is None:
            return self.tensor, None, self.step, self.stage
        return self.tensor, self.request, self.position


class _Finding(NamedTuple):
    record: _Record
    partner: _Record | None
    side: int

    def rank(self) -> tuple[bool, int, int]:
        """A request that diverges often ends elsewhere, so its missing records are effects, not causes."""
        return self.partner is None and self.record.request is not None, self.record.step, self.record.number


def diff(path_a: str | os.PathLike[str], path_b: str | os.PathLike[str]) -> Comparison:
    """Compares two logs that a `Recorder` wrote, by their digests alone.

    Records of whole tensors are paired by step, stage and name. Those of requests are paired by request,
    position and name, so that runs that were batched differently compare. Repeats are paired in order.

    Raises:
        InputError: if a file is missing, is not a log, or has a newer format. A log that is empty, shorter,
            unfinished, torn or edited is a difference instead.
    """
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(_read(Path(path))) for path in (path_a, path_b)]
        environments: tuple[list[Line], list[Line]] = ([], [])
        compared, finding = _pair_up(*map(_records, readers, environments))
    flaws = [
        f"{log} {reader.flaw or 'is empty: it holds no records'}"
        for log, reader in zip(_LOGS, readers, strict=True)
        if reader.flaw or not reader.tally.records
    ]
    first = _explain(finding, [reader.tally.records for reader in readers], flaws)
    return Comparison(
        identical=first is None, first=first, records=compared, environment=_changes(*environments)
    )


@contextlib.contextmanager
def _read(path: Path) -> Iterator[LogReader]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); give the path of a log.") from error
    with file:
        yield LogReader(file, path)


def _records(reader: LogReader, environments: list[Line]) -> Iterator[_Record]:
    """Yields the records of a log, and adds each environment that it ran in to `environments`."""
    if reader.header is None:
        return
    environments.append(reader.header["environment"])
    for number, line in enumerate(reader):
        if is_record(line):
            get = line.get
            place = get("stage"), line["tensor"], get("request"), get("position")
            figures = f"{get('dtype')}{get('shape')}", get("sum"), get("max"), get("argmax")
            yield _Record(line["step"], number, *place, line["digest"], *figures)
        elif line["kind"] == "environment":
            environments.append(line["environment"])


def _pair_up(*logs: Iterator[_Record]) -> tuple[int, _Finding | None]:
    """Reads both logs in step, holding only the records whose partners have not come yet."""
    waiting: list[dict[tuple[Any, ...], list[_Record]]] = [{}, {}]
    compared = 0
    mismatches: list[_Finding] = []
    for pair in itertools.zip_longest(*logs):
        for side, record in enumerate(pair):
            if record is None:
                continue
            key = record.key()
            partners = waiting[1 - side].get(key)
            if partners is None:
                waiting[side].setdefault(key, []).append(record)
                continue
            partner = partners.pop(0)
            if not partners:
                del waiting[1 - side][key]
            compared += 1
            if record.digest != partner.digest:
                finding = _Finding(partner, record, 0) if side else _Finding(record, partner, 0)
                mismatches = [min([*mismatches, finding], key=_Finding.rank)]
    unpaired = (_Finding(records[0], None, side) for side in (0, 1) for records in waiting[side].values())
    return compared, min(itertools.chain(mismatches, unpaired), key=_Finding.rank, default=None)


def _explain(finding: _Finding | None, counts: list[int], flaws: list[str]) -> Difference | None:
    if finding is None:
        return Difference(reason="; ".join(flaws)) if flaws else None
    record, partner, side = finding
    subject = repr(record.tensor)
    if record.request is not None:
        subject += f" of request {record.request!r}"
    if record.position is not None:
        subject += f" at position {record.position}"
    if partner is None:
        shorter = ", which is shorter" if counts[1 - side] < counts[side] else ""
        reason = f"{subject} at step {record.step} is missing from {_LOGS[1 - side]}{shorter}"
    else:
        reason = f"{subject} differs at step {record.step}: {_size(record, partner)}"
    return Difference(
        step=record.step,
        stage=record.stage,
        tensor=record.tensor,
        request=record.request,
        position=record.position,
        reason="; ".join([reason, *flaws]),
    )


def _size(a: _Record, b: _Record) -> str:
    """The most telling of the ways in which two records differ."""
    if a.layout != b.layout:
        return f"{a.layout} against {b.layout}"
    name = next((name for name in ("argmax", "max", "sum") if getattr(a, name) != getattr(b, name)), "digest")
    return f"{name} {getattr(a, name)} against {getattr(b, name)}"


def _changes(first: list[Line], second: list[Line]) -> dict[str, tuple[Any, Any]]:
    """What differs at the start of the two runs, or after either was resumed elsewhere."""
    changes: dict[str, tuple[Any, Any]] = {}
    if first and second:
        for turn in range(max(len(first), len(second))):
            a, b = first[: turn + 1][-1], second[: turn + 1][-1]
            for name in a | b:
                if a.get(name) != b.get(name):
                    changes.setdefault(name, (a.get(name), b.get(name)))
    return changes
