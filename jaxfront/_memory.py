"""How much memory this process may have, and the one refusal of what cannot fit in it."""

import contextlib
import functools
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from jaxfront._errors import InputError
from jaxfront._units import format_nbytes


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    """Refuses `what` if the `nbytes` that it needs at the least cannot fit, even with nothing else running.

    Call it before allocating: Linux grants almost any size, and kills the process when the pages are used.
    """
    if nbytes > (limit := memory_nbytes()):
        raise InputError(
            f"{what} would take at least {format_nbytes(int(nbytes))} of memory, and this process may have "
            f"{format_nbytes(limit)}; {remedy}."
        )


@functools.cache
def memory_nbytes() -> int:
    """The least of the machine's memory, the limit of a container or a Slurm job, and `ulimit -v`."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *cgroup_limits(Path("/"))]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    return min(limits if address_space == resource.RLIM_INFINITY else [*limits, address_space])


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
        name, own = "memory.limit_in_bytes" if controllers else "memory.max", PurePosixPath(group.lstrip("/"))
        # A container may see its own group as the root, so those that are absent do not count.
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is spelled "max".
                yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
