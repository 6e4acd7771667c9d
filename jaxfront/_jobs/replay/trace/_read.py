"""A trace, and which reader its files get."""

import codecs
import contextlib
import dataclasses
import io
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import memory_nbytes
from jaxfront._core._spelling import spell
from jaxfront._io.files._npy import NPY_MARK
from jaxfront._io.files._signatures import is_parquet, refuse_other_formats
from jaxfront._io.files._stream import open_stream
from jaxfront._io.shards._find import TABULAR_SUFFIXES, Shard, find_shards
from jaxfront._io.tabular._columns import Expected, TextFormat
from jaxfront._io.tabular._open import open_dataset, tabular_in
from jaxfront._jobs.replay.trace._npy import read_npy
from jaxfront._jobs.replay.trace._raw import byte_order_of, read_raw
from jaxfront._jobs.replay.trace._table import known_names, read_column

# What reading and replaying a request take at their peak, apart from the caches.
_REQUEST_NBYTES = 32
_MOST_REQUESTS = 2**31 - 2
_SUFFIXES = (*TABULAR_SUFFIXES, ".txt", ".npy", ".bin", ".trace")
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19\x1b-\x1e]")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_TEXT_OPTIONS = ("id_column", "delimiter", "encoding", "header")
_RAW_OPTIONS = ("dtype", "byte_order")


class TraceFormat(NamedTuple):
    """How to read a file. The file must show what is None."""

    id_column: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    ids: str | None = None
    dtype: str | None = None
    byte_order: str | None = None

    def given(self, *names: str) -> list[str]:
        return [spell(name) for name in names if getattr(self, name) is not None]


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The trace is `ids[requests]`.

    Attributes:
        requests: int32, one for each request.
        ids: The distinct int64 ids, in order of first appearance. Ids that are text get numbers.
        source: One line that says where the trace came from.
        notes: What the reader skipped, to be shown to the user.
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
    """Reads a trace, or its first `max_requests`, from a file or from a folder or pattern of shards.

    The content decides the format, never the name.

    Raises:
        InputError: A file cannot be read or is ambiguous, or the trace is too long for this machine.
    """
    limit = min(memory_nbytes() // _REQUEST_NBYTES, _MOST_REQUESTS)
    most = min(max_requests or limit + 1, limit + 1)
    notes: list[str] = []
    trace, kind = _read(find_shards(path, _SUFFIXES, notes=notes), form or TraceFormat(), most, notes)
    if not len(trace.requests):
        raise InputError(f"{path}: it holds no ids; give a file that has some.")
    if len(trace.requests) > limit:
        raise InputError(
            f"{path}: it holds over {limit:,} requests, the most that this machine can replay; "
            f"replay its start with {spell('max_requests')}."
        )
    source = f"{os.path.basename(os.path.normpath(path))} ({kind})"
    return Trace(trace.requests, trace.ids, source, tuple(notes))


def _read(shards: Sequence[Shard], form: TraceFormat, most: int, notes: list[str]) -> tuple[Trace, str]:
    """Returns the first `most` requests, and the format's name."""
    with contextlib.ExitStack() as stack:
        stream, codec = stack.enter_context(open_stream(shards[0].path))
        compression = f", {codec}" if codec else ""
        if _is_table(stream.peek(), form):
            text = TextFormat(form.delimiter, form.encoding, header=form.header)
            expected = Expected(known_names(form.id_column))
            if len(shards) == 1:  # It may be a pipe, which opens once.
                table = stack.enter_context(tabular_in(stream, text, expected))
            else:
                stack.close()
                table = stack.enter_context(open_dataset(shards, text, expected))
            requests, distinct, label = read_column(table, form.id_column, form.ids, most)
            notes += table.notes
            kind = "text" if table.delimiter else "Parquet"
            return Trace(requests, distinct), f"{kind}, {label}{compression}"
        first, kind = _read_binary(stream, form, most)
    return Trace.of(_with_later_shards(first, shards[1:], form, most)), kind + compression


def _with_later_shards(first: np.ndarray, later: Sequence[Shard], form: TraceFormat, most: int) -> np.ndarray:
    """Raw integers in the `later` shards have the type of the `first` ids."""
    form = form._replace(dtype=first.dtype.name, byte_order=byte_order_of(first.dtype))
    parts = [first]
    for shard in later:
        if (most := most - len(parts[-1])) == 0:
            break
        with open_stream(shard.path) as (stream, _):
            parts.append(_read_binary(stream, form, most)[0])
    return np.concatenate(parts, dtype=np.int64, casting="unsafe") if len(parts) > 1 else first


def _is_table(head: bytes, form: TraceFormat) -> bool:
    for_text, for_raw = form.given(*_TEXT_OPTIONS), form.given(*_RAW_OPTIONS)
    if for_text and for_raw:
        raise InputError(f"{for_text[0]} is for text and {for_raw[0]} for raw integers; give only one.")
    if head.startswith(NPY_MARK) or is_parquet(head):
        return is_parquet(head)
    if for_raw and re.fullmatch(rb"(-?[0-9]+\r?\n){8,}-?[0-9]*\r?", head):
        raise InputError(f"this is text with an id on each line; leave {' and '.join(for_raw)} out.")
    return not for_raw and (bool(for_text) or _could_be_text(head))


def _could_be_text(head: bytes) -> bool:
    """A tenth of all bytes are control characters. Text that is damaged or unmarked is left to its reader."""
    bare = head.replace(b"\0", b"")
    has_lines = bare == head or b"\n" in bare
    return head.startswith(_UTF16_MARKS) or (has_lines and 100 * len(_CONTROLS.findall(bare)) <= len(bare))


def _read_binary(stream: io.BufferedReader, form: TraceFormat, most: int) -> tuple[np.ndarray, str]:
    if not stream.peek().startswith(NPY_MARK):
        if form.dtype is None:
            refuse_other_formats(stream.peek())
        return read_raw(stream, form.dtype, form.byte_order, most)
    if form.id_column is not None:
        raise InputError(
            f"{spell('id_column')} is for text and Parquet, and this is .npy; save that column alone."
        )
    return read_npy(stream, most)
