"""Replaces `--flagfile=FILE` by the flags in the file, one on each line. absl then parses them.

absl's own reader decodes by the locale, keeps a byte-order mark, and does not say which file and line a flag
came from. Nor does it take what people write beyond its format: a title above the first flag, quotes round a
line or a value, and a space in place of the `=`. Quotes that could be part of a value are refused.
As in absl, what looks like a comment after a value is part of that value. It gets a warning.
"""

import os
import re
import warnings
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._io._messages import shown
from jaxfront._io.files._signatures import refuse_other_formats
from jaxfront._io.files._stream import open_stream
from jaxfront._io.files._text import split_lines, text_chunks, whole_text

STORED_TITLE = "# jaxfront "
"""Starts a workdir's `flags.txt`, whose values are read exactly as they are written."""
_MOST_FILES = 200
_QUOTES = ('""', "''", "\u201c\u201d", "\u201e\u201c", "\u2018\u2019")
_FLAG = re.compile(r"--?(\w[\w.-]*)(?:(?:\s+=\s*|=|\s+)(.*))?", re.DOTALL)
_TRAILING_COMMENT = re.compile(r"\s(#(?!\d)|//)")


class Syntax(NamedTuple):
    """A command's flags, those of them that take any text, and whether it has arguments that are no flags."""

    names: Collection[str]
    texts: Collection[str]
    has_positionals: bool


class Argument(NamedTuple):
    """`file` is the flagfile that holds it, or None for the command line."""

    text: str
    file: str | None = None
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def read_flagfiles(arguments: Iterable[str], syntax: Syntax) -> list[Argument]:
    """Returns `arguments` with each `--flagfile` replaced by what its file holds. Warns of what it skips."""
    pending = [Argument(text) for text in arguments]
    expanded: list[Argument] = []
    opened: list[str] = []
    while pending and pending[0].text != "--":
        argument = pending.pop(0)
        flag, equals, path = argument.text.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        if not equals and not (pending and (path := pending.pop(0).text)):
            raise _error(argument, "--flagfile has no value. Give a file.")
        if path := os.path.expanduser(path.strip()):
            opened.append(path)
            if len(opened) > _MOST_FILES:
                raise InputError(
                    f"{opened[0]} leads to over {_MOST_FILES} flagfiles; join some of them, or see whether "
                    f"{path} leads back to itself."
                )
            pending[:0] = _arguments(path, _read(path, argument), syntax)
    return expanded + pending


def _read(path: str, named_by: Argument) -> str:
    try:
        with open_stream(path) as (stream, _):
            refuse_other_formats(stream.peek(), any_text=True)
            return whole_text(text_chunks(stream, None, has_option=False))
    except InputError as error:
        raise _error(named_by, str(error)) from None


def _arguments(path: str, text: str, syntax: Syntax) -> list[Argument]:
    is_stored = os.path.basename(path) == "flags.txt" and text.startswith(STORED_TITLE)
    arguments: list[Argument] = []
    titles: list[Argument] = []
    for number, written in enumerate(split_lines(text), 1):
        line = Argument(written.strip(), path, number)
        bare = _without_cell_quotes(line.text)
        if not bare or bare.startswith(("#", "//")):
            continue
        above = arguments[-1].text if arguments else ""
        if above.startswith("--") and "=" not in above and not bare.startswith("--"):
            # absl takes it as the value of the flag above it, unless that is a switch.
            arguments.append(line._replace(text=_plain_value(above[2:], line.text, line, syntax)))
        elif flag := _FLAG.fullmatch(bare):
            name, value = flag.groups()
            if value is not None and not is_stored:
                value = _plain_value(name, value, line, syntax)
            arguments.append(line._replace(text=f"--{name}" if value is None else f"--{name}={value}"))
        elif syntax.has_positionals:
            arguments.append(line)
        elif arguments or _resembles_a_flag(bare, syntax):
            raise _no_flag(line)
        else:
            titles.append(line)
    if titles and not arguments:
        raise _no_flag(titles[0])
    for title in titles:
        warnings.warn(f"{title.place}: Skipped the title {shown(title.text)}.", stacklevel=2)
    if not arguments:
        warnings.warn(f"{path} holds no flags.", stacklevel=2)
    return arguments


def _plain_value(name: str, value: str, line: Argument, syntax: Syntax) -> str:
    """Drops the spaces and the quotes round a value, unless they may be part of it."""
    is_text = name in syntax.texts
    if not is_text and os.path.lexists(value):
        return value
    bare = _without_quotes(value)
    is_quoted = bare != value.strip()
    if is_text and is_quoted:
        raise _error(
            line,
            f"the quotes round the value of --{name} could be part of it or not; remove them or, to keep "
            "them, give the flag on the command line.",
        )
    is_one_string = is_quoted and value.strip()[0] not in bare
    if _TRAILING_COMMENT.search(line.text) and not is_one_string:
        warnings.warn(
            f"{line.place}: All of {shown(value)} is the value of --{name}; a comment needs its own line.",
            stacklevel=2,
        )
    is_delimiter = not is_quoted and not any(map(str.isalnum, value))  # A space before it belongs to it.
    return value if is_text or is_delimiter else bare


def _resembles_a_flag(line: str, syntax: Syntax) -> bool:
    """Such as `steps: 5`, or a flag whose dashes a word processor has joined. That is no title."""
    setting = re.match(r"\W*(\w+)(\s*[=:]|\s+\S+\Z|\Z)", line)
    if setting and (setting[1] in syntax.names or setting[1].removeprefix("no") in syntax.names):
        return True
    return re.search(r"(^|[\s,;\"])(--|^[-\u2013\u2014])\w|^\w+\s*=", line) is not None


def _without_quotes(value: str) -> str:
    value = value.strip()
    return value[1:-1] if len(value) > 1 and value[0] + value[-1] in _QUOTES else value


def _without_cell_quotes(line: str) -> str:
    """A spreadsheet doubles the quotes inside those that it puts round a line."""
    bare = _without_quotes(line)
    return (bare.replace('""', '"') if bare != line and line[0] == '"' else bare).strip()


def _no_flag(line: Argument) -> InputError:
    return _error(line, f"{shown(line.text)} is no flag; write --name=value, or start a comment with #.")


def _error(argument: Argument, message: str) -> InputError:
    return InputError(f"{argument.place}: {message}" if argument.file else message)
