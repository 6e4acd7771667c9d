"""The lines of a fingerprint log, as docs/formats.md defines them: a type for each kind, and their parser.

A line is damaged unless its class's `is_sound` accepts it. Unknown fields and kinds are skipped.
"""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Iterator
from types import NoneType
from typing import TypeAlias, TypeVar

from jaxfront._core._types import Json

FORMAT = "jaxfront.determinism"
# Version 1 has no keyed fields.
VERSION = 2
# A key's id, and the record's turn unless that is 0.
KEY_PATTERN = r"[0-9a-f]{8}(?:/[0-9]{1,18})?"

RequestId: TypeAlias = str | int
# A sum or a maximum: a float32, or "NaN", "Infinity" or "-Infinity", which JSON has no numbers for.
Statistic: TypeAlias = float | str
Environment: TypeAlias = dict[str, Json]

# The JSON types of optional fields.
_TEXT = {str, NoneType}
_INTEGER = {int, NoneType}
_TEXT_OR_INTEGER = _TEXT | _INTEGER
_STATISTIC = {float, *_TEXT_OR_INTEGER}

_KEY = re.compile(KEY_PATTERN)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_DECODER = json.JSONDecoder()


@dataclasses.dataclass
class Header:
    process: int | None
    processes: int | None
    environment: Environment


@dataclasses.dataclass
class Record:
    """The digest of a tensor, or of the part of it that belongs to a request and a position.

    Attributes:
        figures: stands for `sum` and `max` where those are encrypted, and is empty for a one-hot row.
        argmax: text if it is keyed.
        key: the id of the key, and "/TURN" unless the turn is 0. None if nothing is keyed.
    """

    step: int
    tensor: str
    digest: str
    stage: str | None = None
    request: RequestId | None = None
    position: int | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    sum: Statistic | None = None
    max: Statistic | None = None
    figures: str | None = None
    argmax: int | str | None = None
    key: str | None = None

    def is_sound(self) -> bool:
        return (
            type(self.step) is int
            and type(self.tensor) is type(self.digest) is str
            and type(self.stage) in _TEXT
            and type(self.request) in _TEXT_OR_INTEGER
            and type(self.position) in _INTEGER
            and type(self.dtype) in _TEXT
            and _are_integers(self.shape)
            and type(self.sum) in _STATISTIC
            and type(self.max) in _STATISTIC
            and type(self.figures) in _TEXT
            and type(self.argmax) in _TEXT_OR_INTEGER
            and (self.key is None or _is_key(self.key))
        )


@dataclasses.dataclass
class TokenRange:
    """Consecutive positions of a request that one forward pass was fed. Only a clear log has the `tokens`."""

    request: RequestId
    start: int
    stop: int
    digest: str
    key: str | None = None
    tokens: list[int] | None = None

    def is_sound(self) -> bool:
        return (
            type(self.request) in (str, int)
            and type(self.start) is type(self.stop) is int
            and 0 <= self.start < self.stop < 2**64
            and 0 <= int(self.digest, 16) < 2**64
            and (self.key is None or _is_key(self.key))
            and _are_integers(self.tokens)
        )


@dataclasses.dataclass
class BatchLine:
    step: int
    inputs: list[TokenRange]

    def is_sound(self) -> bool:
        return type(self.step) is int and all(fed.is_sound() for fed in self.inputs)


@dataclasses.dataclass
class Md5Line:
    """What FastDeploy logs of a batch. `batch` counts its rows, and a keyed `argmax` is encrypted text."""

    step: int
    tensor: str
    md5: str
    batch: int | None = None
    sum: Statistic | None = None
    max: Statistic | None = None
    argmax: int | str | None = None
    key: str | None = None

    def is_sound(self) -> bool:
        if self.key is not None and not re.fullmatch("[0-9a-f]{16}", str(self.argmax)):
            return False
        record = Record(self.step, self.tensor, self.md5, sum=self.sum, max=self.max, key=self.key)
        return record.is_sound() and type(self.batch) in _INTEGER and type(self.argmax) in _TEXT_OR_INTEGER


@dataclasses.dataclass
class EnvironmentLine:
    """From `step` on, a resumed run had another environment."""

    step: int
    environment: Environment

    def is_sound(self) -> bool:
        return type(self.step) is int and type(self.environment) is dict


@dataclasses.dataclass
class UnknownLine:
    """Of a kind that a later release has added."""

    step: int

    def is_sound(self) -> bool:
        return type(self.step) is int


@dataclasses.dataclass
class EndLine:
    """The number of records, and a checksum of all bytes before this line."""

    records: int | None
    sha256: str | None


# What may stand between the header and the end.
Line: TypeAlias = Record | BatchLine | Md5Line | EnvironmentLine | UnknownLine

_KINDS: dict[str, type[Line]] = {"md5": Md5Line, "environment": EnvironmentLine}
_Fields = TypeVar("_Fields", bound=Line | TokenRange)


class Checksum:
    """What the end line vouches for, of the lines so far."""

    def __init__(self) -> None:
        self.records = 0
        self.nbytes = 0
        self._sha256 = hashlib.sha256()

    def add(self, data: bytes, records: int = 0) -> None:
        self.records += records
        self.nbytes += len(data)
        self._sha256.update(data)

    def end_line(self) -> EndLine:
        return EndLine(self.records, self._sha256.hexdigest())


def to_json(value: Json) -> str:
    """A value as the log spells it."""
    return str(value) if type(value) is int else _ENCODER.encode(value)


def encode(line: dict[str, Json]) -> bytes:
    """One line of the log."""
    return to_json(line).encode() + b"\n"


def statistic(value: float) -> Statistic:
    """A float32 as the log has it. Nine digits tell any two apart."""
    if math.isfinite(value):
        return float(f"{value:.9g}")
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def upgraded_header(data: bytes) -> bytes:
    """The header `data` with this release's version, which reads all earlier lines. Its length stays."""
    return data.replace(b'"version":1,', b'"version":%d,' % VERSION, 1)


def role(tensor: str) -> str:
    """The last part of a tensor's name, by which logits and probabilities are known."""
    return tensor.rpartition("/")[2]


def parse_object(data: bytes) -> dict[str, Json] | None:
    """The JSON object that is all of `data` but for white space, or None."""
    value = _parse_json(data)
    return value if type(value) is dict else None


def parse_lines(lines: list[bytes]) -> Iterator[Line | EndLine | None]:
    """None for each line that cannot be read."""
    values = _parse_json(b"[%b]" % b",".join(lines))  # Far faster than one line at a time.
    return map(_typed_line, values if values and len(values) == len(lines) else map(_parse_json, lines))


def _parse_json(data: bytes) -> Json:
    try:
        text = data.decode().strip(" \t\r\n")
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value if end == len(text) else None


def _typed_line(fields: Json) -> Line | EndLine | None:
    line: Line
    try:
        if "kind" not in fields:
            line = _from_fields(Record, fields)
        elif fields["kind"] == "batch":
            if type(fields["inputs"]) is not list:
                return None
            line = BatchLine(fields["step"], [_from_fields(TokenRange, fed) for fed in fields["inputs"]])
        elif fields["kind"] == "end":
            # Whatever it holds is compared with the checksum, so that an edit shows as one.
            return EndLine(fields.get("records"), fields.get("sha256"))
        else:
            line = _from_fields(_KINDS.get(fields["kind"], UnknownLine), fields)
        return line if line.is_sound() else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _from_fields(kind: type[_Fields], fields: dict[str, Json]) -> _Fields:
    """Adopts `fields`, as unpickling does. `__init__` would refuse unknown ones, and take far longer."""
    line = object.__new__(kind)
    line.__dict__ = fields
    return line


def _is_key(key: object) -> bool:
    return type(key) is str and _KEY.fullmatch(key) is not None


def _are_integers(values: list[int] | None) -> bool:
    return values is None or (type(values) is list and {int}.issuperset(map(type, values)))
