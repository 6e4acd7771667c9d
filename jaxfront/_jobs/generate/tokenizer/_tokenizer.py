"""A pretrained model's tokenizer, chat template and stop tokens."""

import datetime
import json
from typing import Protocol

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._jobs.generate.model import _pretrained
from jaxfront._jobs.generate.model._pretrained import Pretrained, llm_package
from jaxfront._jobs.generate.tokenizer._chat_template import (
    ChatTemplate,
    Message,
    as_templates_expect,
    find_template,
)
from jaxfront._jobs.generate.tokenizer._settings import with_settings, without_settings

# What `clean_up_tokenization_spaces` joins to the word before, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class _Encoding(Protocol):
    ids: list[int]


class _Codec(Protocol):
    """What the tokenizers of `tokenizers` have in common, before and after its 1.0."""

    def encode(self, text: str, /, **options: bool) -> _Encoding: ...

    def decode(self, tokens: list[int], /, *, skip_special_tokens: bool) -> str: ...

    def token_to_id(self, token: str, /) -> int: ...


class Tokenizer:
    """Works with `tokenizers` before and after its 1.0. Without `settings`, `tokenizer.json` alone encodes.

    Attributes:
        template: The chat template, if the model has one.
        stop_tokens: Those with which the model ends its text.
    """

    def __init__(self, model: Pretrained, *, settings: bool = True) -> None:
        self._model = model
        self._has_settings = settings
        model.require(_pretrained.TOKENIZER)
        # Padding and truncation that were saved from training would change a prompt in silence.
        stored = model.settings(_pretrained.TOKENIZER) | {"padding": None, "truncation": None}
        self._codec = self._build(stored)
        self._settings = (with_settings if settings else without_settings)(model, stored)
        if self._settings.definition != stored:
            self._codec = self._build(self._settings.definition)
        self._encoding_options = {}
        if self._settings.splits_special and hasattr(self._codec, "encode_special_tokens"):
            self._codec.encode_special_tokens = True
        elif self._settings.splits_special:
            self._encoding_options = {"encode_special_tokens": True}
        text = find_template(model)
        self.template = None if text is None else ChatTemplate(text, self._settings.variables)
        self.stop_tokens = self._find_stop_tokens()

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model expects around plain text, such as Llama's first."""
        if not (ends := self._settings.ends):
            return self._encode(text, add_special_tokens=True)
        first, last = (self._special(role) for role in ("bos_token", "eos_token"))
        usual = self._encode("", add_special_tokens=True)
        is_closed = usual != first and usual[-1:] == last
        before, after = (usual[:-1], last) if is_closed else (usual, [])
        if "bos_token" in ends:
            before = first if ends["bos_token"] else []
        if "eos_token" in ends:
            after = last if ends["eos_token"] else []
        return before + self._encode(text, add_special_tokens=False) + after

    def encode_chat(self, messages: list[Message], now: datetime.datetime | None = None) -> list[int]:
        """A conversation, up to where the assistant's answer begins. `now` is the template's date."""
        assert self.template is not None
        if self._has_settings:
            messages = list(map(as_templates_expect, messages))
        text = self.template.render(messages, now)
        if self._has_settings:
            self.template.refuse_dropped(messages, now, text)
        if self._settings.escapes_messages:
            self._refuse_added_tokens(json.dumps(messages, ensure_ascii=False))
        return self._encode(text, add_special_tokens=False)

    def continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add. Alone, they would lose their leading space in some tokenizers."""
        before, whole = (self._decode(ids) for ids in (prompt, prompt + tokens))
        text = whole[len(before) :] if whole.startswith(before) else self._decode(tokens)
        for spaced in _SPACED if self._settings.cleans_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def _build(self, definition: dict[str, Json]) -> _Codec:
        library = llm_package("tokenizers")
        with self._model.blame(_pretrained.TOKENIZER):
            try:
                tokenizer = library.Tokenizer.from_str(json.dumps(definition))
                return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            except Exception as error:  # Before 1.0, the library raises a bare Exception.
                raise InputError(f"this is not a tokenizer ({error}); copy it again.") from None

    def _special(self, role: str) -> list[int]:
        """The token that has this role, if any does."""
        text = self._settings.variables.get(role)
        return [self._codec.token_to_id(text)] if text else []

    def _decode(self, tokens: list[int]) -> str:
        return self._codec.decode(tokens, skip_special_tokens=True)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()  # Names a lone surrogate in far fewer words than the library does.
            encoding = self._codec.encode(
                text, add_special_tokens=add_special_tokens, **self._encoding_options
            )
        except Exception as error:
            raise InputError(f"the tokenizer refuses this prompt ({error}); change it.") from None
        tokens = list(encoding.ids)
        if unusable := self._settings.unusable.keys() & tokens:
            raise InputError(
                f"{self._settings.unusable[min(unusable)]}; leave it out, or give "
                f"{spell('tokenizer_settings', False)} to go by {_pretrained.TOKENIZER} alone."
            )
        return tokens

    def _refuse_added_tokens(self, text: str) -> None:
        for token in self._settings.definition["added_tokens"]:
            if token["content"] in text:
                raise InputError(
                    f"a message holds {token['content']!r:.60}, and sanitize_control_tokens is not "
                    f"supported; leave it out, or give {spell('tokenizer_settings', False)} to allow it."
                )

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
        return frozenset(self._special("eos_token") if self._has_settings else ())
