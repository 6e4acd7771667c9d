"""Prompts as JSON Lines: on each line `prompt` or `messages`, and perhaps `id`, `seed` and settings."""

import json
from collections.abc import Iterable

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._jobs.generate.prompts._fields import setting_named
from jaxfront._jobs.generate.prompts._prompt import Entry

_FIELDS = {"prompt", "messages", "id", "seed"}
# Many templates drop a message of any other role without a word.
_ROLES = ("system", "user", "assistant", "tool")


def jsonl_entries(lines: dict[int, str], notes: list[str]) -> list[Entry]:
    """Takes the lines by their numbers."""
    entries = [(f"line {number}", _parse(number, line)) for number, line in lines.items()]
    others = {name for _, fields in entries for name in fields} - _FIELDS
    if unread := sorted(name for name in others if not setting_named(name)):
        notes.append(f"These fields of the prompts are not used: {', '.join(map(repr, unread)):.200}.")
    return entries


def _json_value(text: str) -> Json:
    """An object or a list, or None if the text is neither."""
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def is_request(line: str) -> bool:
    fields = _json_value(line)
    return isinstance(fields, dict) and ("prompt" in fields or "messages" in fields)


def is_json(text: str, lines: Iterable[str]) -> bool:
    """Whether the whole text is JSON, or each of its lines is an object."""
    return _json_value(text) is not None or all(isinstance(_json_value(line), dict) for line in lines)


def _is_message(message: Json) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _parse(number: int, line: str) -> dict[str, Json]:
    fields = _json_value(line)
    if not isinstance(fields, dict):
        raise InputError(
            f'line {number} is not a JSON object; write {{"prompt": "..."}} on each line, or give '
            f"{spell('jsonl', False)}."
        )
    prompt = fields.get("prompt")
    messages = fields.get("messages")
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
