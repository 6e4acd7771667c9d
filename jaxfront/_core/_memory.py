"""How much memory this process may have, and the one refusal of what cannot fit in it."""

import contextlib
import functools
import mmap
import os
import re
import resource
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from jaxfront._core._errors import InputError
from jaxfront._core._units import format_nbytes


class _TooLargeError(InputError, MemoryError):
    """A program that falls back to a smaller size catches it as it would a failed allocation."""


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    """Refuses `what` if the `nbytes` that it writes at the least cannot fit, even with nothing else running.

    Call it before allocating: Linux grants almost any size, and kills the process when the pages are used.
    """
    if nbytes > memory_nbytes():
        raise _TooLargeError(_shortfall(nbytes, what, remedy))


def require_mapping(nbytes: int, what: str, remedy: str) -> None:
    """Likewise for zeros, which take memory only where they are written, and so may never need it all.

    They are refused if the system would not grant them. If it would, and they cannot all fit, this warns.
    """
    if nbytes <= memory_nbytes():
        return
    try:
        mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS).close()
    except (OSError, OverflowError):
        raise _TooLargeError(_shortfall(nbytes, what, remedy)) from None
    warnings.warn(_shortfall(nbytes, f"{what}, once full,", remedy), stacklevel=2)


def _shortfall(nbytes: int, what: str, remedy: str) -> str:
    return (
        f"{what} would take at least {format_nbytes(int(nbytes))} of memory, and this process may have "
        f"{format_nbytes(memory_nbytes())}; {remedy}."
    )


def memory_nbytes() -> int:
    """The machine's memory, or the limit of a container or a Slurm job, with swap. At most `ulimit -v`."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    return min(_backed_nbytes(), sys.maxsize if address_space == resource.RLIM_INFINITY else address_space)


@functools.cache
def _backed_nbytes() -> int:
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([machine, *cgroup_limits(Path("/"))]) + swap_nbytes(Path("/"))


def swap_nbytes(root: Path) -> int:
    """The machine's, of which a container may have less."""
    if sys.platform == "darwin":  # It adds swap files while the disk has room.
        return shutil.disk_usage(root).free
    with contextlib.suppress(OSError):
        if total := re.search(r"SwapTotal: *(\d+) kB", (root / "proc/meminfo").read_text()):
            return int(total[1]) << 10
    return 0


def cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in version 1 or 2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = PurePosixPath(group.lstrip("/"))
        # A container may see its own group as the root, so those that are absent do not count.
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is spelled "max".
                yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
