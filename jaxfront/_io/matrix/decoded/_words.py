"""Word vectors as GloVe, word2vec and fastText write them: on each line a word, and then its numbers.

Nothing is quoted, and a word may be a comma, a quote or a number, so this is no CSV. The last two formats
have a first line with the numbers of words and of dimensions.
"""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io.files._text import text_chunks
from jaxfront._io.matrix._options import Reading
from jaxfront._io.tabular._columns import Block, Tabular

if TYPE_CHECKING:
    import pyarrow as pa

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NO_WORD = re.compile(rf"(?i){_NUMBER.pattern}|-?(nan?|n/a|null|none|inf)|[\W\d]*")
_SAMPLE_LINES = 50


class _Layout(NamedTuple):
    separator: str
    dim: int
    promised: int | None = None  # The number of words in the first line, if it is no vector.


def open_words(stream: io.BufferedReader, reading: Reading) -> Tabular | None:
    """The words and their numbers as a table without a header. Other files are left unread."""
    if reading.header or reading.delimiter not in (None, " ", "space", "\t", "tab"):
        return None
    try:
        head = next(text_chunks(io.BytesIO(stream.peek()), reading.encoding), "")
    except InputError:
        return None
    lines = [line.rstrip(" \t\r") for line in head.split("\n", _SAMPLE_LINES)[:-1]]
    if (layout := _layout([line for line in lines if line])) is None:
        return None
    chunks = text_chunks(stream, reading.encoding)
    blocks = functools.partial(_blocks, chunks, layout, reading.strict)
    return Tabular(None, 1 + layout.dim, blocks, [], delimiter=layout.separator)


def _layout(lines: list[str]) -> _Layout | None:
    """That of a file that starts with these lines, if they are word vectors."""
    if len(lines) < 2:
        return None
    separator = "\t" if lines[1].count("\t") > 1 else " "
    rows = [line.replace("\t", separator).split(separator) for line in lines]
    if len(rows[1]) < 3 or not all(map(_NUMBER.fullmatch, rows[1][-2:])):
        return None
    if counts := re.fullmatch(r"([0-9]{1,12})[ \t]([0-9]{1,9})", lines[0]):
        layout = _Layout(separator, int(counts[2]), int(counts[1]))
        return layout if layout.dim == len(rows[1]) - 1 else None
    width = len(rows[0])
    if width < 3 or not all(map(_NUMBER.fullmatch, rows[0][1:])):
        return None
    if all(map(str.isdecimal, rows[0][1:])):
        return None  # They may be the columns' names.
    regular = [row for row in rows if len(row) == width and _NUMBER.fullmatch(row[1])]
    words = [row[0] for row in regular if not _NO_WORD.fullmatch(row[0])]
    are_word_vectors = 2 * len(regular) > len(rows) and 5 * len(words) > len(rows)
    return _Layout(separator, width - 1) if are_word_vectors else None


def _blocks(chunks: Iterator[str], layout: _Layout, strict: bool, indices: Sequence[int]) -> Iterator[Block]:
    import pyarrow as pa
    import pyarrow.compute as pc

    lines_before = 0
    count = 0
    has_counts = layout.promised is not None
    for text in _whole_lines(chunks):
        lines = pa.array(text.replace("\t", layout.separator).split("\n"), pa.large_string())
        lines = pc.ascii_rtrim(lines, " \t\r")
        filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
        if has_counts and len(filled):
            filled = filled[1:]
            has_counts = False
        line_numbers = lines_before + 1 + filled
        lines_before += len(lines)
        count += len(filled)
        if len(filled):
            yield _block(lines.take(filled), line_numbers, layout, indices)
    if strict and layout.promised not in (None, count):
        raise InputError(
            f"its first line promises {layout.promised:,} vectors, and it has {count:,}; copy it again, or "
            f"take these with {spell('strict', False)}."
        )


def _whole_lines(chunks: Iterator[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        text, end, held = (held + chunk).rpartition("\n")
        if end:
            yield text
        if len(held) > 1 << 24:
            raise InputError("a line has over 2^24 characters; end each vector with a line break.")
    yield held


def _block(lines: pa.Array, line_numbers: np.ndarray, layout: _Layout, indices: Sequence[int]) -> Block:
    import pyarrow.compute as pc

    def locate(row: int) -> str:
        return f"line {line_numbers[row]}"

    # From the right, since some of GloVe's words hold spaces.
    cells = pc.split_pattern(lines, layout.separator, max_splits=layout.dim, reverse=True)
    is_short = pc.list_value_length(cells).to_numpy() <= layout.dim
    ends_in_number = rf"{layout.separator}-?\d*\.\d+([eE][-+]?\d+)?$"
    is_long = pc.match_substring_regex(pc.list_element(cells, 0), ends_in_number)
    if (wrong := is_short | is_long.to_numpy(zero_copy_only=False)).any():
        raise InputError(
            f"{locate(int(wrong.argmax()))} is not a word and {layout.dim} numbers; correct or remove it."
        )
    rows = len(lines)
    by_column = cells.flatten().take(np.add.outer(indices, (1 + layout.dim) * np.arange(rows)).ravel())
    return Block([by_column.slice(place * rows, rows) for place in range(len(indices))], locate)
