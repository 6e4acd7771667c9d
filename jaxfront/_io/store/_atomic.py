"""Writes that a kill or a full disk cannot leave half done."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PARTIAL_SUFFIX = ".partial"

FULL = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})
# How file systems say that they lack a call. 524 is the kernel's own ENOTSUPP, which Lustre and NFS let out.
UNSUPPORTED = frozenset({errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY, 524})


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Puts `path` into an `OSError` that names no file, as those of `write`, `fsync` and `close` do not."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def sync_folder(folder: Path) -> None:
    """Makes the creations and renames in `folder` survive a power cut, if its file system has such a call."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with writing_to(folder):
            os.fsync(descriptor)
    except OSError as error:
        # Some systems sync only what is open for writing, which a folder cannot be.
        if error.errno not in UNSUPPORTED | {errno.EBADF}:
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` if the block succeeds. One writer at a time may use a path."""
    partial = path.with_name(path.name + _PARTIAL_SUFFIX)
    try:
        # Given a file that is only for writing, `numpy.save` goes round it, and can miss a full disk.
        with writing_to(path), partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
