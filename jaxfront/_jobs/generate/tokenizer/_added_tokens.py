"""The tokens that are matched whole in a text, which four of a model's files may declare."""

from collections.abc import Collection
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._jobs.generate.model import _pretrained
from jaxfront._jobs.generate.model._pretrained import Pretrained

Token = dict[str, Json]
"""As `tokenizer.json` lists one."""

# New tokens get their numbers in this order.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_BY_NUMBER = "added_tokens_decoder"


class DeclaredTokens(NamedTuple):
    """Special tokens with a role such as `bos_token`, those without one, and any tokens with a number.

    If the last `have_flags`, such as `lstrip`, these replace the flags in `tokenizer.json`.
    """

    named: dict[str, Token]
    extra: list[Token]
    numbered: dict[int, Token]
    have_flags: bool


def declared_tokens(model: Pretrained, defaults: dict[str, str]) -> DeclaredTokens:
    """As in `transformers`, the two older files count only where `added_tokens_decoder` is absent."""
    config = model.settings(_pretrained.TOKENIZER_CONFIG)
    is_older = _BY_NUMBER not in config
    named: dict[str, Token | None] = dict.fromkeys(_ROLES)
    named |= {role: _token(role, text, special=True) for role, text in defaults.items()}
    extra: list[Token] = []
    older_files = [_pretrained.SPECIAL_TOKENS] if is_older else []
    for name in (_pretrained.TOKENIZER_CONFIG, *older_files):
        settings = model.settings(name)
        with model.blame(name):
            named |= _named_in(settings)
            extra += _listed_in(settings)
    found = {role: token for role, token in named.items() if token}
    if is_older:
        special = {token["content"] for token in (*found.values(), *extra)}
        entries = model.settings(_pretrained.ADDED_TOKENS).items()
        by_number = {str(n): {"content": text, "special": text in special} for text, n in entries}
    else:
        by_number = config[_BY_NUMBER]
    with model.blame(_pretrained.ADDED_TOKENS if is_older else _pretrained.TOKENIZER_CONFIG):
        if not isinstance(by_number, dict) or not all(map(str.isdecimal, by_number)):
            raise InputError("the added tokens do not each have a whole number; copy it again.")
        numbered = {int(n): _token(f"token {n}", token, special=False) for n, token in by_number.items()}
    return DeclaredTokens(found, extra, numbered, have_flags=not is_older)


def with_added_tokens(stored: dict[str, Json], declared: DeclaredTokens) -> list[Token]:
    """The added tokens of `stored`, a `tokenizer.json`, with the declared flags and the new tokens."""
    vocab = _vocabulary(stored["model"])
    tokens = {token["content"]: token for token in stored.get("added_tokens") or []}
    next_number = max([*vocab.values(), *(token["id"] for token in tokens.values())], default=-1) + 1
    named = {token["content"] for token in declared.named.values()}
    numbered = [token for _, token in sorted(declared.numbered.items())]
    replacing = len(numbered) if declared.have_flags else 0
    for index, token in enumerate([*numbered, *declared.named.values(), *declared.extra]):
        text = token["content"]
        if text in tokens and index >= replacing:
            continue
        number = tokens[text]["id"] if text in tokens else vocab.get(text, next_number)
        next_number = max(next_number, number + 1)
        tokens[text] = token | {"id": number, "special": token["special"] or text in named}
    return sorted(tokens.values(), key=lambda token: token["id"])


def misnumbered(tokens: Collection[Token], declared: DeclaredTokens) -> dict[int, str]:
    """What is wrong with each token whose declared number is taken, or lies beyond a gap."""
    numbers = {token["content"]: token["id"] for token in tokens}
    return {
        numbers[text]: f"{text!r:.60} is token {number} by its declaration, and {numbers[text]} by "
        f"{_pretrained.TOKENIZER}"
        for number, token in declared.numbered.items()
        if numbers[text := token["content"]] != number
    }


def _vocabulary(model: dict[str, Json]) -> dict[str, int]:
    """A Unigram model lists its pieces with their scores."""
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}


def _named_in(settings: dict[str, Json]) -> dict[str, Token | None]:
    entries = {
        name: value
        for name, value in settings.items()
        if name in _ROLES or (name.endswith("_token") and isinstance(value, str | dict))
    }
    for name in (*_LISTS, "model_specific_special_tokens"):
        if isinstance(settings.get(name), dict):
            entries |= settings[name]
    return {name: _token(name, value, special=True) if value else None for name, value in entries.items()}


def _listed_in(settings: dict[str, Json]) -> list[Token]:
    for name in _LISTS:
        if (values := settings.get(name)) and not isinstance(values, dict):
            if not isinstance(values, list):
                raise InputError(f"{name} is {values!r:.60}; give a list of tokens.")
            return [_token(name, value, special=True) for value in values]
    return []


def _token(place: str, value: Json, *, special: bool) -> Token:
    """From its text, or from an object with its text and any of its flags."""
    fields = value if isinstance(value, dict) else {"content": value}
    if not isinstance(text := fields.get("content"), str) or not text:
        raise InputError(f'{place} is {value!r:.60}; give a token\'s text, or an object with its "content".')
    special = special or bool(fields.get("special"))
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": text, "special": special} | {
        flag: bool(fields.get(flag, default)) for flag, default in defaults.items()
    }
