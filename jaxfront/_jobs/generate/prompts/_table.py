"""Prompts as a spreadsheet or a data frame exports them: a column of them, and perhaps ids and settings."""

import re
from collections.abc import Iterator

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._io._messages import shown
from jaxfront._io.tabular._columns import Block, Expected, Tabular, TextFormat, is_index_name, name_key
from jaxfront._io.tabular._meanings import refuse_other_meaning
from jaxfront._io.tabular.delimited._header import header_options, title_note
from jaxfront._io.tabular.delimited._open import open_delimited
from jaxfront._io.tabular.ids._vocabulary import PLAIN_INTEGER, Vocabulary
from jaxfront._jobs.generate.prompts import _header
from jaxfront._jobs.generate.prompts._fields import TEXT_SETTINGS, setting_named
from jaxfront._jobs.generate.prompts._header import ID_NAMES, NO_DELIMITER, OTHER_PROMPT_NAMES, PROMPT_NAMES
from jaxfront._jobs.generate.prompts._prompt import Entry, PromptFormat

_SEED = "seed"


def as_table(lines: list[str], form: PromptFormat, has_table_name: bool, notes: list[str]) -> Tabular | None:
    """The table in `lines`, or None if they are plain text."""
    names = PROMPT_NAMES | OTHER_PROMPT_NAMES | ID_NAMES
    if form.prompt_column and not form.prompt_column.strip().isdigit():
        names = frozenset({name_key(form.prompt_column)})
    found = None if form.header is False else _header.find_header(lines, names)
    if not form.table_options() and not _is_table(lines, found, has_table_name):
        return None
    if found:
        if title := "\n".join(lines[: found.line]).strip():
            notes.append(title_note(title, found.line))
        lines = [""] * found.line + lines[found.line :]  # The others keep their numbers.
        delimiter: str | None = NO_DELIMITER if len(found.cells) == 1 else form.delimiter or found.delimiter
        header: bool | None = True
    else:
        delimiter, header = _without_known_header(lines, form)
    known = names | ID_NAMES | {_SEED} | set(found.cells if found else ())
    text = "\n".join([*lines, ""])
    return open_delimited([text], TextFormat(delimiter, header=header), Expected(known), notes)


def _is_table(lines: list[str], found: _header.Header | None, has_table_name: bool) -> bool:
    """Raises if the file does not show it."""
    if found and _header.could_be_header(found):
        if _header.is_surely_header(found, has_table_name):
            return True
        sign: str | None = f"line {found.line + 1} ({shown(lines[found.line])}) could be a header"
    else:
        sign = _header.sign_of_table(lines) if has_table_name else None
    if sign:
        raise InputError(
            f"this could be a table or a prompt on each line, since {sign}; give {spell('table', True)}, or "
            f"{spell('prompt_column')} and any {spell('id_column')}, for a table, or {spell('table', False)} "
            "to read every line as it is."
        )
    return False


def _without_known_header(lines: list[str], form: PromptFormat) -> tuple[str | None, bool | None]:
    """The delimiter, and whether there is a header. What is None is left to the reader of tables."""
    if form.delimiter is not None:
        return form.delimiter, form.header
    if splitting := _header.splitting_delimiters(lines):
        return splitting[0] if len(splitting) == 1 else None, form.header
    if form.header is None and (sign := _header.first_line_as_name(lines)):
        raise InputError(f"{sign} or a prompt; say which with {header_options()}.")
    return NO_DELIMITER, bool(form.header)


def table_entries(table: Tabular, form: PromptFormat) -> Iterator[Entry]:
    columns = _choose(table, form)
    rows = 0
    for block in table.blocks(list(columns.values())):
        fields = _fields(table, columns, block)
        for values in zip(*fields.values(), strict=True):
            rows += 1
            yield f"row {rows}", dict(zip(fields, values, strict=True))


def _fields(table: Tabular, columns: dict[str, int], block: Block) -> dict[str, list[Json]]:
    """Each field's value in each row, with the type that JSON would give it."""
    cells = dict(zip(columns, block.columns, strict=True))
    fields = {"prompt": cells.pop("prompt").to_pylist()}
    for row, prompt in enumerate(fields["prompt"]):
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError(
                f"{block.locate(row)} has no text in {table.label(columns['prompt'])}; fill in or remove "
                f"such rows, or choose another column with {spell('prompt_column')}."
            )
    if "id" in cells:
        # Exact whatever their type in Parquet. Plain integers are integers, as in JSON, and 007 is not.
        vocabulary = Vocabulary(table.label(columns["id"]), "id_column", "as_written")
        vocabulary.add(cells.pop("id"), block.locate)
        codes, ids = vocabulary.finish(table.notes)
        fields["id"] = list(map(_integer_if_plain, ids.take(codes).to_pylist()))
    for name, column in cells.items():
        is_text = setting_named(name) in TEXT_SETTINGS
        fields[name] = [cell if is_text else _value(cell) for cell in column.to_pylist()]
    return fields


def _integer_if_plain(text: str) -> str | int:
    return int(text) if re.fullmatch(PLAIN_INTEGER, text) else text


def _value(cell: object) -> Json:
    """A number or a truth value. A data frame makes floats of integers in a column that has gaps."""
    text = "" if cell is None else str(cell).strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?[0-9]{1,15}\.[0-9]*[1-9][0-9]*|0,[0-9]+", text):
        return float(text.replace(",", "."))
    return _integer_if_plain(re.sub(r"\A([0-9]{1,15})(\.0+|,00?)\Z", r"\1", text)) if text else None


def _choose(table: Tabular, form: PromptFormat) -> dict[str, int]:
    """The columns by field: as asked, else by a usual name. The prompts' may also be the only one left."""
    columns = {}
    if form.prompt_column is not None:
        columns["prompt"] = table.find(form.prompt_column, "prompt_column")
    if form.id_column is not None:
        columns["id"] = table.find(form.id_column, "id_column")
    data = [index for index in range(table.width) if not (table.names and is_index_name(table.names[index]))]

    def free(indices: list[int]) -> list[int]:
        return [index for index in indices if index not in columns.values()]

    if seeds := free(table.named({_SEED})):
        columns[_SEED] = seeds[0]
    if "id" not in columns and (ids := free(table.named(ID_NAMES))):
        columns["id"] = table.only(ids, "ids", "id_column")
    if "prompt" not in columns:
        named = free(table.named(PROMPT_NAMES)) or free(table.named(OTHER_PROMPT_NAMES))
        columns["prompt"] = table.only(named or free(data), "prompts", "prompt_column")
        refuse_other_meaning(table, columns["prompt"], "prompts", "prompt_column")
    if names := table.names:
        columns |= {names[index].strip(): index for index in free(data) if setting_named(names[index])}
    if unread := free(data):
        table.notes.append(
            f"Read the prompts from {table.label(columns['prompt'])}, and not these columns: "
            f"{table.listing(unread)}."
        )
    return columns
