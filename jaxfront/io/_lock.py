"""One writer to a folder."""

import contextlib
import errno
import fcntl
import warnings
from collections.abc import Iterator
from pathlib import Path

from jaxfront._errors import InputError

LOCK_NAME = ".lock"


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Creates `folder` and holds its lock, which the kernel releases however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK_NAME).open("ab")
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{folder} cannot be a folder: a file is in its way. Give another path.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another path.") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another process is writing to {folder}. Wait for it to end, or give another path."
            ) from None
        except OSError as error:
            # Some cluster file systems are mounted without locks.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warnings.warn(f"{folder} cannot be locked, so a second writer would go unnoticed.", stacklevel=3)
        yield
