"""Tells, without reading a point's input, whether its stored results are still those of its flags."""

import glob
import os
import re
import sys
from collections.abc import Iterator

from jaxfront._run._job import sha256_of
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Role
from jaxfront._run.options._shared import OutputFlags
from jaxfront._version import __version__

_MARKS = ("delimiter", "decimal")  # Their "." or "*" names no files.


def stamp(options: OutputFlags) -> str:
    """Changes with a run's flags, and whenever a file of its input is written, added, renamed or removed.

    A file's time of change is set by the system alone, so it also shows a copy that keeps size and date.
    """
    names = _flags.with_role(options, Role.RESULT, Role.INPUT, Role.LENGTH)
    kind = type(options)
    given = {name: value for name in names if (value := getattr(options, name)) != getattr(kind, name)}
    inputs = [name for name in _flags.with_role(options, Role.INPUT) if name not in _MARKS]
    values = [getattr(options, name) for name in inputs]
    paths = [path for value in values if isinstance(value, str) for path in _named_paths(value)]
    statuses = {os.path.abspath(path): os.stat(path) for path in paths if os.path.isfile(path)}
    files = {path: (one.st_size, one.st_mtime_ns, one.st_ctime_ns) for path, one in statuses.items()}
    # The built-in data comes with Python, and a release may read a file otherwise.
    return sha256_of([given, files, sys.version, __version__])


def _named_paths(value: str) -> Iterator[str]:
    """All that a flag's value may mean: a file, a list, FILE:NAME, all files below a folder, or a pattern."""
    for part in dict.fromkeys([value, *re.split("[,:]", value)]):
        pattern = glob.escape(part)
        pattern = os.path.join(pattern, "**") if os.path.isdir(part) else pattern.replace("[*]", "*")
        yield from sorted(glob.glob(pattern, recursive=True))
