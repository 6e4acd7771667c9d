"""The manual against the code: its examples run, its links lead somewhere, and its flags exist."""

import dataclasses
import re
import shlex
from pathlib import Path

import jax
import pytest

from jaxfront._jobs._registry import JOBS
from jaxfront.cli import _main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def resolves(folder, target):
    name, _, anchor = target.partition("#")
    if not (path := folder / name).exists():
        return False
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE) if anchor else []
    return not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def commands(page):
    """The words after `jaxfront` in each of a page's shell examples and code spans."""
    blocks = [text for kind, text in BLOCK.findall(read(page)) if kind in ("sh", "console")]
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]
    for line in lines + spans:
        if found := re.search(r"^(?:\$ |srun .*? )?jaxfront (.*)", line):
            yield shlex.split(found[1], comments=True)


def flags_of(name):
    fields = dataclasses.fields(_main.COMMANDS[name].flags)
    negated = [f"no{field.name}" for field in fields if field.type in (bool, bool | None)]
    return {"help", "flagfile", *negated, *(field.name for field in fields)}


def unknown_words(words):
    """The command or the flags among `words` that `jaxfront` lacks."""
    if words[0] in ("COMMAND", "--help", "--version"):
        return []
    names = [name for name in _main.COMMANDS if all(map(str.__eq__, name.split(), words))]
    if not names:
        return words[:2]
    if names == ["sweep"]:  # It also takes the flags of the command that it runs.
        names = _main.COMMANDS
    known = set().union(*map(flags_of, names))
    return [word for word in words if (flag := re.match(r"--(\w+)", word)) and flag[1] not in known]


@pytest.fixture
def with_the_example_job(monkeypatch):
    """Adds the job that docs/architecture.md shows how to write."""
    (example,) = [text for _, text in BLOCK.findall(read(ROOT / "docs/architecture.md")) if "(Job" in text]
    exec(example, names := {"__name__": "__main__"})
    monkeypatch.setattr(_main, "COMMANDS", _main.commands_for({**JOBS, "square": names["Square"]()}))


@pytest.mark.usefixtures("with_the_example_job")
def test_the_example_job_runs_and_verifies(jaxfront, tmp_path):
    assert jaxfront("square", "--side=3", f"--workdir={tmp_path}").out == "area  9.0\n"
    assert jaxfront("verify", tmp_path).status == 0


@pytest.mark.parametrize("library", ["embedding", "kmeans", "cost", "determinism"])
def test_every_example_on_a_librarys_page_runs(library, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / f"{library}.md"
    first, *others = [text for kind, text in BLOCK.findall(read(page)) if kind == "python"]
    names = {"__name__": "example"}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(first, names)
        assert capsys.readouterr().out
        for example in others:
            exec(example, names)


def test_the_readme_s_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = [text for kind, text in BLOCK.findall(read(PAGES[0])) if kind == "python"]
    assert examples
    names = {"__name__": "example"}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for example in examples:
            exec(example, names)


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, target) for page in PAGES for target in re.findall(r"\]\(([^):]+)\)", prose(page))]
    broken = [
        f"{page.name}: {target}"
        for page, target in links
        if not resolves(page.parent, page.name + target if target.startswith("#") else target)
    ]
    assert links
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", read(PAGES[0]), re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == sorted(PAGES[1:])


def test_every_page_that_the_code_names_exists():
    folders = [ROOT / name for name in ("jaxfront", "experiments", "scripts", "tests")]
    found = [
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".flags", ".sh")
    ]
    named = [
        (path.name, target)
        for path in [ROOT / "Makefile", *found]
        for target in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", read(path))
    ]
    assert named
    assert [(name, target) for name, target in named if not resolves(ROOT, target)] == []


@pytest.mark.usefixtures("with_the_example_job")
def test_every_command_and_flag_in_the_pages_exists():
    used = [(page.name, words) for page in PAGES for words in commands(page)]
    assert used
    assert [(name, unknown) for name, words in used if (unknown := unknown_words(words))] == []
    assert unknown_words(["collective", "fit", "--nojson", "--cache_rows=1"]) == ["--cache_rows=1"]
