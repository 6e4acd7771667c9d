"""Turns the JSON of a log's lines into their types. Unknown fields and kinds are skipped."""

import json
from types import NoneType
from typing import TypeVar

from jaxfront._core._types import Json
from jaxfront.determinism._log._format import (
    BatchLine,
    EndLine,
    EnvironmentLine,
    Line,
    Md5Line,
    Record,
    TokenRange,
    UnknownLine,
)

_Fields = TypeVar("_Fields", bound=Line | EndLine | TokenRange)

_KINDS: dict[str, type[Line | EndLine]] = {
    "batch": BatchLine,
    "md5": Md5Line,
    "environment": EnvironmentLine,
    "end": EndLine,
}
# What each field may hold, in any kind of line.
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("step", "start", "stop", "records"), (int,)),
    **dict.fromkeys(("tensor", "digest", "figures", "key", "md5", "sha256"), (str,)),
    **dict.fromkeys(("inputs", "tokens"), (list,)),
    **dict.fromkeys(("sum", "max"), (float, int, str, NoneType)),
    **dict.fromkeys(("stage", "dtype"), (str, NoneType)),
    **dict.fromkeys(("position", "batch"), (int, NoneType)),
    **dict.fromkeys(("request", "argmax"), (str, int, NoneType)),
    "shape": (list, NoneType),
    "environment": (dict,),
}


def parse_object(data: bytes) -> dict[str, Json] | None:
    """The JSON object that is all of `data` but for white space, or None."""
    try:
        value = json.loads(data.decode())
    except (ValueError, RecursionError):
        return None
    return value if type(value) is dict else None


def parse_line(data: bytes) -> Line | EndLine | None:
    """None if the line cannot be read."""
    fields = parse_object(data)
    if fields is None:
        return None
    try:
        if "kind" not in fields:
            return from_fields(Record, fields)
        if fields["kind"] == "batch":
            fields["inputs"] = [from_fields(TokenRange, each) for each in fields["inputs"]]
        return from_fields(_KINDS.get(fields["kind"], UnknownLine), fields)
    except (KeyError, TypeError, ValueError):
        return None


def from_fields(kind: type[_Fields], fields: dict[str, Json]) -> _Fields:
    """Raises `TypeError` or `ValueError` if a field is missing or holds what it may not."""
    known = {name: fields[name] for name in kind.__slots__ if name in fields}
    for name, value in known.items():
        if type(value) not in _FIELD_TYPES[name]:
            raise TypeError(f"{name} is {value!r}.")
    return kind(**known)  # type: ignore[return-value]
