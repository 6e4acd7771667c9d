"""Reads the two files of FastDeploy's deterministic logger.

For each batch of logits, `fastdeploy/logger/deterministic_logger.py` appends a line of `tag`, `logits_md5`
and `probs_md5` (empty without probabilities) to one file, and a line of `sum`, `argmax`, `max` and `batch`
to the other. `json.dumps` writes them, so a figure may be a bare NaN. Neither has a header or an end.
"""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal

from jaxfront.determinism._log._format import Line, parse

_MD5 = re.compile(r"[0-9a-fA-F]{32}")
_FIGURES = ("sum", "argmax", "max", "batch")


def fastdeploy_basis(start: bytes) -> Literal["md5", "figures"] | None:
    """Which of the two files begins with `start`, if either. Its first line may be torn."""
    data = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]
    line = parse(data)
    if line is None:
        return "md5" if data.startswith(b'{"tag"') else "figures" if data.startswith(b'{"sum"') else None
    return "md5" if "logits_md5" in line else "figures" if line.keys() >= set(_FIGURES) else None


class FastDeployReader:
    """Yields what our own `md5` lines would say, with a line's number from 0 as its step.

    Attributes:
        flaw: as in `LogReader`.
    """

    def __init__(self, file: BinaryIO, basis: Literal["md5", "figures"]) -> None:
        self._file, self._convert = file, _md5s if basis == "md5" else _figures
        self.flaw: str | None = None

    def __iter__(self) -> Iterator[Line]:
        step = 0
        for number, data in enumerate(self._file, start=1):
            text = data.removeprefix(codecs.BOM_UTF8).strip()
            if not text:
                continue
            lines = self._convert(parse(text) or {}, step)
            yield from lines
            step += 1
            if lines or self.flaw:
                continue
            if data.endswith(b"\n"):
                self.flaw = f"is damaged: line {number} cannot be read"
            else:
                self.flaw = f"is unfinished: its last line, {number}, is torn"


def _md5s(line: Line, step: int) -> list[Line]:
    md5s = {"logits": line.get("logits_md5")}
    if probs := line.get("probs_md5"):
        md5s["probs"] = probs
    tag = line.get("tag")
    if not all(isinstance(md5, str) and _MD5.fullmatch(md5) for md5 in md5s.values()):
        return []
    stage = None if tag is None else str(tag)
    return [{"step": step, "stage": stage, "tensor": name, "md5": str(x).lower()} for name, x in md5s.items()]


def _figures(line: Line, step: int) -> list[Line]:
    if not all(type(line.get(name)) in (int, float) for name in _FIGURES):
        return []
    if line["argmax"] % 1 or line["batch"] % 1:
        return []
    counts = {name: int(line[name]) for name in ("argmax", "batch")}
    return [{"step": step, "tensor": "logits", "sum": line["sum"], "max": line["max"], **counts}]
