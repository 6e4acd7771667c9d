"""What a sweep's folder remembers, in `sweep.json`: which workdir is which point's, and which are done."""

import dataclasses
import glob
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxfront._core._errors import InputError
from jaxfront._io.store._document import read_document, write_document
from jaxfront._run._calculation import ALWAYS_ASKED, sha256_of
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Role
from jaxfront._run.sweep._points import Point
from jaxfront._run.workdir._migration import inherited_flags
from jaxfront._run.workdir._workdir import SWEEP, Workdir
from jaxfront._version import __version__

TABLE = "sweep.csv"
_MARKS = ("delimiter", "decimal")  # Their "." or "*" names no files.
_LONGEST_VALUE, _LONGEST_NAME = 40, 120


@dataclasses.dataclass
class Entry:
    """A point's `flags`, and the `stamp` with which it last finished."""

    flags: dict[str, Any]
    stamp: str | None = None


class Index:
    """A point is known by its values of `swept`: the flags that have ever varied in the folder.

    So a workdir stays its point's when values, or whole flags, are added to the sweep.
    """

    def __init__(self, folder: Path, command: str, kind: Any) -> None:
        self.folder, self._command, self._kind = folder, command, kind
        self.swept: list[str] = []
        self.entries: dict[str, Entry] = {}
        self._path = Workdir(folder).sweep_index
        if Workdir(folder).environment.exists():
            raise InputError(f"{folder} holds a single run. Give the sweep another --workdir.")
        if self._path.exists():
            self._load(read_document(self._path, SWEEP))
        elif (folder / TABLE).exists():
            raise InputError(
                f"{folder / TABLE} would be overwritten, and {folder} holds no sweep. Give another --workdir."
            )

    def _load(self, stored: Mapping[str, Any]) -> None:
        if stored["command"] != self._command:
            raise InputError(f"{self.folder} holds a sweep of {stored['command']!r}. Give another --workdir.")
        defaults = _flags.stored(self._kind())  # A flag that is younger than a run had its default then.
        self.swept = stored["swept"]
        self.entries = {one["name"]: Entry(defaults | one["flags"], one["stamp"]) for one in stored["points"]}

    def save(self) -> None:
        points = [{"name": name, **vars(entry)} for name, entry in self.entries.items()]
        content = {"command": self._command, "swept": self.swept, "points": points}
        write_document(self._path, SWEEP, content)

    def workdir(self, name: str) -> Workdir:
        return Workdir(self.folder / name)

    def place(self, points: Sequence[Point], order: Sequence[str]) -> dict[str, Point]:
        """Gives each point the name of its workdir, which lists flags in the given `order`."""
        flags = [_flags.stored(point.options) for point in points]
        varied = (name for name in order if len({one.get(name) for one in flags}) > 1)
        self.swept = list(dict.fromkeys([*self.swept, *varied]))
        self._check_fixed(flags[0])
        names = {self._key(entry.flags): name for name, entry in self.entries.items()}
        taken, placed = {name.lower() for name in self.entries}, {}
        for point, own in zip(points, flags, strict=True):
            if (name := names.get(self._key(own))) is None:
                name = _free_name({flag: own[flag] for flag in self.swept}, taken)
            if name not in self.entries or not self.workdir(name).environment.exists():
                self.entries[name] = Entry(own)
            placed[name] = point
        # An earlier sweep's point that never began, as one with a mistyped path, is no part of the folder.
        self.entries = {
            name: entry
            for name, entry in self.entries.items()
            if name in placed or self.workdir(name).path.exists()
        }
        return placed

    def flags_of(self, name: str) -> dict[str, Any]:
        """With those that a run of an earlier release has inherited, which a new point does not get."""
        try:
            return self.entries[name].flags | inherited_flags(self.workdir(name).description())
        except InputError:
            return self.entries[name].flags

    def checksum(self, name: str) -> str | None:
        """That of the values which the point has read, if it has begun."""
        try:
            return self.workdir(name).description()["input"]["sha256"]
        except InputError:
            return None

    def unswept_differences(self, names: Sequence[str]) -> list[str]:
        """The other flags in which these points differ: a later sweep may give more steps or other data."""
        flags = [self.flags_of(name) for name in names]
        unswept = (name for name in _flags.stored(self._kind()) if name not in self.swept)
        return [name for name in unswept if len({_resolved(one[name]) for one in flags}) > 1]

    def outdated(self, current: Collection[str]) -> set[str]:
        """The points that read the input of one of the `current` ones while it held other values."""
        names, checksums = _flags.with_role(self._kind, Role.INPUT), {}
        for point in self.entries:
            if checksum := self.checksum(point):
                flags = self.flags_of(point)
                checksums[point] = tuple(_resolved(flags[name]) for name in names), checksum
        now = {checksums[point] for point in current if point in checksums}
        inputs = {input for input, _ in now}
        return {point for point, read in checksums.items() if read[0] in inputs and read not in now}

    def _key(self, flags: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(flags[name] for name in self.swept)

    def _check_fixed(self, now: Mapping[str, Any]) -> None:
        """Old workdirs would refuse such a change, but new ones would take it, and not be comparable."""
        fixed = [name for name in _flags.with_role(self._kind, Role.RESULT) if name not in self.swept]
        for point, entry in self.entries.items():
            changed = [name for name in fixed if entry.flags[name] != now[name]]
            if changed and self.workdir(point).environment.exists():
                changes = _flags.changes(changed, entry.flags, now)
                can_sweep = all(None not in (entry.flags[name], now[name]) for name in changed)
                other = ", or both values to sweep over them" if can_sweep else ""
                raise InputError(
                    f"{self.folder} holds a sweep with other flags: {changes}. Give another --workdir{other}."
                )


def _resolved(value: Any) -> Any:
    """One spelling for a path, which a run's `flags.txt` has in full."""
    return os.path.realpath(value) if isinstance(value, str) and os.path.exists(value) else value


def stamp(options: Any) -> str:
    """Changes with a run's flags, and whenever a file of its input is written, added, renamed or removed.

    A file's time of change is set by the system alone, so it also shows a copy that keeps size and date.
    """
    names, kind = _flags.with_role(options, Role.RESULT, Role.INPUT, Role.LENGTH), type(options)
    given = {name: value for name in names if (value := getattr(options, name)) != getattr(kind, name)}
    inputs = [name for name in _flags.with_role(options, Role.INPUT) if name not in _MARKS]
    values = [getattr(options, name) for name in inputs]
    paths = [path for value in values if isinstance(value, str) for path in _named_paths(value)]
    statuses = {os.path.abspath(path): os.stat(path) for path in paths if os.path.isfile(path)}
    files = {path: (one.st_size, one.st_mtime_ns, one.st_ctime_ns) for path, one in statuses.items()}
    # The built-in data comes with Python, and a release may read a file otherwise.
    return sha256_of([given, files, sys.version, __version__])


def has_unseen_input(command: str, options: Any) -> bool:
    """Whether it depends on what no `stamp` covers: a user's code, the machine, or a model from a hub."""
    return command in ALWAYS_ASKED or (command == "generate" and not os.path.isdir(options.model))


def _named_paths(value: str) -> Iterator[str]:
    """All that a flag's value may mean: a file, a list, FILE:NAME, all files below a folder, or a pattern."""
    for part in dict.fromkeys([value, *re.split("[,:]", value)]):
        pattern = glob.escape(part)
        pattern = os.path.join(pattern, "**") if os.path.isdir(part) else pattern.replace("[*]", "*")
        yield from sorted(glob.glob(pattern, recursive=True))


def _free_name(flags: Mapping[str, Any], taken: set[str]) -> str:
    """Adds it to `taken`, in lower case, since some file systems ignore case."""
    stem = ",".join(f"{name}={_word(value)}" for name, value in flags.items())[:_LONGEST_NAME].rstrip(".")
    name, number = stem or "run", 1
    while name.lower() in taken:
        name = f"{stem}~{(number := number + 1)}"
    taken.add(name.lower())
    return name


def _word(value: Any) -> str:
    """In characters that every file system and shell takes. Of a path, the end says most."""
    if value is None:
        return "default"
    text = value.rstrip("/").rpartition("/")[2] if isinstance(value, str) else json.dumps(value)
    return re.sub(r"[^\w.+=-]+", "_", text, flags=re.ASCII)[:_LONGEST_VALUE]
