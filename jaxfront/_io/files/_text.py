"""Turns a file's bytes into text. No encoding is guessed, since bytes do not show theirs."""

import codecs
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._spelling import spell

CHUNK_NBYTES = 1 << 21


def count_lines(text: str) -> int:
    """Counts the line ends in `text`: LF, CRLF or CR."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, splits only at LF, CRLF and CR."""
    return re.split(r"\r\n?|\n", text)


def whole_text(chunks: Iterable[str]) -> str:
    """For files that are meant to be small."""
    kept = []
    length = 0
    for chunk in chunks:
        kept.append(chunk)
        length += len(chunk)
        require_memory(2 * length, "its text", "check the path, or split the file")  # In pieces, and joined
    return "".join(kept)


def text_chunks(file: io.BufferedIOBase, encoding: str | None, *, has_option: bool = True) -> Iterator[str]:
    """Yields the file's text in pieces that split no CRLF. `has_option`: users can set `encoding`."""
    import webencodings

    name = "utf-8" if encoding is None else _checked(encoding)
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(name, codecs.lookup(name)), "strict")

    def remedy(example: str) -> str:
        other = f", or name its encoding, as in {spell('encoding', example)}" if has_option else ""
        return f"save it as UTF-8{other}"

    line = 1
    held = ""  # A CR at the end of a chunk, which an LF may follow.
    for chunk in itertools.chain(iter(functools.partial(file.read, CHUNK_NBYTES), b""), [b""]):
        try:
            text = held + decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            name = decoder.encoding.name
            if isinstance(error, UnicodeDecodeError):
                line += count_lines(held + error.object[: error.start].decode(name, "replace"))
            raise InputError(
                f"line {line} is not {name} text; unless the file is binary, {remedy('windows-1252')}."
            ) from None
        if "\0" in text:
            line += count_lines(text[: text.index("\0")])
            raise InputError(
                f"line {line} holds a zero byte, so the file is binary, damaged or in another encoding; "
                f"{remedy('utf-16-le')}."
            )
        held = "\r" if chunk and text.endswith("\r") else ""
        text = text.removesuffix(held)
        yield text
        line += count_lines(text)


def _checked(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"{spell('encoding', encoding)} is not a text encoding; give one such as utf-8 or windows-1252."
        ) from None
    return encoding
