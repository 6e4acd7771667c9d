"""Makes `tokenizer.json` say what a model's other files add to it, as `transformers` does on loading.

That package is not called, since it needs `tokenizers` below 1.0, and its versions 4 and 5 disagree. Version
5 is followed, unless it drops what a model's files say: `add_bos_token`, `add_eos_token`, a byte-level
tokenizer's own way of splitting text, or a token that only some of the files list.
"""

import json
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._jobs.generate.model import _pretrained
from jaxfront._jobs.generate.model._pretrained import Pretrained
from jaxfront._jobs.generate.tokenizer._added_tokens import (
    DeclaredTokens,
    Token,
    declared_tokens,
    misnumbered,
    with_added_tokens,
)

_END_OF_TEXT = "<|endoftext|>"
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_PLAIN = "PreTrainedTokenizer"
# The values of `tokenizer_class` that are supported, each with the special tokens that it has by default.
_CLASSES: dict[str, dict[str, str]] = {
    _PLAIN: {},
    "TokenizersBackend": {},
    "LlamaTokenizer": _LLAMA_TOKENS,
    "CodeLlamaTokenizer": _LLAMA_TOKENS | {"fill_token": "<FILL_ME>"},
    "GPT2Tokenizer": _GPT2_TOKENS,
    "GPTNeoXTokenizer": _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
}
_SENTENCEPIECE = ("LlamaTokenizer", "CodeLlamaTokenizer")
_BYTE_LEVEL = ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer")
_WITH_END_SETTINGS = (*_SENTENCEPIECE, "GPTNeoXTokenizer")
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_SPACE = "\u2581"
# How Mistral's own library splits text for its vocabularies of over 100,000 tokens.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_LEAST_TOKENS = 100_001


class TokenizerSettings(NamedTuple):
    """What to build a tokenizer from.

    Attributes:
        definition: The content of a `tokenizer.json`.
        variables: The special tokens by role, as a chat template sees them.
        ends: For `bos_token` and `eos_token`, whether plain text gets it, where the definition is overruled.
        unusable: The tokens that no prompt may have, each with the cause.
        splits_special: Whether a special token's text is encoded as any other text is.
        cleans_spaces: Whether decoded text loses its spaces before punctuation.
        escapes_messages: Whether a special token's text within a message is meant to stay text.
    """

    definition: dict[str, Json]
    variables: dict[str, str]
    ends: dict[str, bool]
    unusable: dict[int, str]
    splits_special: bool = False
    cleans_spaces: bool = False
    escapes_messages: bool = False


def without_settings(model: Pretrained, stored: dict[str, Json]) -> TokenizerSettings:
    """`stored`, a `tokenizer.json`, as it is."""
    config = model.settings(_pretrained.SPECIAL_TOKENS) | model.settings(_pretrained.TOKENIZER_CONFIG)
    variables = {
        name: token.get("content", "") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return TokenizerSettings(stored, variables, {}, {})


def with_settings(model: Pretrained, stored: dict[str, Json]) -> TokenizerSettings:
    """`stored`, a valid `tokenizer.json`, with all that the other files say."""
    config = model.settings(_pretrained.TOKENIZER_CONFIG)
    model_config = model.settings(_pretrained.CONFIG)
    family = model_config.get("model_type")
    with model.blame(_pretrained.TOKENIZER_CONFIG):
        named_class = _named_class(config, model_config)
    kind = _class_in_effect(named_class, family, stored)
    declared = declared_tokens(model, _CLASSES[kind])
    variables = {role: token["content"] for role, token in declared.named.items()}
    tokens = with_added_tokens(stored, declared)
    if kind == "Qwen2Tokenizer":
        special = {*variables.values(), *(token["content"] for token in declared.extra)}
        tokens = [_matched_exactly(token) if token["content"] in special else token for token in tokens]
    with model.blame(_pretrained.TOKENIZER_CONFIG):
        steps = _changed_steps(config, stored, kind, family)
    may_clean = stored["model"].get("type") != "BPE" or config.get(_CLEANS_BPE)
    return TokenizerSettings(
        definition=stored | {"added_tokens": tokens} | steps,
        variables=variables,
        ends=_ends(config, variables, named_class, family),
        unusable=_unusable(tokens, declared, kind),
        splits_special=bool(config.get("split_special_tokens")),
        cleans_spaces=bool(may_clean and config.get("clean_up_tokenization_spaces")),
        escapes_messages=bool(config.get("sanitize_control_tokens")),
    )


def _changed_steps(
    config: dict[str, Json], stored: dict[str, Json], kind: str, family: Json
) -> dict[str, Json]:
    """What replaces the `normalizer`, `pre_tokenizer` or `decoder` of `stored`."""
    steps = {}
    if kind in _SENTENCEPIECE and stored["model"].get("type", "BPE") == "BPE":
        steps = _sentencepiece_steps(config, kind)
    elif kind in _BYTE_LEVEL:
        steps = _byte_level_steps(config, stored.get("pre_tokenizer") or {})
    is_tekken = family == "mistral" and len(stored["model"]["vocab"]) >= _TEKKEN_LEAST_TOKENS
    if is_tekken and config.get("fix_mistral_regex"):
        steps["pre_tokenizer"] = _tekken_splitting()
    return steps


def _ends(
    config: dict[str, Json], variables: dict[str, str], named_class: str | None, family: Json
) -> dict[str, bool]:
    """Only some classes heed `add_bos_token` and `add_eos_token`."""
    usual_class = "Qwen2Tokenizer" if family == "qwen2" else "LlamaTokenizer"
    if (named_class or usual_class) not in _WITH_END_SETTINGS:
        return {}
    asked = {role: config.get(f"add_{role}") for role in ("bos_token", "eos_token") if role in variables}
    return {role: bool(value) for role, value in asked.items() if value is not None}


def _unusable(tokens: list[Token], declared: DeclaredTokens, kind: str) -> dict[int, str]:
    unusable = misnumbered(tokens, declared)
    if kind == "CodeLlamaTokenizer" and (fill := declared.named.get("fill_token")):
        text = fill["content"]
        unusable |= {
            token["id"]: f"{text} asks for infilling" for token in tokens if token["content"] == text
        }
    return unusable


def _unsupported(cause: str) -> InputError:
    option = spell("tokenizer_settings", False)
    return InputError(f"{cause}; give {option} if {_pretrained.TOKENIZER} alone is right for the model.")


def _named_class(config: dict[str, Json], model_config: dict[str, Json]) -> str | None:
    code = config.get("auto_map")
    if code and (not isinstance(code, dict) or code.get("AutoTokenizer")):
        raise _unsupported("auto_map names a tokenizer's own code, which is not run")
    name = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if name is not None and str(name).removesuffix("Fast") not in _CLASSES:
        raise _unsupported(f"tokenizer_class is {name!r:.60}, which is not supported")
    return name and name.removesuffix("Fast")


def _class_in_effect(named: str | None, family: Json, stored: dict[str, Json]) -> str:
    """Many published models name a class that is not theirs."""
    if family == "qwen2":
        return "Qwen2Tokenizer"
    is_byte_level = '"ByteLevel"' in json.dumps([stored.get("pre_tokenizer"), stored.get("decoder")])
    if named is None or family == "mistral" or (named in _SENTENCEPIECE and is_byte_level):
        return _PLAIN
    return named


def _matched_exactly(token: Token) -> Token:
    return token | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}


def _sentencepiece_steps(config: dict[str, Json], kind: str) -> dict[str, Json]:
    """A space goes before the text or, with `legacy`, before each piece of it between special tokens."""
    has_space = config.get("add_prefix_space") in (None, True)
    is_legacy = kind == "LlamaTokenizer" and config.get("legacy")
    scheme = "never" if not has_space else "always" if is_legacy else "first"
    decoders: list[dict[str, Json]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _byte_level_steps(config: dict[str, Json], splitting: dict[str, Json]) -> dict[str, Json]:
    has_space = bool(config.get("add_prefix_space"))
    if splitting.get("type") == "ByteLevel":
        return {"pre_tokenizer": splitting | {"add_prefix_space": has_space}}
    if has_space:  # Version 4 ignores it, and version 5 may put a space before every word and mark.
        raise _unsupported("add_prefix_space is true, which is not supported with this pre_tokenizer")
    return {}


def _tekken_splitting() -> dict[str, Json]:
    split = {"type": "Split", "pattern": {"Regex": _TEKKEN}, "behavior": "Isolated", "invert": False}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, as_bytes]}
