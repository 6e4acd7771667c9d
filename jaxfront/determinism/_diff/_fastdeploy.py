"""Reads the two files of FastDeploy's deterministic logger, and makes our own logs comparable with them.

For each batch of logits, `fastdeploy/logger/deterministic_logger.py` appends a line of `tag`, `logits_md5`
and `probs_md5` (empty without probabilities) to one file, and a line of `sum`, `argmax`, `max` and `batch`
to the other. `json.dumps` writes them, so a number may be a bare NaN. Neither has a header or an end.

FastDeploy numbers nothing, so the nth batch of one log goes with the nth of the other. A batch's record has
no type, and its shape is its number of rows.
"""

import codecs
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront.determinism._diff._results import Basis
from jaxfront.determinism._diff._size import as_float32
from jaxfront.determinism._log._format import Md5Line, Record, parse_object, role, statistic
from jaxfront.determinism._log._reader import LogReader
from jaxfront.determinism._log._secret import Key

_MD5 = re.compile(r"[0-9a-fA-F]{32}")
_FIGURES = ("sum", "argmax", "max", "batch")


def fastdeploy_basis(start: bytes) -> Literal["md5", "figures"] | None:
    """Which of the two files begins with `start`, if either. Its first line may be torn."""
    data = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]
    fields = parse_object(data)
    if fields is None:
        return "md5" if data.startswith(b'{"tag"') else "figures" if data.startswith(b'{"sum"') else None
    return "md5" if "logits_md5" in fields else "figures" if fields.keys() >= set(_FIGURES) else None


class FastDeployReader:
    """Reads either file.

    Attributes:
        flaw: as in `LogReader`.
    """

    def __init__(self, file: BinaryIO, basis: Literal["md5", "figures"]) -> None:
        self.flaw: str | None = None
        self._file = file
        self._records_of = _md5_records if basis == "md5" else _figures_records

    def batches(self) -> Iterator[tuple[int, Record]]:
        """Each record after its batch's number from 0, which is its step. A damaged line uses one up."""
        step = 0
        for line_number, data in enumerate(self._file, start=1):
            text = data.removeprefix(codecs.BOM_UTF8).strip()
            if not text:
                continue
            records = self._records_of(parse_object(text) or {}, step)
            yield from ((step, record) for record in records)
            step += 1
            if records or self.flaw:
                continue
            if data.endswith(b"\n"):
                self.flaw = f"is damaged: line {line_number} cannot be read"
            else:
                self.flaw = f"is unfinished: its last line, {line_number}, is torn"


def comparable_batches(
    reader: LogReader, path: Path, basis: Basis, key: Key | None
) -> Iterator[tuple[int, Record]]:
    """The `md5` lines of one of our logs, as `FastDeployReader.batches` would give them.

    Within a step, a dict's sorted keys put "logits" before "probs", as FastDeploy does.
    """
    if reader.header is None:
        return
    number = -1
    for line in (line for _, line in reader.lines() if isinstance(line, Md5Line)):
        if role(line.tensor) == "logits":
            number += 1
        elif role(line.tensor) != "probs" or basis != "md5":
            continue
        if key and line.key == key.id:
            line.argmax = key.mask(line.md5, int(str(line.argmax), 16))
        yield number, _as_record(line, basis)
    if reader.checksum.records and number < 0:
        raise InputError(
            f"{path} holds no MD5 of logits to compare with FastDeploy's; write it with "
            "record(step, {'logits': logits}, md5=True)."
        )


def _as_record(line: Md5Line, basis: Basis) -> Record:
    return Record(
        step=line.step,
        tensor=line.tensor,
        digest=line.md5 if basis == "md5" else repr((line.batch, as_float32(line.sum), as_float32(line.max))),
        shape=None if line.batch is None else [line.batch],
        sum=line.sum,
        max=line.max,
        argmax=line.argmax,
        key=line.key,
    )


def _md5_records(fields: dict[str, Json], step: int) -> list[Record]:
    """Empty if the line is damaged."""
    md5s = {"logits": fields.get("logits_md5")}
    if probs := fields.get("probs_md5"):
        md5s["probs"] = probs
    if not all(isinstance(md5, str) and _MD5.fullmatch(md5) for md5 in md5s.values()):
        return []
    stage = None if fields.get("tag") is None else str(fields["tag"])
    return [Record(step, name, str(md5).lower(), stage) for name, md5 in md5s.items()]


def _figures_records(fields: dict[str, Json], step: int) -> list[Record]:
    """Empty if the line is damaged."""
    if not all(type(fields.get(name)) in (int, float) for name in _FIGURES):
        return []
    if fields["argmax"] % 1 or fields["batch"] % 1:
        return []
    total, peak = (
        x if type(x) is int or math.isfinite(x) else statistic(x) for x in (fields["sum"], fields["max"])
    )
    line = Md5Line(
        step, "logits", "", batch=int(fields["batch"]), sum=total, max=peak, argmax=int(fields["argmax"])
    )
    return [_as_record(line, "figures")]
