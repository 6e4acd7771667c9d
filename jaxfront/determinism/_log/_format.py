"""The lines of a fingerprint log, as docs/formats.md defines them, and the one reader of them."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from jaxfront._core._errors import InputError

_FORMAT = "jaxfront.determinism"
# Version 1 has no keyed fields.
_VERSION = 2

Line: TypeAlias = dict[str, Any]

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_DECODE = json.JSONDecoder().raw_decode
_TEXT, _ID, _PLACE = (str, type(None)), (str, int, type(None)), (int, type(None))
# A key's id, and the record's turn unless that is 0.
KEY_PATTERN = r"[0-9a-f]{8}(?:/[0-9]{1,18})?"
_HEADER_START = f'{{"format":"{_FORMAT}"'.encode()
# Keeps a large file that is not a log from being read whole in search of a newline.
_MAX_HEADER_NBYTES = 2**20


def to_json(value: Any) -> str:
    """A value as the log spells it."""
    return str(value) if type(value) is int else _ENCODER.encode(value)


def encode(line: Line) -> bytes:
    """One line of the log."""
    return to_json(line).encode() + b"\n"


def figure(value: float) -> float | str:
    """A float32 as JSON, which has no NaN or infinity. Nine digits tell any two apart."""
    if math.isfinite(value):
        return float(f"{value:.9g}")
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def figure_json(value: float) -> str:
    """`to_json(figure(value))`, with a short cut for plain decimals."""
    text = f"{value:.9g}"
    if "." in text and "e" not in text:
        return text
    shown = figure(value)
    return f'"{shown}"' if isinstance(shown, str) else repr(shown)


def header(process: int, processes: int, environment: Line) -> Line:
    """The first line of a log."""
    identity = {"format": _FORMAT, "version": _VERSION, "kind": "header"}
    return {**identity, "process": process, "processes": processes, "environment": environment}


def current_header(data: bytes) -> bytes:
    """The header `data` with this release's version, which reads all earlier lines. Its length stays."""
    return data.replace(b'"version":1,', b'"version":%d,' % _VERSION, 1)


def log_name(process: int | str | None = None) -> str:
    """The name of a log in its run's folder. `process` is None if the run has only one."""
    return "fingerprints.jsonl" if process is None else f"fingerprints.process-{process}.jsonl"


def is_record(line: Line) -> bool:
    """Whether `line` holds a digest. All other lines name their `kind`."""
    return "kind" not in line


def role(tensor: str) -> str:
    """The last part of a tensor's name, by which logits and probabilities are known."""
    return tensor.rpartition("/")[2]


class Tally:
    """What the end record vouches for: the number of records, and a checksum of all bytes before it."""

    def __init__(self) -> None:
        self.records = 0
        self.nbytes = 0
        self._checksum = hashlib.sha256()

    def count(self, data: bytes, records: int) -> None:
        self.records += records
        self.nbytes += len(data)
        self._checksum.update(data)

    def end_record(self) -> Line:
        return {"kind": "end", "records": self.records, "sha256": self._checksum.hexdigest()}


class LogReader:
    """Reads a log once, from its start, and notes what is wrong with it instead of giving up.

    Attributes:
        header: None if the file is empty or stops inside its header.
        data: the bytes of the line that was yielded last, or at first of the header.
        tally: covers everything before that line.
        flaw: the first thing found wrong, as words that follow "the log"; None for a sound, finished log.
        altered: whether the end record disagrees with the rest of the file.
        has_ended: whether the end record has been read.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file, self._lines = file, 1
        self.data = b""
        self.tally = Tally()
        self.flaw: str | None = None
        self.altered = self.has_ended = False
        self.header = self._read_header(path)

    def __iter__(self) -> Iterator[Line]:
        """Yields each sound line between the header and the end record."""
        yield from self.lines(self.file)
        self.finish()

    def lines(self, source: Iterable[bytes]) -> Iterator[Line]:
        """As iterating, for the next lines of the file, which the caller has read."""
        for data in source:
            if self.has_ended:
                self._note("was changed after it was written: it goes on after its end record")
                self.altered = True
                return
            number = self._lines + 1
            if not data.endswith(b"\n"):
                self._note(f"is unfinished: its last line, {number}, is torn")
                return
            line = parse(data)
            if line is None or not _is_sound(line):
                self._note(f"is damaged: line {number} cannot be read")
                self.count(data, 0)
            elif line.get("kind") == "end":
                self._check_end(line)
            else:
                self.data = data
                yield line
                self.count(data, is_record(line))

    def count(self, data: bytes, records: int) -> None:
        """Moves past the next whole lines of the file, of which `records` are records."""
        self._lines += data.count(b"\n")
        self.tally.count(data, records)

    def finish(self) -> None:
        """Call it when the file is used up."""
        if not self.has_ended:
            self._note("is unfinished: it has no end record")

    def _note(self, flaw: str) -> None:
        self.flaw = self.flaw or flaw

    def _check_end(self, line: Line) -> None:
        self.has_ended = True
        if any(line.get(key) != value for key, value in self.tally.end_record().items()):
            self._note("was changed after it was written: its checksum or record count is wrong")
            self.altered = True

    def _read_header(self, path: Path) -> Line | None:
        data = self.file.readline(_MAX_HEADER_NBYTES)
        if not data.endswith(b"\n") and _HEADER_START.startswith(data[: len(_HEADER_START)]):
            self._note("is torn in its header" if data else "is empty")
            return None
        line = parse(data) or {}
        version = line.get("version")
        if line.get("format") == _FORMAT and isinstance(version, int) and version > _VERSION:
            raise InputError(
                f"{path} has log format version {version}, and this jaxfront reads up to {_VERSION}; "
                "upgrade jaxfront."
            )
        is_ours = line.get("format") == _FORMAT and version in range(1, _VERSION + 1)
        if not is_ours or type(line.get("environment")) is not dict:
            raise InputError(
                f"{path} is not a fingerprint log; give the JSON Lines as the logger wrote them."
            )
        self.data = data
        self.tally.count(data, 0)
        return line


def parse(data: bytes) -> Line | None:
    """The JSON object that is all of `data` but for white space, or None."""
    try:
        text = data.decode().strip(" \t\r\n")
        line, end = _DECODE(text)
    except (ValueError, RecursionError):
        return None
    return line if end == len(text) and type(line) is dict else None


def _is_sound(line: Line) -> bool:
    get = line.get
    if is_record(line):
        return (
            type(get("step")) is int
            and type(get("tensor")) is str
            and type(get("digest")) is str
            and type(get("stage")) in _TEXT
            and type(get("request")) in _ID
            and type(get("position")) in _PLACE
            and _has_sound_key(line)
        )
    kind = line["kind"]
    if kind == "end":
        return True
    if type(get("step")) is not int:
        return False
    if kind == "batch":
        return type(get("inputs")) is list and all(map(_is_sound_input, line["inputs"]))
    if kind == "md5":
        has_argmax = "key" not in line or re.fullmatch("[0-9a-f]{16}", str(get("argmax"))) is not None
        return type(get("tensor")) is str and type(get("md5")) is str and has_argmax and _has_sound_key(line)
    return kind != "environment" or isinstance(get("environment"), dict)


def _has_sound_key(line: Line) -> bool:
    return "key" not in line or (type(line["key"]) is str and bool(re.fullmatch(KEY_PATTERN, line["key"])))


def _is_sound_input(fed: Any) -> bool:
    try:
        start, stop = fed["start"], fed["stop"]
        is_range = type(start) is type(stop) is int and 0 <= start < stop < 2**64
        has_digest = 0 <= int(fed["digest"], 16) < 2**64 and _has_sound_key(fed)
        return is_range and has_digest and type(fed["request"]) in (str, int)
    except (KeyError, TypeError, ValueError):
        return False
