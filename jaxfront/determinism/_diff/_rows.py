"""Records and token ranges as the diff handles them by the million: still JSON text, which compares as it is.

Only the few records that are explained get parsed. `_scanner` says why.
"""

import dataclasses
import functools
import json
from typing import NamedTuple, TypeAlias

from jaxfront._core._types import Json
from jaxfront.determinism._log._format import Record, TokenRange, parse_object, to_json

# The request, start, stop, digest, key and tokens of a `TokenRange`. The digest and the key have no quotes.
RangeRow: TypeAlias = tuple[str, str, str, str, str, str]


class Row(NamedTuple):
    """A `Record` whose fields are JSON, and "" where they are absent."""

    step: str
    stage: str
    tensor: str
    layout: str  # "dtype":...,"shape":...
    request: str
    position: str
    digest: str
    statistics: str  # "sum":...,"max":... or, if the digest is redacted, "figures":...
    argmax: str
    key: str  # Without quotes.


def row_of(record: Record) -> Row:
    """What the scanner would cut from the record's line."""

    def text(value: Json) -> str:
        return "" if value is None else to_json(value)

    def members(**fields: Json) -> str:
        return json.dumps({k: v for k, v in fields.items() if v is not None}, separators=(",", ":"))[1:-1]

    is_open = record.figures is None
    return Row(
        step=text(record.step),
        stage=text(record.stage),
        tensor=text(record.tensor),
        layout=members(dtype=record.dtype, shape=record.shape),
        request=text(record.request),
        position=text(record.position),
        digest=text(record.digest),
        statistics=members(sum=record.sum, max=record.max) if is_open else members(figures=record.figures),
        argmax=text(record.argmax),
        key=record.key or "",
    )


def range_row_of(fed: TokenRange) -> RangeRow:
    tokens = "" if fed.tokens is None else to_json(fed.tokens)
    return to_json(fed.request), str(fed.start), str(fed.stop), fed.digest, fed.key or "", tokens


def record_of(row: Row) -> Record:
    """A damaged layout or statistic is left out."""
    record = Record(
        step=int(row.step),
        stage=value_of(row.stage),
        tensor=value_of(row.tensor),
        request=value_of(row.request),
        position=int(row.position) if row.position else None,
        digest=value_of(row.digest),
        argmax=value_of(row.argmax),
        key=row.key or None,
    )
    members = parse_object(f"{{{','.join(filter(None, (row.layout, row.statistics)))}}}".encode()) or {}
    described = {
        name: members[name] for name in ("dtype", "shape", "sum", "max", "figures") if name in members
    }
    whole = dataclasses.replace(record, **described)
    return whole if whole.is_sound() else record


@functools.lru_cache(maxsize=4096)
def value_of(text: str) -> Json:
    """The text or the integer in a field of a row. Damaged JSON stands for itself."""
    try:
        return json.loads(text) if text else None
    except ValueError:
        return text
