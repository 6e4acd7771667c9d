"""Records as the diff handles them: tuples of JSON text, cut from a log without parsing it.

Parsing a line as JSON takes several times as long as all else that the diff does with it. So a block whose
lines are all spelled as a `Recorder` spells them is cut up by patterns, and any other is parsed. The patterns
pass some damage that a parser would not; the checksum, or the lack of one, then reports the log.
"""

import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxfront.determinism._log._format import KEY_PATTERN, Line, LogReader, figure, is_record, parse, to_json

# A record's fields, each "" if absent. LAYOUT is the type and the shape, and FIGURES the sum and the maximum.
# KEY has no quotes.
Row: TypeAlias = Sequence[str]
STEP, STAGE, TENSOR, LAYOUT, REQUEST, POSITION, DIGEST, FIGURES, ARGMAX, KEY = range(10)
# The request, start, stop, digest, key and clear tokens of a range of input tokens.
Fed: TypeAlias = tuple[str, ...]

_BLOCK_NBYTES = 2**16
# Classes that exclude one character are the fastest. A match across lines upsets the counts in `_cut`.
_TEXT, _WHOLE = r'"[^"]*+"', r"[0-9]{1,18}+"
_ID = rf"{_TEXT}|-?[0-9]++"
_RECORD = re.compile(
    rf'\n\{{"step":({_WHOLE}),(?:"stage":({_TEXT}),)?+"tensor":({_TEXT}),("dtype":[^]]++\]),'
    rf'(?:"request":({_ID}),)?+(?:"position":({_WHOLE}),)?+"digest":({_TEXT}),'
    rf'("sum":[^,]++,"max":[^,]++|"figures":{_TEXT}),"argmax":({_WHOLE}|{_TEXT})'
    rf'(?:,"key":"({KEY_PATTERN})")?+(?:,"md5":{_TEXT})?+\}}(?=\n)'
)
_FED = re.compile(
    rf'\{{"request":({_ID}),"stage":{_TEXT},"start":({_WHOLE}),"stop":({_WHOLE}),"digest":"([0-9a-f]{{16}})"'
    rf'(?:,"key":"({KEY_PATTERN})"|,"tokens":(\[[^]]*+\]))?+\}}'
)


class Block(NamedTuple):
    """What some consecutive lines hold."""

    rows: list[Row]
    inputs: list[Fed]
    environments: list[Line]


class Record(NamedTuple):
    """A row's values."""

    step: int
    stage: str | None
    tensor: str
    request: str | int | None
    position: int | None
    digest: str
    dtype: Any
    shape: Any
    sum: Any
    max: Any
    argmax: Any


def blocks(reader: LogReader) -> Iterator[Block]:
    """All that follows the header."""
    while not reader.altered and (data := reader.file.read(_BLOCK_NBYTES) + reader.file.readline()):
        # The last line may be the end record, or torn.
        edge = data.rfind(b"\n", 0, -1) + 1
        for part in (data[:edge], data[edge:]):
            if not reader.has_ended and (block := _cut(part)):
                reader.count(part, len(block.rows))
                yield block
            else:
                yield _parse(reader.lines(io.BytesIO(part)))
    reader.finish()


def row_of(line: Line) -> Row:
    """What the pattern would cut from this record."""

    def text(name: str) -> str:
        return "" if line.get(name) is None else to_json(line[name])

    def fields(*names: str) -> str:
        return to_json({name: _finite(line.get(name)) for name in names})[1:-1]

    argmax = text("argmax") if type(line.get("argmax")) in (int, str) else ""
    figures = fields("figures") if "figures" in line else fields("sum", "max")
    tensor = text("step"), text("stage"), text("tensor"), fields("dtype", "shape")
    return *tensor, text("request"), text("position"), text("digest"), figures, argmax, line.get("key", "")


def record_of(row: Row) -> Record:
    step, stage, tensor, layout, request, position, digest, figures, argmax, _ = row
    rest = parse(f"{{{layout},{figures}}}".encode()) or {}
    return Record._make(
        (
            *map(value_of, (step, stage, tensor, request, position, digest)),
            *map(rest.get, ("dtype", "shape", "sum", "max")),
            value_of(argmax),
        )
    )


def value_of(text: str) -> Any:
    """The value of a field of a row. Damaged text stands for itself."""
    if not text:
        return None
    if text[0] != '"':
        return int(text)
    try:
        return json.loads(text) if "\\" in text else text[1:-1]
    except ValueError:
        return text


def _cut(data: bytes) -> Block | None:
    if not (data.isascii() and data.endswith(b"\n")):
        return None
    text = "\n" + data.decode()
    rows, inputs = _RECORD.findall(text), []
    if others := data.count(b"\n") - len(rows):
        inputs = _FED.findall(text)
        if others != text.count('\n{"kind":"batch",') or len(inputs) != text.count('{"request":'):
            return None
    return Block(rows, inputs, [])


def _parse(lines: Iterator[Line]) -> Block:
    block = Block([], [], [])
    for line in lines:
        if is_record(line):
            block.rows.append(row_of(line))
        elif line["kind"] == "batch":
            for fed in line["inputs"]:
                place = to_json(fed["request"]), str(fed["start"]), str(fed["stop"])
                tokens = json.dumps(fed["tokens"]) if "tokens" in fed else ""
                block.inputs.append((*place, fed["digest"], fed.get("key", ""), tokens))
        elif line["kind"] == "environment":
            block.environments.append(line["environment"])
    return block


def _finite(value: Any) -> Any:
    """Python's parser takes a bare NaN, which JSON cannot spell."""
    if isinstance(value, list):
        return [length if type(length) is int else None for length in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else figure(value)
    return None if isinstance(value, dict) else value
