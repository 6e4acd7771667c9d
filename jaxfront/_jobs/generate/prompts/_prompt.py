"""A prompt, whatever the format of its file, and how it gets an id that no order of the file changes."""

import collections
import hashlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._jobs.generate.prompts._fields import setting_named

Entry = tuple[str, dict[str, Json]]
"""A request's place in its file, and its fields as a line of JSON would have them."""


class PromptFormat(NamedTuple):
    """How to read a file of prompts. Whatever is None is inferred."""

    encoding: str | None = None
    jsonl: bool | None = None
    table: bool | None = None
    prompt_column: str | None = None
    id_column: str | None = None
    delimiter: str | None = None
    header: bool | None = None

    def table_options(self) -> list[str]:
        """Those that are given, and say that the file is a table."""
        names = ("prompt_column", "id_column", "delimiter", "header")
        given = [spell(name) for name in names if getattr(self, name) is not None]
        return [spell("table", True), *given] if self.table else given


class Prompt(NamedTuple):
    """One request, whose `content` is text or a conversation's messages, and whose `place` is like "line 7".

    `seed` is None unless the file gives one. `settings` are its other fields that would change the answer.
    """

    id: str | int
    place: str
    content: str | list[dict[str, Json]]
    seed: int | None
    settings: dict[str, Json]


def named_prompts(entries: Iterable[Entry]) -> list[Prompt]:
    """The prompts, each with an id of its own."""
    repeats: collections.Counter[str] = collections.Counter()
    prompts: dict[str | int, Prompt] = {}
    for place, fields in entries:
        content = fields.get("messages") or fields["prompt"]
        if (seed := fields.get("seed")) is not None:
            whole_number(f'{place}: "seed"', seed, minimum=0)
        if (id := fields.get("id")) is None:
            hashed = content if seed is None else [content, seed]
            digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:12]
            repeats[digest] += 1
            id = f"{digest}-{repeats[digest]}" if repeats[digest] > 1 else digest
        if id in prompts:
            raise InputError(f"{prompts[id].place} and {place} both have the id {id!r}; change one.")
        settings = {name: value for name, value in fields.items() if setting_named(name)}
        prompts[id] = Prompt(id, place, content, seed, settings)
    return list(prompts.values())
