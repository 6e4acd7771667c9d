"""Reads prompts: one to a line as they are, one to a line as JSON objects, or a column of a table."""

import json
import re
from collections.abc import Iterable
from typing import Any

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.files._stream import open_stream, suffix_of
from jaxfront._io.files._text import split_lines, whole_text
from jaxfront._io.tabular._columns import Tabular, TextFormat
from jaxfront._io.tabular._open import open_content
from jaxfront._jobs.generate.prompts._fields import setting_named
from jaxfront._jobs.generate.prompts._prompt import Prompt, PromptFormat, named_prompts
from jaxfront._jobs.generate.prompts._table import as_table, table_requests

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?\Z", re.IGNORECASE)
_TABLE_SUFFIXES = (".csv", ".tsv")
# Markdown's code fence or rule, and the start of rich text or of a web page.
_MARKUP = re.compile(r"(```+|~~~+)\s?[\w+-]*|[|: ]*---[-|: ]*|===+|\{\\rtf.*|<!doctype html>", re.IGNORECASE)
_FIELDS = {"prompt", "messages", "id", "seed"}
# Many templates drop a message of any other role without a word.
_ROLES = ("system", "user", "assistant", "tool")


def read_prompts(path: str, form: PromptFormat, notes: list[str]) -> tuple[list[Prompt], bool]:
    """Returns the prompts, and whether the file is a table. Blank lines are skipped."""
    text_format = TextFormat(form.delimiter, form.encoding, header=form.header)
    if form.table_options() and (form.jsonl or form.table is False):
        other = spell("jsonl", True) if form.jsonl else spell("table", False)
        raise InputError(
            f"{form.table_options()[0]} is for a table, and {other} says there is none. Leave out one."
        )
    with open_stream(path) as (stream, _), open_content(stream, text_format, notes, any_text=True) as content:
        found = content if isinstance(content, Tabular) else _in_text(whole_text(content), path, form, notes)
        try:
            prompts = named_prompts(table_requests(found, form) if isinstance(found, Tabular) else found)
        except InputError as error:
            is_guess = isinstance(found, Tabular) and found.delimiter and not form.table_options()
            hint = f" If it is no table, give {spell('table', False)}." if is_guess else ""
            raise InputError(f"{error}{hint}") from None
        if not prompts:
            raise InputError("it has column names and no prompts; write one in each row.")
    notes[:] = dict.fromkeys(notes)
    return prompts, isinstance(found, Tabular)


def _in_text(
    text: str, path: str, form: PromptFormat, notes: list[str]
) -> Tabular | list[tuple[str, dict[str, Any]]]:
    """Unless `form` says, the file's name or any line that is a request shows JSON Lines."""
    every_line = split_lines(text)
    # Files that were joined keep their byte-order marks.
    unmarked = every_line if form.table is False else [line.removeprefix("\ufeff") for line in every_line]
    lines = {number: line for number, line in enumerate(unmarked, 1) if line.strip()}
    if not lines:
        raise InputError("there are no prompts in it; write one on each line.")
    jsonl = form.jsonl
    if jsonl is None and not form.table_options():
        jsonl = bool(_JSON_NAME.search(path)) or any(map(_is_request, lines.values()))
        if not jsonl and form.table is None and _is_json(text, lines.values()):
            raise InputError(
                'this is JSON, but no line of it has "prompt" or "messages"; write {"prompt": "..."} on each '
                f"line, or give {spell('jsonl', False)} to read every line as it is."
            )
    if not jsonl and form.table is not False:
        if form.table is None:  # A table's quoted cells may hold markup, but its last line is no such cell.
            _refuse_markup([max(lines.items())])
        has_table_name = suffix_of(path) in _TABLE_SUFFIXES
        if table := as_table(every_line, form, has_table_name, notes):
            return table
        _refuse_markup(lines.items())
    if blank := max(lines) - len(lines):
        notes.append(f"Skipped {blank:,} blank line{'s' * (blank > 1)} among the prompts.")
    requests = [(f"line {n}", _parse(n, line) if jsonl else {"prompt": line}) for n, line in lines.items()]
    others = {name for _, fields in requests for name in fields} - _FIELDS
    if unread := sorted(name for name in others if not setting_named(name)):
        notes.append(f"These fields of the prompts are not used: {', '.join(map(repr, unread)):.200}.")
    return requests


def _refuse_markup(lines: Iterable[tuple[int, str]]) -> None:
    for number, line in lines:
        if _MARKUP.fullmatch(line.strip()):
            raise InputError(
                f"line {number} ({shown(line)}) looks like markup, not a prompt; save plain lines, CSV or "
                f"JSON Lines (for prompts of several lines), or give {spell('table', False)} to read every "
                "line as it is."
            )


def _json_value(text: str) -> Any:
    """An object or a list, or None if the text is neither."""
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _is_request(line: str) -> bool:
    fields = _json_value(line)
    return isinstance(fields, dict) and ("prompt" in fields or "messages" in fields)


def _is_json(text: str, lines: Iterable[str]) -> bool:
    return _json_value(text) is not None or all(isinstance(_json_value(line), dict) for line in lines)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _parse(number: int, line: str) -> dict[str, Any]:
    fields = _json_value(line)
    if not isinstance(fields, dict):
        raise InputError(
            f'line {number} is not a JSON object; write {{"prompt": "..."}} on each line, or give '
            f"{spell('jsonl', False)}."
        )
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if (prompt is None) == (messages is None):
        raise InputError(f'line {number} needs "prompt" or "messages", and not both; give one.')
    if messages is None and not isinstance(prompt, str):
        raise InputError(f'line {number}: "prompt" is {prompt!r:.60}; give text.')
    if prompt is None and not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise InputError(
            f'line {number}: give "messages" as a list of objects with "role" and "content" text.'
        )
    for message in messages or []:
        if message["role"] not in _ROLES:
            raise InputError(f'line {number}: "role" is {message["role"]!r:.60}; give {" or ".join(_ROLES)}.')
    if type(fields.get("id")) not in (str, int, type(None)):
        raise InputError(f'line {number}: "id" is {fields["id"]!r:.60}; give text or an integer.')
    return fields
