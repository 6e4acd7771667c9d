"""Reads prompts, one to a line: as they are, or as JSON objects."""

import collections
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxfront._errors import InputError, whole_number
from jaxfront.io._decoding import text_chunks
from jaxfront.io._stream import open_stream

_LINE_END = re.compile(r"\r\n|\r|\n")
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?\Z", re.IGNORECASE)
_FIELDS = {"prompt", "messages", "id", "seed"}
# Many templates drop a message of any other role without a word.
_ROLES = ("system", "user", "assistant", "tool")


class Prompt(NamedTuple):
    """`content` is text, or a conversation's messages. `seed` is None unless the file gives one."""

    id: str | int
    line: int
    content: str | list[dict[str, Any]]
    seed: int | None


def read_prompts(path: str, *, encoding: str | None, jsonl: bool | None, notes: list[str]) -> list[Prompt]:
    """Blank lines are skipped. With `jsonl` None, the file's name or any line that is a request decides."""
    with open_stream(path, flag="--prompts") as (stream, _):
        text = "".join(text_chunks(stream, encoding, notes, formats="plain text"))
        lines = {number: line for number, line in enumerate(_LINE_END.split(text), 1) if line.strip()}
        if not lines:
            raise InputError("there are no prompts in it; write one on each line.")
        if blank := max(lines) - len(lines):
            notes.append(f"Skipped {blank:,} blank line{'s' * (blank > 1)} among the prompts.")
        if jsonl is None:
            jsonl = bool(_JSON_NAME.search(path)) or any(map(_is_request, lines.values()))
        if not jsonl:
            return named_prompts((number, {"prompt": line}) for number, line in lines.items())
        requests = {number: _parse(number, line) for number, line in lines.items()}
        if unread := sorted({name for request in requests.values() for name in request} - _FIELDS):
            notes.append(f"These fields of the prompts are not used: {', '.join(map(repr, unread)):.200}.")
        return named_prompts(requests.items())


def named_prompts(requests: Iterable[tuple[int, dict[str, Any]]]) -> list[Prompt]:
    """Takes lines' numbers and fields. A default id follows from the content, so no order changes it."""
    repeats: collections.Counter[str] = collections.Counter()
    prompts: dict[str | int, Prompt] = {}
    for line, fields in requests:
        content, seed, id = fields.get("messages") or fields["prompt"], fields.get("seed"), fields.get("id")
        if id is None:
            named = content if seed is None else [content, seed]
            id = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:12]
            repeats[id] += 1
            id = f"{id}-{repeats[id]}" if repeats[id] > 1 else id
        if id in prompts:
            raise InputError(f"lines {prompts[id].line} and {line} both have the id {id!r}; change one.")
        prompts[id] = Prompt(id, line, content, seed)
    return list(prompts.values())


def _is_request(line: str) -> bool:
    if not line.lstrip().startswith("{"):
        return False
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and ("prompt" in fields or "messages" in fields)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _parse(number: int, line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError(
            f'line {number} is not a JSON object; write {{"prompt": "..."}} on each line, or give --nojsonl.'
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
    if fields.get("seed") is not None:
        whole_number(f'line {number}: "seed"', fields["seed"], minimum=0)
    return fields
