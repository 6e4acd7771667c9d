"""The one path from a user's bytes to rows, for every kind of file. Each kind then only picks its columns."""

import contextlib
import io
import os
from collections.abc import Iterator

from jaxfront._io.files._scratch import seekable
from jaxfront._io.files._signatures import is_parquet, refuse_other_formats
from jaxfront._io.files._stream import open_stream
from jaxfront._io.files._text import text_chunks
from jaxfront._io.tabular._columns import Expected, Tabular, TextFormat
from jaxfront._io.tabular._parquet import open_parquet
from jaxfront._io.tabular.delimited._open import open_delimited


@contextlib.contextmanager
def open_tabular(path: str | os.PathLike[str], form: TextFormat, expected: Expected) -> Iterator[Tabular]:
    """Opens delimited text or Parquet, compressed or not. The content decides which, never the name.

    An `InputError` raised while the file is open, by the caller too, gets the path put before it.
    """
    with open_stream(path) as (stream, _), tabular_in(stream, form, expected) as table:
        yield table


@contextlib.contextmanager
def tabular_in(stream: io.BufferedReader, form: TextFormat, expected: Expected) -> Iterator[Tabular]:
    """As `open_tabular`, for a caller that has opened the file to look at its first bytes."""
    notes: list[str] = []
    with open_content(stream, form, notes) as content:
        yield content if isinstance(content, Tabular) else open_delimited(content, form, expected, notes)


@contextlib.contextmanager
def open_content(
    stream: io.BufferedReader, form: TextFormat, notes: list[str], *, any_text: bool = False
) -> Iterator[Tabular | Iterator[str]]:
    """Gives Parquet as a table, and anything else as pieces of text: with `any_text`, even JSON or markup."""
    if is_parquet(stream.peek()):
        with seekable(stream) as file:
            yield open_parquet(file, notes)
    else:
        refuse_other_formats(stream.peek(), any_text=any_text)
        yield text_chunks(stream, form.encoding)
