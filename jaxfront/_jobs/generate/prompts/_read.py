"""Tells the format of a file of prompts. What is neither JSON Lines nor a table has a prompt on each line."""

import re
from collections.abc import Iterable

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.files._stream import open_stream, suffix_of
from jaxfront._io.files._text import split_lines, whole_text
from jaxfront._io.tabular._columns import Tabular, TextFormat
from jaxfront._io.tabular._open import open_content
from jaxfront._jobs.generate.prompts._jsonl import is_json, is_request, jsonl_entries
from jaxfront._jobs.generate.prompts._prompt import Entry, Prompt, PromptFormat, named_prompts
from jaxfront._jobs.generate.prompts._table import as_table, table_entries

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?\Z", re.IGNORECASE)
_TABLE_SUFFIXES = (".csv", ".tsv")
# Markdown's code fence or rule, and the start of rich text or of a web page.
_MARKUP = re.compile(r"(```+|~~~+)\s?[\w+-]*|[|: ]*---[-|: ]*|===+|\{\\rtf.*|<!doctype html>", re.IGNORECASE)


def read_prompts(path: str, form: PromptFormat, notes: list[str]) -> tuple[list[Prompt], bool]:
    """Returns the prompts, and whether the file is a table. Blank lines are skipped."""
    if form.table_options() and (form.jsonl or form.table is False):
        other = spell("jsonl", True) if form.jsonl else spell("table", False)
        raise InputError(
            f"{form.table_options()[0]} is for a table, and {other} says there is none. Leave out one."
        )
    text_format = TextFormat(encoding=form.encoding)
    with open_stream(path) as (stream, _), open_content(stream, text_format, notes, any_text=True) as content:
        found = content if isinstance(content, Tabular) else _in_text(whole_text(content), path, form, notes)
        prompts = _in_table(found, form) if isinstance(found, Tabular) else named_prompts(found)
    notes[:] = dict.fromkeys(notes)
    return prompts, isinstance(found, Tabular)


def _in_table(table: Tabular, form: PromptFormat) -> list[Prompt]:
    try:
        prompts = named_prompts(table_entries(table, form))
    except InputError as error:
        is_inferred = table.delimiter and not form.table_options()
        hint = f" If it is no table, give {spell('table', False)}." if is_inferred else ""
        raise InputError(f"{error}{hint}") from None
    if not prompts:
        raise InputError("it has column names and no prompts; write one in each row.")
    return prompts


def _in_text(text: str, path: str, form: PromptFormat, notes: list[str]) -> Tabular | list[Entry]:
    every_line = split_lines(text)
    # Files that were joined keep their byte-order marks.
    unmarked = every_line if form.table is False else [line.removeprefix("\ufeff") for line in every_line]
    lines = {number: line for number, line in enumerate(unmarked, 1) if line.strip()}
    if not lines:
        raise InputError("there are no prompts in it; write one on each line.")
    is_jsonl = _is_jsonl(text, list(lines.values()), path, form)
    if not is_jsonl and form.table is not False:
        if form.table is None:  # A table's quoted cells may hold markup, but its last line is no such cell.
            _refuse_markup([max(lines.items())])
        has_table_name = suffix_of(path) in _TABLE_SUFFIXES
        if table := as_table(every_line, form, has_table_name, notes):
            return table
        _refuse_markup(lines.items())
    if blank := max(lines) - len(lines):
        notes.append(f"Skipped {blank:,} blank line{'s' * (blank > 1)} among the prompts.")
    if is_jsonl:
        return jsonl_entries(lines, notes)
    return [(f"line {number}", {"prompt": line}) for number, line in lines.items()]


def _is_jsonl(text: str, lines: list[str], path: str, form: PromptFormat) -> bool:
    """Unless `form` says, the file's name shows it, or any line that is a request."""
    if form.jsonl is not None or form.table_options():
        return bool(form.jsonl)
    if _JSON_NAME.search(path) or any(map(is_request, lines)):
        return True
    if form.table is None and is_json(text, lines):
        raise InputError(
            'this is JSON, but no line of it has "prompt" or "messages"; write {"prompt": "..."} on each '
            f"line, or give {spell('jsonl', False)} to read every line as it is."
        )
    return False


def _refuse_markup(lines: Iterable[tuple[int, str]]) -> None:
    for number, line in lines:
        if _MARKUP.fullmatch(line.strip()):
            raise InputError(
                f"line {number} ({shown(line)}) looks like markup, not a prompt; save plain lines, CSV or "
                f"JSON Lines (for prompts of several lines), or give {spell('table', False)} to read every "
                "line as it is."
            )
