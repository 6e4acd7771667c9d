"""One writer to a file or a folder. The kernel releases a lock however its process ends."""

import contextlib
import errno
import fcntl
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxfront._errors import InputError


def lock(file: BinaryIO, path: Path) -> None:
    """Locks `file`, which stands for `path`, until it is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{path} has another writer. Wait for it to end, or give another path.") from None
    except OSError as error:
        # Some cluster file systems are mounted without locks.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        warnings.warn(f"{path} cannot be locked, so a second writer would go unnoticed.", stacklevel=2)


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Creates `folder` and holds its lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{folder} cannot be a folder: a file is in its way. Give another path.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another path.") from error
    with file:
        lock(file, folder)
        yield
