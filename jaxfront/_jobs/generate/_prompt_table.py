"""Prompts as a spreadsheet or a data frame exports them: a column of them, and perhaps ids and seeds.

A line of plain text may hold any delimiter and any quote, whatever the file is called. So text is a table
only by its header or a flag.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxfront._errors import InputError
from jaxfront._io.tabular._columns import INDEX_NAME, Tabular, name_key, shown
from jaxfront._io.tabular._delimited import open_delimited
from jaxfront._io.tabular._layout import DELIMITERS, choose_delimiter, first_rows, usual_width, without_title
from jaxfront._io.tabular._records import Grammar, Record, is_blank
from jaxfront._io.tabular._vocabulary import Vocabulary

_PROMPT_NAMES = {"prompt", "prompts"}
_OTHER_PROMPT_NAMES = {"text", "question", "instruction", "query"}
_ID_NAMES = {"id", "promptid", "requestid"}
_SEED = "seed"
_TITLE_ROWS = 3
# No text has it, so each row is one cell, with its quotes undone.
_NO_DELIMITER = "\x1f"
_COLUMN_NAME = re.compile(r"\s*(\w[\w.-]*( \S+)?(?<![.!?:,]))?\s*")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")


class PromptFormat(NamedTuple):
    """How to read a file of prompts. The fields are flags of the command. Whatever is None is inferred."""

    encoding: str | None = None
    jsonl: bool | None = None
    table: bool | None = None
    prompt_column: str | None = None
    id_column: str | None = None
    delimiter: str | None = None
    header: bool | None = None

    def table_flags(self) -> list[str]:
        """Those that are given, and say that the file is a table."""
        names = ("prompt_column", "id_column", "delimiter", "header")
        return ["--table"] * bool(self.table) + [f"--{n}" for n in names if getattr(self, n) is not None]


def as_table(text: str, form: PromptFormat, has_table_name: bool, notes: list[str]) -> Tabular | None:
    """The table in `text`, whose lines end in LF, or None if it is plain text."""
    is_told = bool(form.table_flags())
    names = _PROMPT_NAMES | _OTHER_PROMPT_NAMES if is_told or has_table_name else _PROMPT_NAMES
    if form.prompt_column and not form.prompt_column.strip().isdigit():
        names = {name_key(form.prompt_column)}
    delimiter, header, known = form.delimiter, form.header, names | _ID_NAMES | {_SEED}
    found = None if header is False else _find_header(text, delimiter, names)
    if not is_told:
        if not found or not _is_surely_header(text, *found, has_table_name):
            if found or has_table_name:
                notes.append(
                    "Read every line as a prompt, with its commas and quotes; if the file is a table, give "
                    "--table, or --prompt_column and any --id_column."
                )
            return None
        line = shown(text[found[1].start : found[1].end].strip())
        notes.append(f"Read {line} as a table's header; --notable reads every line as a prompt.")
    if found:
        delimiter, row = found
        if len(row.cells) == 1:
            text, delimiter = without_title(text, row.start, notes), _NO_DELIMITER
        header, known = True, known | set(row.cells)
    elif not (splitting := [d for d in _delimiters(text, delimiter) if _splits_most_rows(text, d)]):
        delimiter, header = _NO_DELIMITER, bool(header)
        if form.header is None:
            notes.append("Read the first row as a prompt, not as a name; --header says otherwise.")
    elif len(splitting) == 1:
        delimiter = splitting[0]
    return open_delimited(
        [text], delimiter=delimiter, header=header, known_names=known, numbers=False, notes=notes
    )


def _is_surely_header(text: str, delimiter: str, row: Record, has_table_name: bool) -> bool:
    """Whether `row`, which has a name for prompts, is no prompt such as `Question:` or `Text, please`."""
    keys = set(map(name_key, row.cells))
    are_names = (_COLUMN_NAME.fullmatch(cell) or _is_index(name_key(cell), row) for cell in row.cells)
    if not all(are_names):
        return False
    rows = first_rows(text, Grammar(delimiter, padded=True))
    above = [other.cells for other in rows if other.start < row.start]
    beneath = [other.cells for other in rows if other.start > row.start and other.cells != row.cells]
    if len(row.cells) == 1:
        return has_table_name and (not above or keys <= _PROMPT_NAMES)
    if any(len(cells) == len(row.cells) and not is_blank(cells[1:]) for cells in above):
        return False
    if not keys.isdisjoint(_ID_NAMES | {_SEED}):
        return True
    has_index = _is_index(name_key(row.cells[0]), row)
    # A header's names are not found beneath it, as the labels in `Question|Why` would be.
    is_regular = beneath and all(len(c) == len(row.cells) and c[0] != row.cells[0] for c in beneath)
    is_prose = f"{delimiter} " in text[row.start : row.end] and keys.isdisjoint(_PROMPT_NAMES)
    return bool(is_regular) and not is_prose and (has_table_name or has_index or delimiter == "\t")


def _is_index(key: str, header: Record) -> bool:
    return key == name_key(header.cells[0]) and INDEX_NAME.fullmatch(key) is not None


def _delimiters(text: str, asked: str | None) -> tuple[str, ...]:
    return DELIMITERS if asked is None else (choose_delimiter(text, asked, known_names=(), numbers=False),)


def _find_header(text: str, asked: str | None, names: set[str]) -> tuple[str, Record] | None:
    """The widest of the first rows that has one of `names` as a cell, and the delimiter that shows it."""
    found = []
    for delimiter in _delimiters(text, asked):
        rows = first_rows(text, Grammar(delimiter, padded=True))
        for row in rows[: _TITLE_ROWS + 1]:
            # A sentence may well have the word between two commas.
            is_like_the_rest = len(row.cells) in (1, usual_width(rows)[0])
            if is_like_the_rest and not names.isdisjoint(map(name_key, row.cells)):
                found.append((delimiter, row))
    return max(found, key=lambda pair: len(pair[1].cells), default=None)


def _splits_most_rows(text: str, delimiter: str) -> bool:
    rows = first_rows(text, Grammar(delimiter))
    return 2 * usual_width(rows)[1] > len(rows)


def table_requests(table: Tabular, form: PromptFormat) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row's place and its fields, as a line of JSON would have them."""
    columns, rows = _choose(table, form), 0
    for block in table.blocks(list(columns.values())):
        cells = dict(zip(columns, block.columns, strict=True))
        fields = {"prompt": cells.pop("prompt").to_pylist()}
        for row, prompt in enumerate(fields["prompt"]):
            if not isinstance(prompt, str) or not prompt.strip():
                raise InputError(
                    f"{block.locate(row)} has no text in {table.label(columns['prompt'])}; fill in or remove "
                    "such rows, or choose another column with --prompt_column."
                )
        if "id" in cells:
            # Exact whatever their type in Parquet. Plain integers are integers, as in JSON, and 007 is not.
            vocabulary = Vocabulary(table.label(columns["id"]), "--id_column")
            vocabulary.add(cells["id"], block.locate)
            codes, ids = vocabulary.finish(table.notes)
            fields["id"] = list(map(_integer_if_plain, ids.take(codes).to_pylist()))
        if _SEED in cells:
            fields[_SEED] = list(map(_seed, cells[_SEED].to_pylist()))
        for values in zip(*fields.values(), strict=True):
            rows += 1
            yield f"row {rows}", dict(zip(fields, values, strict=True))


def _integer_if_plain(text: str) -> str | int:
    return int(text) if _INTEGER.fullmatch(text) else text


def _seed(cell: Any) -> Any:
    """A data frame makes floats of a column that has gaps."""
    text = "" if cell is None else str(cell).strip()
    return _integer_if_plain(re.sub(r"\A([0-9]{1,15})[.,]0+\Z", r"\1", text)) if text else None


def _choose(table: Tabular, form: PromptFormat) -> dict[str, int]:
    """The columns by field: as asked, else by a usual name. The prompts' may also be the only one left."""
    keys = [name_key(name) for name in table.names] if table.names else ["?"] * table.width
    asked = {"prompt": form.prompt_column, "id": form.id_column}
    columns = {
        field: table.find(name, f"--{field}_column") for field, name in asked.items() if name is not None
    }

    def free(names: set[str] | None = None) -> list[int]:
        indices = (i for i in range(table.width) if i not in columns.values())
        return [i for i in indices if (keys[i] in names if names else not INDEX_NAME.fullmatch(keys[i]))]

    if seeds := free({_SEED}):
        columns[_SEED] = seeds[0]
    if "id" not in columns and (ids := free(_ID_NAMES)):
        columns["id"] = _only(table, ids, "ids", "--id_column")
    if "prompt" not in columns:
        candidates = free(_PROMPT_NAMES) or free(_OTHER_PROMPT_NAMES) or free()
        columns["prompt"] = _only(table, candidates, "prompts", "--prompt_column")
    if unread := free():
        table.notes.append(
            f"Read the prompts from {table.label(columns['prompt'])}, and not these columns: "
            f"{table.listing(unread)}; --prompt_column and --id_column choose others."
        )
    return columns


def _only(table: Tabular, candidates: list[int], what: str, flag: str) -> int:
    if len(candidates) != 1:
        raise InputError(
            f"the column of {what} is not clear; set {flag} to one of these: "
            f"{table.listing(range(table.width))}."
        )
    return candidates[0]
