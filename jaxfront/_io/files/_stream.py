"""The one place that opens a user's file and undoes its compression."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxfront._core._errors import InputError

_HEAD_NBYTES = 1 << 16
_SUFFIX = re.compile(r"(\.crop_nb_\d+)?(\.(gz|gzip|xz|bz2|bzip2|zstd?))?\Z")


def _open_zstd(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


# The second of zstd's marks is that of a skippable frame, which pzstd writes first.
_CODECS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b\x08", gzip.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}
_ANY_MARK = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), mark) for name, (mark, _) in _CODECS.items())
)


def codec_of(head: bytes) -> str | None:
    """The compression of a file that starts with `head`."""
    return match.lastgroup if (match := _ANY_MARK.match(head)) else None


def suffix_of(name: str) -> str:
    """The ending that tells the format: `.csv` for `a.CSV.gz`, `.fbin` for the cropped `a.fbin.crop_nb_9`."""
    return os.path.splitext(_SUFFIX.sub("", name.lower()))[1]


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
def open_stream(path: str | os.PathLike[str]) -> Iterator[tuple[io.BufferedReader, str | None]]:
    """Gives the decompressed bytes, whose first `peek` is 64 KiB long, and the compression's name.

    They are seekable if they are those of a plain file. An `InputError` raised while the file is open, by the
    caller too, gets the path put before it.
    """
    name, codec = os.fspath(path), None
    name = name if name and name.isprintable() else repr(name)
    try:
        with open(path, "rb", buffering=0) as file:
            is_plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            stream: io.BufferedReader = io.BufferedReader(file if is_plain else _Filling(file), _HEAD_NBYTES)
            if codec := codec_of(stream.peek()):
                stream = io.BufferedReader(_Filling(_CODECS[codec][1](stream)), _HEAD_NBYTES)
                if codec_of(stream.peek()):
                    raise InputError(f"this is compressed twice; unpack it with {codec} first.")
            yield stream, codec
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{name}: there is no such file; check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name}: this is a folder; give one file.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if codec and not getattr(error, "errno", None):
            raise InputError(f"{name}: this {codec} file is cut short or damaged; copy it again.") from None
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"{name}: the file cannot be read ({reason}); check its path and permissions."
        ) from None
