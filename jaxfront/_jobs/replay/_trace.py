"""A trace: ids in the order of their use, from text, Parquet, .npy or raw integers."""

import codecs
import dataclasses
import io
import os
import re
from typing import NamedTuple

import numpy as np

from jaxfront._errors import InputError
from jaxfront._io._npy import NPY_MARK
from jaxfront._io._signatures import is_parquet, refuse_other_formats
from jaxfront._io._stream import open_stream
from jaxfront._io.tabular._columns import Tabular
from jaxfront._io.tabular._open import TextFormat, open_content
from jaxfront._jobs.replay._trace_binary import read_npy, read_raw
from jaxfront._jobs.replay._trace_table import open_text, read_column
from jaxfront._memory import memory_nbytes

# What reading and replaying a request take at their peak, apart from the caches.
_REQUEST_NBYTES = 32
_MOST_REQUESTS = 2**31 - 2
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1e]")
_TEXT_OPTIONS, _RAW_OPTIONS = ("id_column", "delimiter", "encoding", "header"), ("dtype", "byte_order")


class TraceFormat(NamedTuple):
    """How to read a file. Whatever is None is inferred."""

    id_column: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    dtype: str | None = None
    byte_order: str | None = None

    def given(self, *names: str) -> list[str]:
        return [f"--{name}" for name in names if getattr(self, name) is not None]


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The trace is `ids[requests]`.

    Attributes:
        requests: int32, one for each request.
        ids: The distinct int64 ids, in order of first appearance. Ids that are text get numbers.
        source: One line that says where the trace came from.
        notes: What the reader skipped or inferred, to be shown to the user.
    """

    requests: np.ndarray
    ids: np.ndarray
    source: str = "an array"
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, ids: np.ndarray) -> "Trace":
        """From a vector of integers. A uint64 keeps its bits."""
        import pyarrow as pa

        encoded = pa.array(ids.astype(np.int64, copy=False)).dictionary_encode()
        return cls(encoded.indices.to_numpy(), encoded.dictionary.to_numpy())


def read_trace(
    path: str | os.PathLike[str], form: TraceFormat | None = None, max_requests: int | None = None
) -> Trace:
    """Reads a trace, or its first `max_requests`. The content decides the format, never the name.

    Raises:
        InputError: The file cannot be read, is ambiguous, or is too long for this machine.
    """
    limit = min(memory_nbytes() // _REQUEST_NBYTES, _MOST_REQUESTS)
    most = min(max_requests or limit + 1, limit + 1)
    notes: list[str] = []
    with open_stream(path) as (stream, codec):
        trace, kind = _read(stream, form or TraceFormat(), most, notes)
        if not len(trace.requests):
            raise InputError("it holds no ids; give a file that has some.")
        if len(trace.requests) > limit:
            raise InputError(
                f"it holds over {limit:,} requests, the most that this machine can replay; "
                "replay its start with --max_requests."
            )
    source = f"{os.path.basename(path)} ({kind}{f', {codec}' if codec else ''})"
    return Trace(trace.requests, trace.ids, source, tuple(notes))


def _read(stream: io.BufferedReader, form: TraceFormat, most: int, notes: list[str]) -> tuple[Trace, str]:
    """Returns the first `most` requests, and the format's name."""
    head, for_text, for_raw = stream.peek(), form.given(*_TEXT_OPTIONS), form.given(*_RAW_OPTIONS)
    if for_text and for_raw:
        raise InputError(f"{for_text[0]} is for text and {for_raw[0]} for raw integers; give only one.")
    if head.startswith(NPY_MARK):
        if form.id_column is not None:
            raise InputError("--id_column is for text and Parquet, and this is .npy; save that column alone.")
        _ignore(for_text + for_raw, ".npy", notes)
        ids, kind = read_npy(stream, most, notes)
        return Trace.of(ids), kind
    if is_parquet(head):
        _ignore(for_raw, "Parquet", notes)
    elif for_raw or not (for_text or _is_text(head)):
        if form.dtype is None:
            refuse_other_formats(head)
        if head and _is_text(head):
            notes.append(f"The file looks like text, and was read as raw integers because of {for_raw[0]}.")
        ids, kind = read_raw(stream, form.dtype, form.byte_order, most, notes)
        return Trace.of(ids), kind
    with open_content(stream, TextFormat(form.delimiter, form.encoding, header=form.header), notes) as table:
        if not isinstance(table, Tabular):
            table = open_text(table, form.id_column, form.delimiter, form.header, notes)
        requests, ids, label = read_column(table, form.id_column, most)
    return Trace(requests, ids), f"{'text' if table.delimiter else 'Parquet'}, {label}"


def _ignore(flags: list[str], kind: str, notes: list[str]) -> None:
    if flags:
        notes.append(f"Ignored {' and '.join(flags)}, as the file is {kind}.")


def _is_text(head: bytes) -> bool:
    """Whether some encoding gives lines with hardly a control character, of which a tenth of all bytes are.

    The few that are allowed leave damaged text to the text reader, which names the line.
    """
    for encoding in ("latin-1", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
        is_marked = encoding == "latin-1" or text.startswith("\ufeff")
        has_lines = encoding == "latin-1" or 1000 * (text.count("\n") + text.count("\r")) > len(text)
        is_latin = 10 * len(text.encode("ascii", "ignore")) > 9 * len(text)
        if has_lines and (is_marked or is_latin) and 100 * len(_CONTROLS.findall(text)) <= len(text):
            return True
    return False
