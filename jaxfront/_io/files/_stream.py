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
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxfront._core._errors import InputError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HEAD_NBYTES = 1 << 16
_SUFFIX = re.compile(r"(\.crop_nb_\d+)?(\.(gz|gzip|xz|bz2|bzip2|zstd?))?\Z")


class _Readable(Protocol):
    def read(self, nbytes: int, /) -> bytes: ...


class _Codec(NamedTuple):
    signature: bytes
    open: Callable[[io.BufferedReader], _Readable]


def _open_zstd(file: io.BufferedReader) -> _Readable:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


_CODECS = {
    "gzip": _Codec(rb"\x1f\x8b\x08", gzip.open),
    "xz": _Codec(rb"\xfd7zXZ\x00", lzma.open),
    "bzip2": _Codec(rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    # The second signature is that of a skippable frame, which pzstd writes first.
    "zstd": _Codec(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}


def codec_of(head: bytes) -> str | None:
    """The compression of a file that starts with `head`."""
    return next((name for name, codec in _CODECS.items() if re.match(codec.signature, head)), None)


def suffix_of(name: str) -> str:
    """The ending that tells the format: `.csv` for `a.CSV.gz`, `.fbin` for the cropped `a.fbin.crop_nb_9`."""
    return os.path.splitext(_SUFFIX.sub("", name.lower()))[1]


class _Filling(io.RawIOBase):
    """Fills every read, so that `peek` sees as much of a pipe or a decompressor as of a file."""

    def __init__(self, source: _Readable) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        filled = 0
        while filled < len(view) and (data := self._source.read(len(view) - filled)):
            view[filled : filled + len(data)] = data
            filled += len(data)
        return filled


@contextlib.contextmanager
def open_stream(path: str | os.PathLike[str]) -> Iterator[tuple[io.BufferedReader, str | None]]:
    """Gives the decompressed bytes, whose first `peek` is 64 KiB long, and the compression's name.

    They are seekable if they are those of a plain file. An `InputError` raised while the file is open, by the
    caller too, gets the path put before it.
    """
    codec = None
    name = os.fspath(path)
    name = name if name and name.isprintable() else repr(name)
    try:
        with open(path, "rb", buffering=0) as file:
            is_plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            stream: io.BufferedReader = io.BufferedReader(file if is_plain else _Filling(file), _HEAD_NBYTES)
            if codec := codec_of(stream.peek()):
                stream = io.BufferedReader(_Filling(_CODECS[codec].open(stream)), _HEAD_NBYTES)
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
