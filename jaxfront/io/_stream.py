"""Opens a trace's bytes, whatever has compressed them."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxfront._errors import InputError

HEAD_NBYTES = 1 << 16


def _open_zstd(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


# The second of zstd's marks is that of a skippable frame, which pzstd writes first.
_CODECS: tuple[tuple[bytes, str, Callable[[Any], Any]], ...] = (
    (rb"\x1f\x8b\x08", "gzip", gzip.open),
    (rb"\xfd7zXZ\x00", "xz", lzma.open),
    (rb"BZh[1-9](1AY&SY|\x17rE8P)", "bzip2", bz2.open),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "zstd", _open_zstd),
)


class _Filling(io.RawIOBase):
    """Fills every read, so that `peek` sees as much of a pipe or a decompressor as of a file."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (data := self._source.read(len(buffer) - filled)):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        return filled


@contextlib.contextmanager
def open_stream(
    path: str | os.PathLike[str], *, flag: str = "--trace"
) -> Iterator[tuple[io.BufferedReader, str | None]]:
    """Gives the decompressed bytes, whose first `peek` is `HEAD_NBYTES` long, and the compression's name.

    An `InputError` raised while the file is open, by the caller too, gets the path put before it.
    """
    name, codec = os.fspath(path), None
    name = name if name.isprintable() else repr(name)
    try:
        with open(path, "rb") as file:
            stream: io.BufferedReader = io.BufferedReader(_Filling(file), HEAD_NBYTES)
            head = stream.peek()
            for mark, candidate, opener in _CODECS:
                if re.match(mark, head):
                    codec = candidate
                    stream = io.BufferedReader(_Filling(opener(stream)), HEAD_NBYTES)
            if codec and any(re.match(mark, stream.peek()) for mark, _, _ in _CODECS):
                raise InputError(f"this is compressed twice; unpack it with {codec} first.")
            yield stream, codec
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if codec and not getattr(error, "errno", None):
            raise InputError(f"{name}: this {codec} file is cut short or damaged; copy it again.") from None
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{name}: the file cannot be read ({reason}); check the path of {flag}.") from None
