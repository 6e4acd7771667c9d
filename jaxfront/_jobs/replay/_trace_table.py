"""Reads a trace's ids from one column of text or Parquet."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._errors import InputError
from jaxfront._io.tabular._columns import INDEX_NAME, Tabular, name_key, rounded_ids, shown
from jaxfront._io.tabular._delimited import open_delimited
from jaxfront._io.tabular._layout import without_title
from jaxfront._io.tabular._vocabulary import Vocabulary

if TYPE_CHECKING:
    import pyarrow as pa

_FLAG = "--id_column"
_USUAL_NAMES = {"id", "ids", "key", "keys"} | {
    word + ending for word in ("item", "obj", "object") for ending in ("", "id")
}
_INTEGER = r"^(0|-?[1-9][0-9]{0,19})$"
_SEVERAL_NUMBERS = r"^\s*[-+]?[0-9][^\s]*(\s+[-+]?[0-9][^\s]*)+\s*$"
_LONE_INTEGER = re.compile(r'\s*("?)-?[0-9]+\1\s*')
_DELIMITER = re.compile(r"[,;\t|]|::")
_TITLE_LINES, _SAMPLE_LINES = 20, 200


def open_text(
    chunks: Iterator[str], asked: str | None, delimiter: str | None, header: bool | None, notes: list[str]
) -> Tabular:
    """Returns the table in the text that `chunks` make up. `asked` is the column of ids, if it was named."""
    head = next(chunks)
    known = _USUAL_NAMES | ({name_key(asked)} if asked and not asked.strip().isdigit() else set())
    if header is not False:
        head, header = _above_one_column(head, header, known, notes)
    return open_delimited(
        itertools.chain([head], chunks),
        delimiter=delimiter,
        header=header,
        known_names=known,
        numbers=False,
        notes=notes,
    )


def _above_one_column(
    head: str, header: bool | None, known: set[str], notes: list[str]
) -> tuple[str, bool | None]:
    """Blanks the title above a single column, and says whether a name is left above it.

    Elsewhere a title is told by its width, which here is that of the rows.
    """
    lines = list(itertools.islice(io.StringIO(head, newline=""), _SAMPLE_LINES))
    filled = [i for i, line in enumerate(lines) if line.strip()]
    # Above integers any words stand out. Among other ids, only a known name does.
    words = list(itertools.takewhile(lambda i: not _LONE_INTEGER.fullmatch(lines[i]), filled))
    beneath = [lines[i] for i in filled[len(words) :]]
    if (
        0 < len(words) <= min(_TITLE_LINES, len(beneath))
        and all(map(_LONE_INTEGER.fullmatch, beneath))
        and all(any(map(str.isalpha, lines[i])) for i in (words[0], words[-1]))
    ):
        is_named = not _DELIMITER.search(lines[words[-1]])
        return without_title(head, len("".join(lines[: words[-1] + (not is_named)])), notes), is_named
    top = next((i for i in filled if " " not in lines[i].strip() or name_key(lines[i]) in known), 0)
    is_one_column = not any(map(_DELIMITER.search, lines[top:]))
    if 0 < top <= _TITLE_LINES and is_one_column and name_key(lines[top]) in known:
        return without_title(head, len("".join(lines[:top])), notes), True
    return head, header


def read_column(table: Tabular, asked: str | None, most: int) -> tuple[np.ndarray, np.ndarray, str]:
    """Returns the first `most` requests as indices, the int64 ids that they index, and the column's label."""
    import pyarrow.compute as pc

    index = _choose(table, asked)
    label, rows = table.label(index), 0
    vocabulary = Vocabulary(label, _FLAG)
    for block in table.blocks([index]):
        cells = block.columns[0][: most - rows]
        if table.delimiter is not None:
            cells = pc.ascii_trim(cells, " \t")
        vocabulary.add(cells, block.locate)
        if (rows := rows + len(cells)) == most:
            break
    if not rows:
        raise InputError("it has column names and no rows; give a file with one row for each request.")
    requests, names = vocabulary.finish(table.notes)
    ids = _as_integers(names)
    if ids is None:
        _check_names(table, names, label)
        ids = np.arange(len(names), dtype=np.int64)
    return requests, ids, label


def _choose(table: Tabular, asked: str | None) -> int:
    """As asked, else the only column of data, else the one with a usual name."""
    if asked is not None:
        return table.find(asked, _FLAG)
    keys = [name_key(name) for name in table.names or ()]
    data = [i for i in range(table.width) if not (keys and INDEX_NAME.fullmatch(keys[i]))]
    if table.width == 1 or len(data) == 1:
        return data[0] if data else 0
    usual = [i for i, key in enumerate(keys) if key in _USUAL_NAMES]
    if len(usual) != 1:
        raise InputError(
            f"the column of ids is not clear; set {_FLAG} to one of these: "
            f"{table.listing(range(table.width))}."
        )
    table.notes.append(f"Took {table.label(usual[0])} for the ids; {_FLAG} sets another column.")
    return usual[0]


def _matching(names: pa.Array, pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    return pc.match_substring_regex(names, pattern).to_numpy(zero_copy_only=False)


def _as_integers(names: pa.Array) -> np.ndarray | None:
    """The ids themselves, if each is a 64-bit integer in its one plain spelling."""
    import pyarrow as pa

    if _matching(names, _INTEGER).all():
        for kind in (pa.int64(), pa.uint64()):
            try:
                return names.cast(kind).to_numpy().view(np.int64)
            except pa.ArrowInvalid:
                continue
    return None


def _check_names(table: Tabular, names: pa.Array, label: str) -> None:
    """Any text is an id, so a wrong delimiter or a spreadsheet's rounding would otherwise pass unseen."""
    if table.width == 1 and 2 * (several := _matching(names, _SEVERAL_NUMBERS)).sum() > len(names):
        raise InputError(
            f"its lines hold several numbers, as in {shown(names[several.argmax()].as_py())}; put one id on "
            f"a line, or set --delimiter=space and {_FLAG}."
        )
    if rounded := rounded_ids(names, label):
        raise InputError(rounded[0])
    is_plain = _matching(names, _INTEGER)
    reason = (
        "64 bits cannot hold them" if is_plain.all() else f"one is {shown(names[is_plain.argmin()].as_py())}"
    )
    table.notes.append(f"Compared the ids in {label} as text and numbered them, as {reason}.")
