"""Decides which columns of a table are a matrix's dimensions, by the rules that `open_matrix` gives."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix.decoded._vectors import VECTOR, VectorColumn, is_vector
from jaxfront._io.tabular._cells import is_number, is_text, matching
from jaxfront._io.tabular._columns import Tabular, is_index_name

if TYPE_CHECKING:
    import pyarrow as pa

_VECTOR_NAME = re.compile(r"(?i)(.*[\W_])?(embeddings?|emb|vectors?|vec)")
# A fraction as text, one after its index as LIBSVM writes it, or several in a row.
_FRACTIONS = r"^(\d+:)?-?\d+\.\d+([eE][-+]?\d+)?$|(\d\.\d+([eE][-+]?\d+)?[,; ]+-?){3}\d"
_SAMPLE_ROWS = 25
_SAMPLE_CELLS = 20_000
_FEWEST_SAMPLE_ROWS = 5
# Names of columns that say which row this is, or which class it has: `id`, `user_id`, `userId`, `label`.
_KEY_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|uid|key|label|class|target|cluster))|.*[a-z]I[dD]")
# What was meant as a number, if perhaps none: `$1,200`, `(5)`, `12%`, `NA`. To drop it would hide a fault.
_MEANT_AS_NUMBER = r"(?i)^[^\pL\pN]*(\d[\d.,'’\pZ]*(e[-+]?\d+)?|nan?|n/a|null|none|inf(inity)?)?[^\pL\pN]*$"  # noqa: RUF001


def selected(table: Tabular, reading: Reading) -> list[int]:
    """The columns that `select` names, each by name, by position from 1, or as `first:last`."""
    names = table.names or ()
    option = spell("select")
    counts = collections.Counter(names)
    places = {name: index for index, name in enumerate(names) if counts[name] == 1}
    indices: list[int] = []
    for part in reading.selected(names):
        first, colon, last = part.partition(":")
        if not colon or part in counts:
            indices.append(places[part] if part in places else table.find(part, "select"))
            continue
        start = table.find(first, "select") if first.strip() else 0
        stop = table.find(last, "select") + 1 if last.strip() else table.width
        if stop <= start:
            raise InputError(f"in {option}, the range {part!r} runs backwards; give first:last.")
        indices += range(start, stop)
    if twice := [index for index, count in collections.Counter(indices).items() if count > 1]:
        raise InputError(f"{table.label(twice[0])} is in {option} twice; give each column once.")
    return indices


def as_selection(indices: Sequence[int]) -> str:
    """The value of `select` that takes these columns, such as `1,3:9`."""
    runs = np.split(np.add(indices, 1), np.flatnonzero(np.diff(indices) != 1) + 1)
    return ",".join(f"{run[0]}:{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def worth_reading(table: Tabular) -> list[int]:
    """The columns that may hold numbers. A column of text may hold vectors, unless one has that type."""
    if table.types is None:
        return list(range(table.width))
    has_vectors = any(map(is_vector, table.types))
    return [
        index
        for index, kind in enumerate(table.types)
        if is_vector(kind) or is_number(kind) or (is_text(kind) and not has_vectors)
    ]


def vectors_among(top: dict[int, pa.Array]) -> list[int]:
    """The columns in which a cell is a whole vector, going by their `top` rows."""
    texts = _texts(top)
    typed = [index for index, column in top.items() if index not in texts and is_vector(column.type)]
    return sorted([*typed, *_mostly(texts, VECTOR)])


def dimensions(table: Tabular, top: dict[int, pa.Array], *, strict: bool) -> list[int]:
    """The one column of vectors or else those of numbers, judged by their `top` rows, without the keys."""
    option = spell("select")
    vectors = vectors_among(top)
    if len(vectors) > 1:
        raise InputError(f"several columns hold vectors ({table.listing(vectors)}); choose with {option}.")
    numbers = [i for i in sorted(_numbers_among(table, top) - set(vectors)) if not _is_key(table, i)]
    if vectors:
        chosen = _vectors_or_numbers(table, top, vectors[0], numbers, strict=strict)
    elif not numbers:
        raise no_numbers(table)
    else:
        chosen = numbers
        if strict:
            _check_left_out(table, _texts(top), chosen)
    if others := sorted(set(range(table.width)) - set(chosen)):
        did, these = ("Took only", chosen) if len(chosen) < len(others) else ("Left out", others)
        table.notes.append(f"{did} these columns: {table.listing(these)}; {option} chooses others.")
    return chosen


def _numbers_among(table: Tabular, top: dict[int, pa.Array]) -> set[int]:
    texts = _texts(top)
    if table.types is not None:
        return top.keys() - texts.keys()
    # A nameless column of blanks is what a delimiter at the end of each row leaves.
    nameless = {i: cells for i, cells in texts.items() if not (table.names and table.names[i].strip())}
    return _mostly(texts, _MEANT_AS_NUMBER) - _mostly(nameless, r"^\s*$", share=1)


def _vectors_or_numbers(
    table: Tabular, top: dict[int, pa.Array], vectors: int, numbers: list[int], *, strict: bool
) -> list[int]:
    """The column of `vectors`, unless the `numbers` beside it give at least as many dimensions."""
    if len(numbers) < 2 or not 0 < VectorColumn(top[vectors]).length <= len(numbers):
        return [vectors]
    if strict:
        raise InputError(
            f"the dimensions could be the short vectors in {table.label(vectors)}, or the numbers beside "
            f"them; choose with {spell('select', as_selection([vectors]))} or "
            f"{spell('select', as_selection(numbers))}."
        )
    is_list = str(top[vectors][0].as_py()).lstrip().startswith("[")  # And no pair such as (48.8, 2.3)
    return [vectors] if is_list else numbers


def no_numbers(table: Tabular) -> InputError:
    hint = "" if table.types else f" If the cells are split wrongly, set {spell('delimiter')}."
    return InputError(
        f"no column holds numbers, other than keys; choose with {spell('select')} from these: "
        f"{table.listing()}.{hint}"
    )


def _check_left_out(table: Tabular, texts: dict[int, pa.Array], chosen: list[int]) -> None:
    """Refuses to drop what may be dimensions in another type: one-hot booleans, text, or packed vectors."""
    texts = {index: texts[index] for index in texts.keys() - chosen}
    booleans = _mostly(texts, r"(?i)^\s*(true|false)\s*$", share=1)
    booleans |= {index for index, kind in enumerate(table.types or ()) if str(kind) == "bool"}
    doubtful = _mostly(texts, _FRACTIONS, share=1)
    doubtful |= {i for i, name in enumerate(table.names or ()) if _VECTOR_NAME.fullmatch(name)} - set(chosen)
    doubtful |= booleans if len(booleans) > 1 else set()
    if found := [index for index in sorted(doubtful) if not _is_key(table, index)]:
        raise InputError(
            f"these columns could be dimensions, but are not stored as numbers: {table.listing(found)}; "
            f"save them as numbers, or leave them out with {spell('select', as_selection(chosen))}."
        )


def _is_key(table: Tabular, index: int) -> bool:
    if not table.names:
        return False
    name = table.names[index].strip()
    if not name:
        return index == 0  # Where pandas and R put their index.
    return name in table.index_names or is_index_name(name) or bool(_KEY_NAME.fullmatch(name))


def _texts(top: dict[int, pa.Array]) -> dict[int, pa.Array]:
    import pyarrow as pa

    kinds = (pa.StringArray, pa.LargeStringArray)
    return {index: column for index, column in top.items() if isinstance(column, kinds)}


def _mostly(texts: dict[int, pa.Array], pattern: str, share: float = 0.5) -> set[int]:
    """The columns in which this `share` of a sample matches. One call to Arrow judges them all."""
    import pyarrow as pa

    if not texts:
        return set()
    columns = [column.slice(0, 200) for column in texts.values()]
    if len({type(column) for column in columns}) > 1:
        columns = [column.cast(pa.large_string()) for column in columns]
    rows = len(columns[0])
    count = min(rows, _SAMPLE_ROWS, max(_SAMPLE_CELLS // len(columns), _FEWEST_SAMPLE_ROWS))
    sample = np.linspace(0, rows - 1, count).astype(np.int64)
    cells = pa.concat_arrays(columns).take((rows * np.arange(len(columns))[:, None] + sample).ravel())
    matches = matching(cells.fill_null(""), pattern)
    shares = matches.reshape(len(columns), -1).mean(1)
    return {index for index, found in zip(texts, shares, strict=True) if found >= share}
