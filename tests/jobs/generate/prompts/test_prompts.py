import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._jobs.generate.prompts._prompt import PromptFormat
from jaxfront._jobs.generate.prompts._read import read_prompts
from jaxfront._run.options._flags import as_flag

TEXTS = ["Où est-il?", '  "quoted", and spaced ', "form\x0cfeed\u2028and separator", "Où est-il?"]
PLAIN = "\n".join(TEXTS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.txt", *, notes=None, **form):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with spelling(as_flag):
            return read_prompts(str(tmp_path / name), PromptFormat(**form), [] if notes is None else notes)[0]

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN + "\n",
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").encode("utf-16"),
        "\n" + PLAIN.replace("\n", "\n \t\n"),
        gzip.compress(PLAIN.encode(), mtime=0),
        b"".join(f"{text}\n".encode("utf-8-sig") for text in TEXTS),
        "\n".join(json.dumps({"prompt": text}) for text in TEXTS),
    ],
    ids=["final newline", "BOM and CRLF", "UTF-16 and CR", "blank lines", "gzip", "joined", "JSON Lines"],
)
def test_the_file_s_form_changes_no_prompt_and_no_id(read, content):
    expected = [(prompt.id, text) for prompt, text in zip(read(PLAIN), TEXTS, strict=True)]
    assert [(prompt.id, prompt.content) for prompt in read(content)] == expected


def test_ids_follow_from_the_text_and_tell_repeats_apart(read):
    # Seeds and stored logs depend on it. It starts the SHA-256 of `"a"`, with its quotes.
    assert [prompt.id for prompt in read("a\nb\na")][::2] == ["ac8d8342bbb2", "ac8d8342bbb2-2"]
    assert {(p.id, p.content) for p in read("a\nb\na")} == {(p.id, p.content) for p in read("b\na\na")}


def test_json_lines_carry_line_breaks_chats_ids_and_seeds(read):
    chat, notes = [{"role": "user", "content": "Hi"}], []
    lines = [
        {"prompt": "two\nlines", "id": 7, "seed": 0},
        {"messages": chat, "id": "x", "Top-P": 1, "topic": 2},
    ]
    content = "\n\n".join(map(json.dumps, lines))
    assert read(content, notes=notes) == [
        (7, "line 1", "two\nlines", 0, {}),
        ("x", "line 3", chat, None, {"Top-P": 1}),
    ]
    assert "1 blank line " in notes[0]
    assert notes[1].endswith("not used: 'topic'.")
    assert read(content, jsonl=False)[0].content == json.dumps(lines[0])


@pytest.mark.parametrize(
    "text",
    [
        "Hi, you\nYo, me",
        "a;b\tc\nd;e\tf",
        '"Quoted, whole"\n"Open',
        "<html> is what?\n[[1]]",
        '"A, b"\n"""C"""\nD; e',
        "1,Hi\n2,Yo",
        "Question:\nAnswer:",
        "Say hi\nText\nSay bye",
        "Text, please\nWell, no",
        "Prompt\tWrite a poem.\nPrompt\tSing.",
        "Question|Why\nQuestion|How",
    ],
)
def test_plain_text_is_never_split(read, text):
    for prompts in (read(text), read(text, "prompts.csv", table=False)):
        assert [prompt.content for prompt in prompts] == text.split("\n")


def test_sentences_that_no_table_could_hold_are_plain_text_under_any_name(read):
    lines = ["Why is it so?", "Well, is it?", 'Say "no".']
    assert [prompt.content for prompt in read("\n".join(lines), "prompts.csv")] == lines


@pytest.mark.parametrize(
    ("name", "text", "form"),
    [
        ("p.csv", 'prompt\n"A, b"\n"""C"""\nD; e\n', {}),
        ("p.csv", 'My prompts, May\n\n Prompt \nA, b\n"""C"""\n"D; e"\n', {}),
        ("p.csv", '"A, b"\n"""C"""\nD; e\n', {"table": True}),
        ("p.csv", 'Frage\n"A, b"\n"""C"""\nD; e\n', {"header": True}),
        ("p.tsv.gz", 'topic\tquestion\nx\tA, b\ny\t"""C"""\nz\tD; e\n', {}),
        ("p.txt", 'topic\tprompt\nx\tA, b\ny\t"""C"""\nz\tD; e\n', {}),
        ("p.txt", ',prompt\n0,"A, b"\n1,"""C"""\n2,D; e\n', {}),
        ("p.txt", 'Thema;Frage\nx;A, b\ny;"""C"""\nz;"D; e"\n', {"prompt_column": "frage"}),
    ],
)
def test_a_column_gives_the_prompts_and_ids_of_plain_text(read, name, text, form):
    assert [p[::2] for p in read(text, name, **form)] == [p[::2] for p in read('A, b\n"C"\nD; e')]


@pytest.mark.parametrize(
    ("text", "name", "form", "cells"),
    [
        ("topic,prompt\nx,y", "p.txt", {}, ["y"]),
        ("Prompt\nA, b", "p.txt", {}, ["A, b"]),
        ("Question\nWhy?", "p.txt", {}, ["Why?"]),
        ('"Well, why?"\nHow so?', "p.csv", {}, ["Well, why?", "How so?"]),
        ("Frage\nA", "p.csv", {"header": True}, ["A"]),
        ("1;Hi\n2;Yo", "p.csv", {"header": False, "prompt_column": "2"}, ["Hi", "Yo"]),
    ],
)
def test_what_could_be_a_table_or_lines_is_refused_and_each_remedy_works(read, text, name, form, cells):
    with pytest.raises(InputError, match=r"could be a table.*--table.*--notable"):
        read(text, name)
    assert [prompt.content for prompt in read(text, name, table=True, **form)] == cells
    assert [prompt.content for prompt in read(text, name, table=False)] == text.split("\n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "Fix this:\n```python\nx = 1\n```\nThanks"),
        ("p.csv", "```csv\nprompt\nWhy?\n```"),
        ("p.md", "| id | prompt |\n|---|:---|\n| 1 | Why? |"),
        ("p.txt", "Why?\nSay so.\n---\nHow?"),
        ("p.txt", "{\\rtf1\\ansi\nWhy?}"),
    ],
)
def test_markup_is_no_prompt_unless_every_line_is_asked_for(read, name, text):
    with pytest.raises(InputError, match=r"looks like markup.*--notable"):
        read(text, name)
    assert [prompt.content for prompt in read(text, name, table=False)] == text.split("\n")


def test_a_column_of_ids_shows_a_table_whose_cells_may_hold_markup(read):
    assert [p[::2] for p in read('id,Frage\n7,"Fix:\n```\nx\n```"\n')] == [(7, "Fix:\n```\nx\n```", {})]


def test_a_table_s_settings_are_those_of_json(read):
    (prompt,) = read("prompt;system;Max Tokens;temperature;topic\na;007;5,0;0,5;x\n", "p.csv")
    assert prompt.settings == {"system": "007", "Max Tokens": 5, "temperature": 0.5}


def test_parquet_and_csv_carry_the_ids_and_seeds_of_json(read):
    expected = [(2**53 + 1, "a", 5), (7, "b", None)]
    pq.write_table(
        pa.table({"ID": [2**53 + 1, 7], "prompt": ["a", "b"], "seed": [5.0, None]}), file := io.BytesIO()
    )
    for content in (file.getvalue(), f"id;prompt;seed\n{2**53 + 1};a;5,0\n7;b;\n"):
        assert [(p.id, p.content, p.seed) for p in read(content)] == expected


@pytest.mark.parametrize(
    ("text", "form", "words"),
    [
        ("Hi, you\nYo, me", {"table": True, "header": False}, "set --prompt_column"),
        ("id,prompt\n1,a\n2,\n", {}, "line 3 has no text in 'prompt'"),
        ("id,prompt\n1,a\n1,b\n", {}, "row 1 and row 2 both have the id 1"),
        ("id,prompt\n1,a\n2,b, c\n", {}, "line 3 .* has 3 cell"),
        ("prompt,seed\na,1.5\n", {}, "row 1: .seed. is 1.5"),
        ("text,question\na,b\n", {}, "set --prompt_column"),
        ("Frage\nA", {"table": True}, "--header or --noheader"),
        ("id,prompt\n", {}, "no prompts"),
        (b"PK\x03\x04\0", {}, "Excel"),
        ("a", {"jsonl": True, "delimiter": ","}, "--delimiter is for a table"),
    ],
)
def test_a_bad_table_is_refused(read, text, form, words):
    with pytest.raises(InputError, match=words):
        read(text, "prompts.csv", **form)


@pytest.mark.parametrize("text", ['{"text": "a"}\n{"text": "b"}', '[\n  "a",\n  "b"\n]'])
def test_json_of_another_shape_is_not_taken_for_plain_lines(read, text):
    with pytest.raises(InputError, match=r"this is JSON.*--nojsonl"):
        read(text)
    assert [prompt.content for prompt in read(text, jsonl=False)] == text.split("\n")


def test_a_damaged_first_line_does_not_turn_json_lines_into_plain_text(read):
    with pytest.raises(InputError, match=r"line 1 is not a JSON object.*--nojsonl"):
        read('{"prompt": "a"\n{"prompt": "b"}')
    assert read('{"prompt": "a"\n{"city": "Oslo"}')[1].content == '{"city": "Oslo"}'


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (" \n\n", "no prompts"),
        (b"a\n\0\1\2\3\4\5\6\7", "line 2 holds a zero byte.*as UTF-8"),
        (gzip.compress(b"a\nb", mtime=0)[:-6], "cut short"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2 is not a JSON object"),
        ('{"text": "a"}', 'line 1 needs "prompt" or "messages"'),
        ('{"prompt": 5}', '"prompt" is 5'),
        ('{"messages": [{"role": "user"}]}', '"role" and "content"'),
        ('{"messages": [{"role": "USER", "content": "a"}]}', "role. is 'USER'"),
        ('{"prompt": "a", "seed": -1}', '"seed" is -1'),
        ('{"prompt": "a", "id": 1.5}', '"id" is 1.5'),
        ('{"prompt": "a", "id": 1}\n{"prompt": "b", "id": 1}', "line 1 and line 2 both have the id 1"),
    ],
)
def test_bad_prompts_are_refused_by_line(read, content, words):
    with pytest.raises(InputError, match=f"prompts.jsonl: .*{words}"):
        read(content, "prompts.jsonl")


@pytest.mark.parametrize("name", ["answer", "Model Response", "system", "score"])
def test_the_only_column_holds_no_prompts_if_it_is_named_like_something_else(read, name):
    text = f"id,{name}\n1,a\n"
    with pytest.raises(InputError, match=r"not taken for the prompts; set --prompt_column"):
        read(text, "p.csv")
    assert read(text, "p.csv", prompt_column=name) == read("id,user\n1,a\n", "p.csv")
