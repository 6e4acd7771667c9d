"""A pretrained model's tokenizer, chat template and stop tokens."""

import functools
import json
import re
from typing import Any, NoReturn

from jaxfront._errors import InputError
from jaxfront._jobs.generate import _pretrained
from jaxfront._jobs.generate._pretrained import Pretrained, llm_package

# A block of `transformers`' own, which marks the text to train on. It renders its body, as `with` does.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


class Tokenizer:
    """Works with `tokenizers` before and after its 1.0.

    Attributes:
        stop_tokens: Those with which the model ends its text.
    """

    def __init__(self, model: Pretrained) -> None:
        self._model = model
        path, tokenizers = model.require(_pretrained.TOKENIZER), llm_package("tokenizers")
        with model.blame(path.name):
            try:
                # Padding and truncation that were saved from training would change a prompt in silence.
                stored = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
                tokenizer = tokenizers.Tokenizer.from_str(json.dumps(stored))
                self._codec = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            except Exception as error:  # Before 1.0, the library raises a bare Exception.
                raise InputError(f"this is not a tokenizer ({error}); copy it again.") from None
        self._settings = model.settings(_pretrained.SPECIAL_TOKENS) | model.settings(
            _pretrained.TOKENIZER_CONFIG
        )
        self._template_text = self._find_template()
        self.stop_tokens = self._find_stop_tokens()

    @property
    def has_chat_template(self) -> bool:
        return self._template_text is not None

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model expects around plain text, such as Llama's first."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        """A conversation, up to where the assistant's answer begins.

        The template is not told the date, which would make tomorrow's run another.
        """
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = self._template
        try:
            text = template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **special
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(
                f"the model's chat template fails ({error}); change the conversation, or give --nochat."
            ) from None
        if not text.strip():
            raise InputError("the model's chat template gives no text; copy it again, or give --nochat.")
        return self._encode(text, add_special_tokens=False)

    def continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add. Alone, they would lose their leading space in some tokenizers."""
        before, whole = (
            self._codec.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + tokens)
        )
        if whole.startswith(before):
            return whole[len(before) :]
        return self._codec.decode(tokens, skip_special_tokens=True)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()  # Names a lone surrogate in far fewer words than the library does.
            return list(self._codec.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:
            raise InputError(f"the tokenizer refuses this prompt ({error}); change it.") from None

    def _find_template(self) -> str | None:
        if (path := self._model.folder / _pretrained.CHAT_TEMPLATE).is_file():
            return path.read_text(encoding="utf-8-sig", errors="replace")
        stored = self._settings.get("chat_template")
        if isinstance(stored, list):
            named = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
            stored = named.get("default", stored)
        if not isinstance(stored, str | None):
            with self._model.blame(_pretrained.TOKENIZER_CONFIG):
                raise InputError("chat_template is neither text nor a list with one named default; mend it.")
        return stored

    @functools.cached_property
    def _template(self) -> Any:
        """Runs in a sandbox, since it is a stranger's code."""

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        environment = llm_package("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals["raise_exception"] = refuse
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        try:
            return environment.from_string(_GENERATION_TAG.sub(r"\1with", self._template_text or ""))
        except llm_package("jinja2").TemplateError as error:
            raise InputError(f"the model's chat template cannot be read ({error}); give --nochat.") from None

    def _find_stop_tokens(self) -> frozenset[int]:
        for name in (_pretrained.GENERATION_CONFIG, _pretrained.CONFIG):
            if (stored := self._model.settings(name).get("eos_token_id")) is not None:
                tokens = stored if isinstance(stored, list) else [stored]
                if not all(type(token) is int for token in tokens):
                    with self._model.blame(name):
                        raise InputError(
                            f"eos_token_id is {stored!r}; give a token's number, or a list of them."
                        )
                return frozenset(tokens)
        return frozenset()
