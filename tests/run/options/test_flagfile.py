import dataclasses
import gzip
from pathlib import Path

import pytest

from jaxfront._core._errors import InputError
from jaxfront._run.options._flags import Role, as_flagfile, option, parse


@dataclasses.dataclass(frozen=True)
class Options:
    steps: int = option(1, Role.RESULT, "Steps.", lower_bound=1)
    policy: str = option("lru", Role.RESULT, "A policy.", enum_values=["lru", "lfu"])
    data: str | None = option(None, Role.INPUT, "A path.")
    delimiter: str | None = option(None, Role.INPUT, "A delimiter.")
    system: str | None = option(None, Role.RESULT, "A message.", is_text=True)
    header: bool | None = option(None, Role.INPUT, "A switch.")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, *more, name="f", **keywords):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse(Options, [f"--flagfile={name}", *more], **keywords)


@pytest.mark.parametrize(
    "text",
    [
        "# a\n// b\n\n--steps=5\n-policy=lfu\n--data\nmy file.csv\n--noheader",
        "  # a\r --steps = 5 \r--policy= lfu\r--data= my file.csv\r--header false\r",
        "--steps 5\n--policy\tlfu\n--data my file.csv\n--noheader\n",
        '--noheader\n-steps=5\n--policy\nlfu\n--data\n"my file.csv"\n',
        "--steps=\"5\"\n--policy 'lfu'\n--data=\u201cmy file.csv\u201d\n--noheader\n",
        '"# a, b"\n"--steps=5"\n""\n\'--policy=lfu\'\n"--data=""my file.csv"""\n"--noheader"\n',
    ],
)
def test_every_spelling_gives_the_same_options(text):
    assert read(text) == (Options(5, "lfu", "my file.csv", header=False), [])


def test_a_title_is_skipped_with_a_word():
    with pytest.warns(UserWarning, match="f, line 1: Skipped the title 'Steps of my best run'"):
        assert read("Steps of my best run\n\n--steps=5\n")[0].steps == 5


def test_another_encoding_is_refused_and_names_no_flag_of_the_data():
    with pytest.raises(InputError, match=r"not utf-8 text; .*save it as UTF-8\.$"):
        read(gzip.compress("--data=é€".encode("cp1252")))


@pytest.mark.parametrize(("files", "mentions"), [(1500, 1), (40, 2)])
def test_flagfiles_that_lead_to_too_many_are_refused(files, mentions):
    for number in range(files):
        Path(f"{number}").write_text(f"--flagfile={number + 1}\n" * mentions)
    Path(f"{files}").write_text("--steps=2")
    with pytest.raises(InputError, match=r"^f leads to over 200 flagfiles"):
        read("--flagfile=0")


def test_quotes_round_a_text_are_refused_unless_they_are_on_the_command_line():
    with pytest.raises(InputError, match="f, line 1: the quotes round the value of --system"):
        read('--system="Be brief."')
    assert read("--steps=2", '--system="Be brief."')[0].system == '"Be brief."'


@pytest.mark.parametrize("name", ["data", "system"])
@pytest.mark.parametrize("value", ["a # x", "a // x", "Start each heading with #"])
def test_what_looks_like_a_comment_after_a_value_is_part_of_it_with_a_warning(name, value):
    with pytest.warns(UserWarning, match=f"f, line 1: All of '{value}' is the value of --{name}"):
        assert getattr(read(f"--{name}={value}")[0], name) == value


def test_a_hash_that_is_no_comment_stays_in_its_value():
    Path("a # b").touch()
    assert read("--data=a # b\n--system=You are #1\n--delimiter=#")[0] == Options(
        data="a # b", system="You are #1", delimiter="#"
    )
    assert read('--data="c # d"')[0].data == "c # d"


def test_flagfiles_nest_in_place():
    Path("in ner").write_text("--steps=2\n--policy=lfu\n--data=a\n", "utf-16")
    options, _ = read('--steps=9\n--flagfile "in ner"\n--data=b\n--flagfile=\n', "--policy=lru")
    assert options == Options(2, "lru", "b")


def test_a_circle_of_flagfiles_is_refused():
    with pytest.raises(InputError, match=r"whether \./f leads back to itself"):
        read("--steps=2\n--flagfile=./f")


def test_what_absl_could_use_keeps_its_meaning():
    Path('"a"').touch()
    text = 'runs/a\n--data="a"\n--delimiter= |\n--undefok=O-d\n--O-d=1\n--system="Hi" = \'you\'\nruns/b'
    found = read(text, has_positionals=True)
    assert found == (Options(data='"a"', delimiter=" |", system="\"Hi\" = 'you'"), ["runs/a", "runs/b"])


@pytest.mark.parametrize(
    "value", ['"a"', "''", '"', " a", "= a", "--steps=3", "# a # b", "a\u2028b\x0cc", ""]
)
def test_a_workdirs_flags_come_back_as_they_were(value):
    options = Options(data=value, delimiter=value, system=value)
    assert read(f"# jaxfront train\n{as_flagfile(options)}", name="flags.txt")[0] == options


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("--steps=2\n\n--steps=0\n--steps=3", "in f, line 3: .*--steps=0"),
        ("--steps\n2\n--step=3", "in f, line 3: .*Did you mean: steps"),
        ("--steps=2 --policy=lfu", "in f, line 1: .*--steps=2 --policy"),
        ("--Steps=2", "in f, line 1: .*Did you mean: steps"),
        ("--noheader=1", "in f, line 1: .*does not take an argument"),
        ("--steps=2\nwords", "f, line 2: 'words' is no flag"),
        ("user,item\n1,2", "f, line 1: 'user,item' is no flag"),
        *(
            (f"{line}\n--data=a", "f, line 1: .* is no flag")
            for line in ("steps 2", "stepz=2", "\u2013seed 2")
        ),
        *(
            (f"{line}\n--data=a", "f, line 1: .* is no flag")
            for line in ("noheader", "jaxfront train --steps 2")
        ),
        ("\n--flagfile=absent", "f, line 2: absent: "),
        (b"--data=\xc3\xa9\n--system=\xe9", "f: line 2 is not utf-8 text; .*save it as UTF-8"),
    ],
)
def test_an_error_names_the_file_and_the_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)
