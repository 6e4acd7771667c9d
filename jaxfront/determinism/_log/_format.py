"""The lines of a fingerprint log, as docs/formats.md defines them."""

import dataclasses
import hashlib
import json
import math
import re
from typing import TypeAlias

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

_KEY = re.compile(KEY_PATTERN)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


@dataclasses.dataclass(slots=True)
class Header:
    process: int | None
    processes: int | None
    environment: Environment


@dataclasses.dataclass(slots=True)
class Record:
    """The digest of a tensor, or of the part of it that belongs to a request and a position.

    Attributes:
        figures: stands for `sum` and `max` where those are encrypted, and is empty for a one-hot row.
        argmax: text if it is keyed.
        key: the id of the key, and "/TURN" unless the turn is 0. Empty if nothing is keyed.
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
    key: str = ""

    def __post_init__(self) -> None:
        _require(_is_key_field(self.key) and _are_integers(self.shape))


@dataclasses.dataclass(slots=True)
class TokenRange:
    """Consecutive positions of a request that one forward pass was fed. Only a clear log has the `tokens`."""

    request: RequestId
    start: int
    stop: int
    digest: str
    key: str = ""
    tokens: list[int] | None = None

    def __post_init__(self) -> None:
        _require(self.request is not None and 0 <= self.start < self.stop < 2**64)
        _require(0 <= int(self.digest, 16) < 2**64 and _is_key_field(self.key) and _are_integers(self.tokens))


@dataclasses.dataclass(slots=True)
class BatchLine:
    step: int
    inputs: list[TokenRange]


@dataclasses.dataclass(slots=True)
class Md5Line:
    """What FastDeploy logs of a batch. `batch` counts its rows, and a keyed `argmax` is encrypted text."""

    step: int
    tensor: str
    md5: str
    batch: int | None = None
    sum: Statistic | None = None
    max: Statistic | None = None
    argmax: int | str | None = None
    key: str = ""

    def __post_init__(self) -> None:
        _require(_is_key_field(self.key))
        _require(not self.key or re.fullmatch("[0-9a-f]{16}", str(self.argmax)) is not None)


@dataclasses.dataclass(slots=True)
class EnvironmentLine:
    """From `step` on, a resumed run had another environment."""

    step: int
    environment: Environment


@dataclasses.dataclass(slots=True)
class UnknownLine:
    """Of a kind that a later release has added."""

    step: int


@dataclasses.dataclass(slots=True)
class EndLine:
    """The number of records, and a checksum of all bytes before this line."""

    records: int | None = None
    sha256: str | None = None


# What may stand between the header and the end.
Line: TypeAlias = Record | BatchLine | Md5Line | EnvironmentLine | UnknownLine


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


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("A field holds what the format does not allow.")


def _is_key_field(key: str) -> bool:
    return not key or _KEY.fullmatch(key) is not None


def _are_integers(values: list[int] | None) -> bool:
    return values is None or set(map(type, values)) <= {int}
