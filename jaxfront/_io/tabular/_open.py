"""The one path from a user's bytes to text and to rows, for every kind of file.

`_stream` opens and decompresses, `_decoding` makes text, `_layout` finds its delimiter, title and header, and
`_delimited` or `_parquet` gives a `Tabular`. Each kind then only picks its columns.
"""

import contextlib
import io
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxfront._io._scratch import seekable
from jaxfront._io._signatures import is_parquet, refuse_other_formats
from jaxfront._io._stream import open_stream
from jaxfront._io._text import text_chunks
from jaxfront._io.tabular._columns import Tabular
from jaxfront._io.tabular._delimited import open_delimited
from jaxfront._io.tabular._parquet import open_parquet


class TextFormat(NamedTuple):
    """How a text file is written. What is None is inferred."""

    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    header: bool | None = None


@contextlib.contextmanager
def open_tabular(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    known_names: Collection[str] = (),
    numbers: bool = False,
) -> Iterator[Tabular]:
    """Opens delimited text or Parquet, compressed or not. The content decides which, never the name.

    Options left as None are inferred, with help from `known_names`, the column names that the caller
    expects, and from `numbers`, which says that most cells are numbers. An `InputError` raised while the file
    is open, by the caller too, gets the path put before it.
    """
    form, notes = TextFormat(delimiter, encoding, header=header), list[str]()
    with open_stream(path) as (stream, _), open_content(stream, form, notes) as content:
        if not isinstance(content, Tabular):
            content = open_delimited(
                content,
                delimiter=delimiter,
                header=header,
                known_names=known_names,
                numbers=numbers,
                notes=notes,
            )
        yield content


@contextlib.contextmanager
def open_content(
    stream: io.BufferedReader, form: TextFormat, notes: list[str], *, any_text: bool = False
) -> Iterator[Tabular | Iterator[str]]:
    """Gives Parquet as a table, and anything else as pieces of text: with `any_text`, even JSON or markup."""
    if is_parquet(stream.peek()):
        if given := [f"--{name}" for name, value in form._asdict().items() if value is not None]:
            notes.append(f"Ignored {' and '.join(given)}, as the file is Parquet.")
        with seekable(stream) as file:
            yield open_parquet(file, notes)
    else:
        refuse_other_formats(stream.peek(), any_text=any_text)
        yield text_chunks(stream, form.encoding, notes)
