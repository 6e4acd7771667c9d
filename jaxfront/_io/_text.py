"""Turns a file's bytes into text, in one pass."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

from jaxfront._errors import InputError
from jaxfront._memory import require_memory

CHUNK_NBYTES = 1 << 21
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def count_lines(text: str) -> int:
    """Counts the line ends in `text`: LF, CRLF or CR."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, splits only at LF, CRLF and CR."""
    return re.split(r"\r\n?|\n", text)


def whole_text(chunks: Iterable[str]) -> str:
    """For files that are meant to be small."""
    kept, length = [], 0
    for chunk in chunks:
        kept.append(chunk)
        length += len(chunk)
        require_memory(2 * length, "its text", "check the path, or split the file")  # In pieces, and joined
    return "".join(kept)


def text_chunks(
    file: io.BufferedIOBase, encoding: str | None, notes: list[str], *, flag: str | None = "--encoding"
) -> Iterator[str]:
    """Yields the file's text in pieces, without a byte-order mark and without splitting a CRLF.

    With no `encoding` and no mark, the first chunk that is not ASCII decides: UTF-8 if it holds any
    UTF-8 character, and otherwise Windows-1252, with a note. `flag` names an encoding, if any does.
    """
    other = f"; {flag} sets another encoding." if flag else "."
    remedy = f"name its encoding with {flag}" if flag else "save it as UTF-8"
    chunk = _read_chunk(file)
    encoding = _marked_encoding(chunk) if encoding is None else _checked(encoding)
    if encoding is None and (encoding := _wide_encoding(chunk)):
        notes.append(f"Read the file as {encoding.upper()}{other}")
    decoder = codecs.getincrementaldecoder(encoding or "ascii")()
    line, held, mark = 1, "", "\ufeff"
    while True:
        if encoding is None and not chunk.isascii():
            encoding = "windows-1252" if chunk.decode("utf-8", "ignore").isascii() else "utf-8"
            decoder = codecs.getincrementaldecoder(encoding)()
            if encoding != "utf-8":
                notes.append(f"Read the file as Windows-1252, as it is not UTF-8{other}")
        try:
            text = (held + decoder.decode(chunk, final=not chunk)).removeprefix(mark)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += count_lines(held + error.object[: error.start].decode(encoding or "ascii", "replace"))
            raise InputError(
                f"line {line} is not {encoding} text; {remedy} or, if it is binary, save it as text."
            ) from None
        if "\0" in text:
            line += count_lines(text[: text.index("\0")])
            raise InputError(
                f"line {line} holds a zero byte, so the file is binary, damaged or in another encoding; "
                f"{remedy}, or save it as text."
            )
        if not chunk:
            yield text
            return
        text, held = (text[:-1], "\r") if text.endswith("\r") else (text, "")
        yield text
        line, mark = line + count_lines(text), ""
        chunk = _read_chunk(file)


def _read_chunk(file: io.BufferedIOBase) -> bytes:
    # Ending at a line end keeps the character that decides the encoding in one piece.
    return file.read(CHUNK_NBYTES) + file.readline(1 << 16)


def _checked(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding={encoding!r} is not a text encoding; give one such as utf-8, utf-16 or windows-1252."
        ) from None
    return encoding


def _marked_encoding(start: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)


def _wide_encoding(start: bytes) -> str | None:
    # In UTF-16, digits, delimiters and Latin letters all have their zero byte on the same side.
    even, odd = start[:1024:2], start[1:1024:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return encoding
    return None
