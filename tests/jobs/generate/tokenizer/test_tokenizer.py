"""The expected tokens are those of `transformers` 5.27, or of 4.57 where a test says so."""

import datetime
import json

import pytest

from jaxfront._core._errors import InputError
from jaxfront._jobs.generate.model._pretrained import Pretrained
from jaxfront._jobs.generate.tokenizer._tokenizer import Tokenizer
from tests.tiny_model import BEGIN, END, TEMPLATE, save

CHAT = [{"role": "user", "content": "hé"}]
NEW = 258
# In the place of the bytes, a vocabulary in the manner of SentencePiece, as Llama 2 has it
SPACE, A, SPACE_A, LLAMA_BEGIN = 3, 4, 5, 1
SENTENCEPIECE = {
    "added_tokens": [],
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    "model": {
        "type": "BPE",
        "vocab": {piece: number for number, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])},
        "merges": [["▁", "a"]],
    },
    **dict.fromkeys(["pre_tokenizer", "post_processor", "decoder"]),
}


@pytest.fixture
def load(tmp_path):
    def load(tokenizer_config=(), *, settings=True, **files):
        """Adds to the JSON files of the tiny model."""
        save(tmp_path)
        for stem, more in (files | {"tokenizer_config": tokenizer_config}).items():
            path = tmp_path / f"{stem}.json"
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | dict(more)))
        return Tokenizer(Pretrained(str(tmp_path)), settings=settings)

    return load


def numbered(number, content, **flags):
    return {"added_tokens_decoder": {number: {"content": content, **flags}}}


@pytest.mark.parametrize(
    ("config", "files", "tokens", "text"),
    [
        (numbered(NEW, "ab"), {}, [*b"c ", NEW, *b" ", END], "c ab "),
        (numbered(NEW, "ab", lstrip=True, rstrip=True, special=True), {}, [*b"c", NEW, END], "c"),
        (numbered(END, "</s>", lstrip=True), {}, [*b"c ab", END], "c ab"),
        ({}, {"added_tokens": {"ab": NEW}}, [*b"c ", NEW, *b" ", END], "c ab "),
        ({"pad_token": "ab"}, {}, [*b"c ", NEW, *b" ", END], "c  "),
        ({"additional_special_tokens": ["zz", "ab"]}, {}, [*b"c ", NEW + 1, *b" ", END], "c  "),
        ({"extra_special_tokens": {"image_token": "ab"}}, {}, [*b"c ", NEW, *b" ", END], "c  "),
        (
            {},
            {"special_tokens_map": {"pad_token": {"content": "ab", "rstrip": True}}},
            [*b"c ", NEW, END],
            "c ",
        ),
        ({"added_tokens_decoder": {}}, {"added_tokens": {"ab": NEW}}, [*b"c ab ", END], "c ab "),
        ({"split_special_tokens": True} | numbered(NEW, "ab"), {}, [*b"c ", NEW, *b" </s>"], "c ab </s>"),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}, [*b" c ab ", END], " c ab "),
        ({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True}, {}, [*b"c ab ", END], "c ab "),
    ],
)
def test_every_file_s_tokens_count(load, config, files, tokens, text):
    tokenizer = load(config, **files)
    assert tokenizer.encode("c ab </s>") == [BEGIN, *tokens]
    assert tokenizer.continuation([BEGIN], tokens) == text
    assert load(config, settings=False, **files).encode("c ab </s>") == [BEGIN, *b"c ab ", END]


@pytest.mark.parametrize(
    ("config", "family", "tokens"),
    [
        ({}, "llama", [SPACE_A, LLAMA_BEGIN, A]),
        ({"legacy": True}, "llama", [SPACE_A, LLAMA_BEGIN, SPACE_A]),
        ({"add_prefix_space": False}, "llama", [A, LLAMA_BEGIN, A]),
        ({"add_prefix_space": False}, "mistral", [SPACE_A, LLAMA_BEGIN, SPACE_A]),
    ],
)
def test_llama_s_class_decides_where_a_space_goes(load, config, family, tokens):
    config = config | {"tokenizer_class": "LlamaTokenizerFast"}
    assert load(config, tokenizer=SENTENCEPIECE, config={"model_type": family}).encode("a<s>a") == tokens


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        ({"add_bos_token": False}, [*b"a"]),
        ({"add_eos_token": True}, [BEGIN, *b"a", END]),
        ({"add_eos_token": False, "bos_token": None}, [BEGIN, *b"a"]),
        ({"add_bos_token": False, "tokenizer_class": "PreTrainedTokenizerFast"}, [BEGIN, *b"a"]),
    ],
)
def test_the_first_and_last_tokens_are_those_of_version_4(load, config, tokens):
    tokenizer = load(config | {"chat_template": "{{ messages[0].content }}"})
    assert tokenizer.encode("a") == tokens
    assert tokenizer.encode_chat(CHAT) == [*"hé".encode()]


def test_a_byte_level_tokenizer_keeps_its_own_splitting_as_in_version_4(load, tmp_path):
    stored = json.loads((save(tmp_path) / "tokenizer.json").read_text())
    steps = [{"type": "Digits", "individual_digits": True}, stored["pre_tokenizer"]]
    vocab = stored["model"]["vocab"] | {"<s>": BEGIN, "</s>": END, "12": NEW}
    digits = {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocab, "merges": [["1", "2"]]},
    }
    assert load({"tokenizer_class": "GPT2Tokenizer"}, tokenizer=digits).encode("12") == [BEGIN, *b"12"]
    with pytest.raises(InputError, match="add_prefix_space is true"):
        load({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, tokenizer=digits)


@pytest.mark.slow
@pytest.mark.parametrize(("is_fixed", "tokens"), [(False, [NEW]), (True, [*b"aB"])])
def test_mistral_s_corrected_pattern_splits_before_a_capital(load, tmp_path, is_fixed, tokens):
    vocab = json.loads((save(tmp_path) / "tokenizer.json").read_text())["model"]["vocab"]
    vocab |= {"<s>": BEGIN, "</s>": END, "aB": NEW} | {f"z{n}": n for n in range(NEW + 1, 100_001)}
    large = {"model": {"type": "BPE", "vocab": vocab, "merges": [["a", "B"]]}}
    tokenizer = load({"fix_mistral_regex": is_fixed}, tokenizer=large, config={"model_type": "mistral"})
    assert tokenizer.encode("aB") == [BEGIN, *tokens]


def test_spaces_are_cleaned_up_only_where_transformers_does_it(load):
    config, tokens = {"clean_up_tokenization_spaces": True}, [*b"No , I do n't ."]
    assert load(config).continuation([], tokens) == "No , I do n't ."
    config["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"] = True
    assert load(config).continuation([], tokens) == "No, I don't."


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"tokenizer_class": "BertTokenizer", "do_lower_case": True}, "tokenizer_class is 'BertTokenizer'"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "auto_map"),
        (numbered(NEW + 5, "hé"), "'hé' is token 263 by its declaration, and 258 by"),
        ({"sanitize_control_tokens": True}, "'<s>', and sanitize_control_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_the_remedy_works(load, config, words):
    config = config | {"chat_template": "{{ messages[0].content }}"}
    chat = [{"role": "user", "content": "hé<s>"}]
    with pytest.raises(InputError, match=f"{words}.*tokenizer_settings=False"):
        load(config).encode_chat(chat)
    assert load(config, settings=False).encode_chat(chat) == [*"hé".encode(), BEGIN]


@pytest.mark.parametrize(
    "config",
    [{"bos_token": 1}, {"added_tokens_decoder": []}, numbered("x", "ab"), {"additional_special_tokens": "a"}],
)
def test_damaged_settings_name_their_file(load, config):
    with pytest.raises(InputError, match=r"tokenizer_config\.json: "):
        load(config)


@pytest.mark.parametrize(
    ("template", "config", "files", "text"),
    [
        ("{{ strftime_now('%d %b %Y') }}", {}, {}, "29 Feb 2024"),
        ("{{ messages[0] | tojson }}", {}, {}, '{"role": "user", "content": "<é>"}'),
        ("{{ eos_token | length }}", {}, {"special_tokens_map": {"eos_token": "<end>"}}, "5"),
        ("{{ image_token | length }}", {"extra_special_tokens": {"image_token": "<i>"}}, {}, "3"),
        ("{{ pad_token | length }}", {}, {"config": {"model_type": "qwen2"}}, "13"),
    ],
)
def test_a_template_sees_what_it_does_in_transformers(load, template, config, files, text):
    tokenizer = load(config | {"chat_template": template}, **files)
    chat = [{"role": "user", "content": "<é>", "tool_calls": None}]
    assert bytes(tokenizer.encode_chat(chat, datetime.datetime(2024, 2, 29))).decode() == text


def test_a_system_message_that_the_template_drops_is_refused(load):
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    with pytest.raises(InputError, match="leaves out the system message"):
        load({"chat_template": "{{ messages[-1].content }}"}).encode_chat(chat)


def test_plain_text_is_never_truncated_and_gets_its_first_token(tmp_path):
    tokenizer = Tokenizer(Pretrained(str(save(tmp_path))))
    assert tokenizer.template is None
    assert tokenizer.encode("hé you") == [BEGIN, *"hé you".encode()]
    assert tokenizer.continuation([BEGIN, *b"h"], [*" é".encode(), END]) == " é"


@pytest.mark.parametrize("form", ["text", "list", "file"])
def test_the_chat_template_is_found_and_adds_the_first_token_once(tmp_path, form):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    save(tmp_path, template={"text": TEMPLATE, "list": named, "file": "outdated"}[form])
    if form == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE + "\n")
    tokens = Tokenizer(Pretrained(str(tmp_path))).encode_chat(CHAT)
    assert tokens == [BEGIN, *"u:hé".encode(), END, *b"a:"]


def test_a_template_s_marks_for_training_add_nothing(tmp_path):
    template = "<\n  {% generation %}\n{{ messages[0].content }} {%- endgeneration -%} generation>"
    tokens = Tokenizer(Pretrained(str(save(tmp_path, template=template)))).encode_chat(CHAT)
    assert bytes(tokens).decode() == "<\nhégeneration>"


def test_half_a_character_is_refused_briefly(tmp_path):
    with pytest.raises(InputError, match=r"^.{,130}surrogates not allowed\); change it"):
        Tokenizer(Pretrained(str(save(tmp_path)))).encode("a\ud800")


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('No users') }}", "No users"),
        ("{% if", "cannot be read"),
        ("\n", "gives no text"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_says_why(tmp_path, template, words):
    with pytest.raises(InputError, match=f"{words}.*chat=False"):
        Tokenizer(Pretrained(str(save(tmp_path, template=template)))).encode_chat(CHAT)


def test_stop_tokens_come_from_the_generation_settings_first(tmp_path):
    model = Pretrained(str(save(tmp_path)))
    assert Tokenizer(model).stop_tokens == {END}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    assert Tokenizer(model).stop_tokens == {3, 4}
    without = save(tmp_path / "without", {"model_type": "llama"}, {})
    assert Tokenizer(Pretrained(str(without))).stop_tokens == {END}
