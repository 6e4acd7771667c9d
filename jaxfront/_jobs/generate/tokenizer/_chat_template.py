"""A model's chat template, with the variables, functions and tags that `transformers` gives it."""

import datetime
import functools
import json
import re
from typing import TYPE_CHECKING, NoReturn

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._io.files._stream import open_stream
from jaxfront._jobs.generate.model import _pretrained
from jaxfront._jobs.generate.model._pretrained import Pretrained, llm_package

if TYPE_CHECKING:
    import jinja2

Message = dict[str, Json]

_CLOCK = "strftime_now"
# A block of `transformers`' own, which marks the text to train on. It renders its body, as `with` does.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def find_template(model: Pretrained) -> str | None:
    if (path := model.folder / _pretrained.CHAT_TEMPLATE).is_file():
        with open_stream(path) as (stream, _):
            try:
                return stream.read().decode("utf-8-sig")
            except UnicodeDecodeError:
                raise InputError("this is not UTF-8 text; save it so.") from None
    stored = model.settings(_pretrained.TOKENIZER_CONFIG).get("chat_template")
    if isinstance(stored, list):
        stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
    if isinstance(stored, dict):
        stored = stored.get("default", stored)
    if not isinstance(stored, str | None):
        with model.blame(_pretrained.TOKENIZER_CONFIG):
            raise InputError("chat_template is neither text nor a list with one named default; mend it.")
    return stored


def as_templates_expect(message: Message) -> Message:
    """Without null fields, and with any reasoning under both names by which templates read it."""
    message = {name: value for name, value in message.items() if value is not None}
    for name in _REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


class ChatTemplate:
    """Runs in a sandbox, since it is a stranger's code. `variables` are the special tokens."""

    def __init__(self, text: str, variables: dict[str, str]) -> None:
        self._text = text
        self._variables = variables

    @property
    def asks_for_date(self) -> bool:
        return _CLOCK in self._text

    def render(self, messages: list[Message], now: datetime.datetime | None) -> str:
        """The conversation, up to where the assistant's answer begins."""
        template = self._compiled
        clock = {_CLOCK: lambda format: now.strftime(format)} if now else {}
        fixed = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            text = template.render(self._variables | clock | fixed, messages=messages)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(
                f"the model's chat template fails ({error}); change the conversation, or give "
                f"{spell('chat', False)}."
            ) from None
        if not text.strip():
            raise InputError(
                f"the model's chat template gives no text; copy it again, or give {spell('chat', False)}."
            )
        return text

    def refuse_dropped(self, messages: list[Message], now: datetime.datetime | None, text: str) -> None:
        """A template that knows no system or tool messages may pass over them. It gave `text`."""
        for index, message in enumerate(messages):
            if message["role"] in ("system", "tool") and message["content"].strip():
                changed = message | {"content": f"x{message['content']}"}
                if self.render([*messages[:index], changed, *messages[index + 1 :]], now) == text:
                    raise InputError(
                        f"the model's chat template leaves out the {message['role']} message; put its text "
                        "in a user's message."
                    )

    @functools.cached_property
    def _compiled(self) -> "jinja2.Template":
        environment = llm_package("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals["raise_exception"] = _raise_exception
        environment.filters["tojson"] = _to_json
        try:
            return environment.from_string(_GENERATION_TAG.sub(r"\1with", self._text))
        except llm_package("jinja2").TemplateError as error:
            raise InputError(
                f"the model's chat template cannot be read ({error}); give {spell('chat', False)}."
            ) from None


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Json, ensure_ascii: bool = False, indent: int | str | None = None, **layout: Json) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)
