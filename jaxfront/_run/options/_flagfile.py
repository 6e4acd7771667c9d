"""Reads flagfiles: one flag on each line, as absl has them and as people save them.

A line that absl could use keeps absl's meaning, unless a shell would give it another: then it is refused.
"""

import enum
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._io._messages import shown
from jaxfront._io.files._signatures import refuse_other_formats
from jaxfront._io.files._stream import open_stream
from jaxfront._io.files._text import split_lines, text_chunks, whole_text

# The name and the start of the flagfile in a workdir, whose values are never put in quotes.
_STORED_NAME, STORED_TITLE = "flags.txt", "# jaxfront "
_INCLUDE = "flagfile"
_MOST_FILES = 200
_COMMENTS = ("#", "//")
_QUOTES = ('""', "''", "\u201c\u201d", "\u201e\u201c", "\u2018\u2019")
_FLAG = re.compile(r"--?(\w[\w.-]*)(?:(?:\s+=\s*|=|\s+)(.*))?", re.DOTALL)


class Value(enum.Enum):
    """What a flag takes."""

    NONE = "nothing, unless it is on the flag's own line"
    PARSED = "a number or one of some words"
    NAME = "a path, a column or other text in which quotes at the ends are no part of the name"
    TEXT = "any text"


class Argument(NamedTuple):
    """`file` is the flagfile that holds it, or None for the command line."""

    text: str
    file: str | None = None
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def expand_flagfiles(
    arguments: Iterable[str], takes: Mapping[str, Value], notes: list[str], *, has_positionals: bool
) -> list[Argument]:
    """Returns `arguments` with each `--flagfile` replaced by what its file holds.

    `takes` has the flags that exist. Unless the command `has_positionals`, a line that is no flag is a title
    or a mistake.
    """
    reader = _Reader({**takes, _INCLUDE: Value.NAME}, notes, has_positionals, [])
    return list(reader.expanded(map(Argument, arguments), ()))


class _TooManyError(InputError):
    """It needs no list of the files that led to it."""


class _Reader(NamedTuple):
    takes: Mapping[str, Value]
    notes: list[str]
    has_positionals: bool
    opened: list[str]

    def expanded(self, arguments: Iterable[Argument], parents: tuple[str, ...]) -> Iterator[Argument]:
        arguments = iter(arguments)
        for argument in arguments:
            flag, equals, path = argument.text.partition("=")
            if flag not in (f"--{_INCLUDE}", f"-{_INCLUDE}"):
                yield argument
                if argument.text == "--":
                    yield from arguments
                continue
            try:
                if not equals and not (path := next(arguments, Argument("")).text):
                    raise InputError("--flagfile has no value. Give a file.")
                if (path := os.path.expanduser(path.strip())) and os.path.realpath(path) in parents:
                    self.notes.append(f"{argument.place}: Skipped {path}, which is already being read.")
                elif path:
                    yield from self.expanded(self._read(path), (*parents, os.path.realpath(path)))
            except _TooManyError:
                raise
            except InputError as error:
                raise InputError(f"{argument.place}: {error}" if argument.file else str(error)) from None

    def _read(self, path: str) -> list[Argument]:
        self.opened.append(path)
        if len(self.opened) > _MOST_FILES:
            raise _TooManyError(f"{self.opened[0]} leads to over {_MOST_FILES} flagfiles; join some of them.")
        with open_stream(path) as (stream, _):
            refuse_other_formats(stream.peek(), any_text=True)
            text = whole_text(text_chunks(stream, None, has_option=False))
        is_stored = os.path.basename(path) == _STORED_NAME and text.startswith(STORED_TITLE)
        arguments: list[Argument] = []
        titles: list[Argument] = []
        for number, whole in enumerate(split_lines(text), 1):
            line = whole.strip()
            here = Argument(line, path, number)
            if not line or whole.startswith(_COMMENTS):
                continue
            last = arguments[-1].text if arguments else ""
            if last.startswith("-") and self.takes.get(name := last.lstrip("-"), Value.NONE) != Value.NONE:
                arguments[-1] = self._flag(name, line, here, is_stored)
                continue
            row = _without_cell_quotes(line)
            if not row or row.startswith(_COMMENTS):
                continue
            if flag := _FLAG.fullmatch(row):
                name = flag[1].lower() if self._is_known(flag[1].lower()) else flag[1]
                arguments.append(self._flag(name, flag[2], here, is_stored))
            elif self.has_positionals or row == "--":
                arguments.append(here)
            elif arguments or self._resembles_a_flag(row):
                raise _no_flag(here)
            else:
                titles.append(here)
        if titles and not arguments:
            raise _no_flag(titles[0])
        if not arguments:
            self.notes.append(f"{path} holds no flags.")
        self.notes.extend(f"{title.place}: Skipped the title {shown(title.text)}." for title in titles)
        return arguments

    def _is_known(self, name: str) -> bool:
        return name in self.takes or name.removeprefix("no") in self.takes

    def _resembles_a_flag(self, line: str) -> bool:
        """Such as `steps: 5`, or a flag whose dashes a word processor has joined."""
        setting = re.match(r"\W*(\w+)(\s*[=:]|\s+\S+\Z|\Z)", line)
        is_known = setting and self._is_known(setting[1])
        return bool(is_known or re.search(r"(^|[\s,;\"])(--|^[-\u2013\u2014])\w|^\w+\s*=", line))

    def _flag(self, name: str, value: str | None, here: Argument, is_stored: bool) -> Argument:
        if value is None:
            return here._replace(text=f"--{name}")
        takes, bare = self.takes.get(name), _without_quotes(value)
        if takes == Value.TEXT:
            if bare != value.strip() and not is_stored:
                raise InputError(
                    f"{here.place}: the quotes round the value of --{name} could be part of it or not; "
                    "remove them or, to keep them, give the flag on the command line."
                )
        elif takes != Value.NAME or not (is_stored or os.path.lexists(value) or _is_delimiter(value)):
            value = bare
        return here._replace(text=f"--{name}={value}")


def _no_flag(line: Argument) -> InputError:
    return InputError(
        f"{line.place}: {shown(line.text)} is no flag; write --name=value, or start a comment with #."
    )


def _is_delimiter(value: str) -> bool:
    """Bare punctuation, to which a space before it belongs."""
    return value.strip() == _without_quotes(value) and not any(map(str.isalnum, value))


def _without_quotes(value: str) -> str:
    value = value.strip()
    return value[1:-1] if len(value) > 1 and value[0] + value[-1] in _QUOTES else value


def _without_cell_quotes(line: str) -> str:
    """A spreadsheet doubles the quotes inside those that it puts round a line."""
    bare = _without_quotes(line)
    return (bare.replace('""', '"') if bare != line and line[0] == '"' else bare).strip()
