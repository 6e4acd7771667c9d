"""One writer to a file or a folder.

The kernel releases a lock however its process ends. Some cluster file systems have no locks. There a writer
holds a lease: a file that it creates exclusively and keeps touching. A killed writer's lease is taken over at
once on its own machine, and from another when it has gone untouched for `_LEASE_SECONDS`.
"""

import contextlib
import errno
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import FULL, UNSUPPORTED, writing_to

_LEASE_SECONDS = 30.0
_TOUCH_SECONDS = 0.5
_NO_LOCKS = UNSUPPORTED | {errno.ENOLCK, errno.EPERM}


def _taken(path: Path) -> InputError:
    return InputError(f"{path} has another writer. Wait for it to end, or give another path.")


def lock(file: BinaryIO, path: Path) -> contextlib.ExitStack:
    """Locks `file`, which stands for `path`, until both it and the result are closed."""
    held = contextlib.ExitStack()
    try:
        with writing_to(path):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _taken(path) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        held.enter_context(_lease(path))
    return held


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[None]:
    import filelock

    real = path.resolve()
    marker = real / ".lease" if real.is_dir() else real.with_name(f".{real.name}.lease")
    lease = filelock.SoftFileLease(
        marker, lease_duration=_LEASE_SECONDS, heartbeat_interval=_TOUCH_SECONDS, thread_local=False
    )
    touches: set[int] = set()
    deadline = time.monotonic() + _LEASE_SECONDS

    def holder_is_alive() -> bool:
        with contextlib.suppress(FileNotFoundError):
            status = marker.stat()
            touches.add(status.st_mtime_ns)
            # A kill just after its creation leaves the file empty, and filelock never takes such a one over.
            if status.st_size == 0 and time.monotonic() > deadline:
                marker.unlink()
        return len(touches) > 1

    with writing_to(path):
        try:
            lease.acquire(timeout=2 * _LEASE_SECONDS, cancel_check=holder_is_alive)
        except filelock.Timeout:
            raise _taken(path) from None
    try:
        yield
    finally:
        lease.release()
    if lease.compromise:
        raise InputError(
            f"{path} lost its lease, as when a process stands still for {_LEASE_SECONDS:.0f} s, so another "
            "writer may have been there too. Run again, with one writer to this path."
        )


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Creates `folder` and holds its lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{folder} cannot be a folder: a file is in its way. Give another path.") from error
    except OSError as error:
        if error.errno in FULL:
            raise
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another path.") from error
    with file, lock(file, folder):
        yield
