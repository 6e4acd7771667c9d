"""Every kind of file, in every combination of the ways in which people save one.

Each is read with its command's own flags. It gives the clean file's result, or a message that names a flag,
with which it then does.
"""

import bz2
import functools
import gzip
import itertools
import lzma
import re
from typing import Any, NamedTuple

import pytest

from jaxfront import cost
from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._io.matrix._files import open_stored
from jaxfront._io.matrix._options import Reading
from jaxfront._jobs.generate.prompts._prompt import PromptFormat
from jaxfront._jobs.generate.prompts._read import read_prompts
from jaxfront._jobs.replay.trace._read import TraceFormat, read_trace
from jaxfront._jobs.train.input._interactions import read_interactions
from jaxfront._run.options._flags import as_flag, parse
from jaxfront.cli._main import COMMANDS

LAYOUTS = {
    "delimiter": [",", ";", "\t", "::"],
    "quoted": [False, True],
    "blank_rows": [False, True],
    "title": [False, True],
    "header": ["plain", "shouted", None],
    "index": [False, True],
}
COMPRESSORS = [bytes, gzip.compress, bz2.compress, functools.partial(lzma.compress, preset=0), bytes]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
BYTES = list(itertools.product(ENCODINGS, ["\n", "\r\n"], COMPRESSORS))


class Layout(NamedTuple):
    delimiter: str
    quoted: bool
    blank_rows: bool
    title: bool
    header: str | None
    index: bool


def written(names, rows, layout):
    """Semicolons come with decimal commas, and a title is padded to the table's width beside blank rows."""
    between, mark = layout.delimiter, "," if layout.delimiter == ";" else "."
    rows = [
        [str(cell).replace(".", mark) if isinstance(cell, float) else cell for cell in row] for row in rows
    ]
    if layout.index:
        names, rows = ["", *names], [[number, *row] for number, row in enumerate(rows)]
    if layout.header:
        rows = [
            [f" {name.upper()} " if name and layout.header == "shouted" else name for name in names],
            *rows,
        ]
    if layout.title:
        rows = [["Résumé of May 2024"] + [""] * (len(names) - 1) * layout.blank_rows, *rows]

    def spelled(cell):
        needs_quotes = layout.quoted or any(part in cell for part in (between, '"', "\n"))
        return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell

    gap = f"\n\n{between * (len(names) - 1)}\n" if layout.blank_rows else "\n"
    return "".join(between.join(spelled(str(cell)) for cell in row) + gap for row in rows)


def given(flags, *names):
    return {name: getattr(flags, name) for name in names}


def interactions(path, flags):
    found = read_interactions(
        path, **given(flags, "user_column", "item_column", "delimiter", "header", "encoding")
    )
    users, items = found.user_names.take(found.users), found.item_names.take(found.items)
    return list(zip(users.to_pylist(), items.to_pylist(), strict=True))


def matrix(path, flags):
    reading, notes = Reading(**given(flags, "select", "delimiter", "header", "decimal", "encoding")), []
    with open_stored(path, reading, notes) as rows:
        return rows[:].tolist()


def trace(path, flags):
    found = read_trace(path, TraceFormat(**given(flags, *TraceFormat._fields)))
    return found.ids[found.requests].tolist()


def timings(path, flags):
    return cost.read_measurements(
        path, **given(flags, "delimiter", "decimal", "header", "columns", "encoding")
    )


def prompts(path, flags):
    found, _ = read_prompts(str(path), PromptFormat(**given(flags, *PromptFormat._fields)), [])
    return [(prompt.id, prompt.content) for prompt in found]


class Kind(NamedTuple):
    """`columns` has the values of the flags that pick columns: without an index column, and with one."""

    command: str
    read: Any
    names: list[str]
    rows: list[Any]
    expected: Any
    columns: dict[str, tuple[str, str]]


BIG = 2**53 + 1
PAIRS = [("007", "Café"), ("7", "a, b; c"), (str(BIG), '12" single'), (str(BIG - 1), "Café"), ("7", "NA")]
VALUES = [[1.5, -2.25, 1234.5], [0.125, 3.0, 7.5], [-4.0, 0.5, 0.001], [8.0, 9.5, 2.0]]
IDS = [BIG, BIG - 1, 7, -(2**63), BIG, 7]
TIMES = [("all_reduce", 1024 << n, 8, 4, 0.00125 * 2**n) for n in range(4)]
TEXTS = [("007", "Où est-il, et quand?"), (7, 'Say "hi"; then\nstop'), (BIG, "Why, though?"), ("x", "=1+1")]
KINDS = {
    "interactions": Kind(
        "train",
        interactions,
        ["user_id", "item_id", "rating"],
        [(*pair, 3.5) for pair in PAIRS],
        PAIRS,
        {"user_column": ("1", "2"), "item_column": ("2", "3")},
    ),
    "matrix": Kind("cluster", matrix, ["x", "y", "größe"], VALUES, VALUES, {"select": ("1:", "2:")}),
    "keyed matrix": Kind(
        "cluster",
        matrix,
        ["sku", "x", "y", "z"],
        [[key, *row] for key, row in zip(["007", "7", BIG, "0042"], VALUES, strict=True)],
        VALUES,
        {"select": ("2:", "3:")},
    ),
    "trace": Kind("replay", trace, ["time", "id"], [(0.5, i) for i in IDS], IDS, {"id_column": ("2", "3")}),
    "trace of one column": Kind("replay", trace, ["id"], [[i] for i in IDS], IDS, {"id_column": ("1", "2")}),
    "timings": Kind(
        "collective fit",
        timings,
        names := ["op", "nbytes", "devices", "devices_per_node", "seconds"],
        TIMES,
        [cost.Measurement(*row) for row in TIMES],
        {"columns": (",".join(names), ",".join(["", *names]))},
    ),
    "prompts": Kind(
        "generate",
        prompts,
        ["id", "prompt"],
        TEXTS,
        TEXTS,
        {"prompt_column": ("2", "3"), "id_column": ("1", "2")},
    ),
}


@functools.cache
def flags_of(command, *arguments):
    return parse(COMMANDS[command].flags, [*["--prompts=x"] * (command == "generate"), *arguments])[0]


def settled(kind, path, layout, encoding):
    """Does as the messages say. Returns the result, and the flags that it took."""
    truth = {name: f"--{name}={values[layout.index]}" for name, values in kind.columns.items()}
    truth |= {"delimiter": f"--delimiter={layout.delimiter}", "header": f"--header={bool(layout.header)}"}
    truth["decimal"] = f"--decimal={',' if layout.delimiter == ';' else '.'}"
    truth["encoding"] = f"--encoding={encoding}"
    arguments = ["--data=x"] * (kind.command == "train")
    while True:
        try:
            with spelling(as_flag):
                return kind.read(path, flags_of(kind.command, *arguments)), set(arguments) - {
                    "--data=x",
                    "--encoding=cp1252",
                }
        except InputError as error:
            named = [truth[name] for name in re.findall(r"--(\w+)", str(error)) if name in truth]
            if not (new := [flag for flag in named if flag not in arguments]):
                raise AssertionError(f"{layout}, {arguments}: {error}") from None
            arguments += new


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sevenths", [{0}, pytest.param({1, 2, 3, 4, 5, 6}, marks=pytest.mark.slow)], ids=len)
@pytest.mark.parametrize("name", KINDS)
def test_a_table_gives_the_clean_result_or_names_the_flag_that_settles_it(tmp_path, name, sevenths):
    kind, path = KINDS[name], tmp_path / "saved.csv"
    layouts = list(itertools.starmap(Layout, itertools.product(*LAYOUTS.values())))
    cases = [case for n, case in enumerate(zip(layouts, itertools.cycle(BYTES))) if n % 7 in sevenths]
    for layout, (encoding, line_end, compress) in cases:
        path.write_bytes(
            compress(written(kind.names, kind.rows, layout).replace("\n", line_end).encode(encoding))
        )
        result, needed = settled(kind, path, layout, encoding)
        assert result == kind.expected, (layout, needed)
        # With a header, only ids under a name that does not mark them are ambiguous.
        assert not (layout.header and needed) or name == "keyed matrix", (layout, needed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("quoted", "blank_rows", "title", "spaced"), list(itertools.product([False, True], repeat=4))
)
def test_a_flagfile_gives_the_clean_flags(tmp_path, quoted, blank_rows, title, spaced):
    values = {"data": "Café, 2024.csv", "delimiter": ";", "l2": "0.5", "user_column": "007"}
    rows = [[f" --{name} = {value} " if spaced else f"--{name}={value}"] for name, value in values.items()]
    text = written(["flag"], rows, Layout("\t", quoted, blank_rows, title, None, False))
    expected = flags_of("train", *(f"--{name}={value}" for name, value in values.items()))
    for encoding, line_end, compress in BYTES[quoted + 2 * title : 30 : 7]:
        (tmp_path / "saved").write_bytes(compress(text.replace("\n", line_end).encode(encoding)))
        assert parse(COMMANDS["train"].flags, [f"--flagfile={tmp_path / 'saved'}"])[0] == expected
