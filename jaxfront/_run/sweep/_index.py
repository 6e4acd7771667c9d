"""What a sweep's folder remembers, in `sweep.json`: which workdir is which point's, and which are done."""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._io.store._document import read_document, write_document
from jaxfront._run._job import AnyJob
from jaxfront._run.options import _flags
from jaxfront._run.options._flags import Flags, FlagValue, Role
from jaxfront._run.sweep._points import Point
from jaxfront._run.workdir._migration import inherited_flags
from jaxfront._run.workdir._workdir import SWEEP, Workdir

TABLE = "sweep.csv"
_LONGEST_VALUE, _LONGEST_NAME = 40, 120


@dataclasses.dataclass
class Entry:
    """A point's `flags`, and the `stamp` with which it last finished."""

    flags: Flags
    stamp: str | None = None


class Index:
    """A point is known by its values of `swept`: the flags that have ever varied in the folder.

    So a workdir stays its point's when values, or whole flags, are added to the sweep.
    """

    def __init__(self, folder: Path, job: AnyJob) -> None:
        self.folder = folder
        self.job = job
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

    def _load(self, stored: Mapping[str, Json]) -> None:
        if stored["command"] != self.job.name:
            raise InputError(f"{self.folder} holds a sweep of {stored['command']!r}. Give another --workdir.")
        # A flag that is younger than a run had its default then.
        defaults = _flags.stored(self.job.options())
        self.swept = stored["swept"]
        self.entries = {one["name"]: Entry(defaults | one["flags"], one["stamp"]) for one in stored["points"]}

    def save(self) -> None:
        points = [{"name": name, **vars(entry)} for name, entry in self.entries.items()]
        content = {"command": self.job.name, "swept": self.swept, "points": points}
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
        taken = {name.lower() for name in self.entries}
        placed = {}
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

    def flags_of(self, name: str) -> Flags:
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
        unswept = (name for name in _flags.stored(self.job.options()) if name not in self.swept)
        return [name for name in unswept if len({_resolved(one[name]) for one in flags}) > 1]

    def outdated(self, current: Collection[str]) -> set[str]:
        """The points that read the input of one of the `current` ones while it held other values."""
        input_flags = _flags.with_role(self.job.options, Role.INPUT)
        inputs = {}
        checksums = {}
        for name in self.entries:
            if checksum := self.checksum(name):
                flags = self.flags_of(name)
                inputs[name] = tuple(_resolved(flags[flag]) for flag in input_flags)
                checksums[name] = checksum
        now = {(inputs[name], checksums[name]) for name in current if name in checksums}
        reread = {input for input, _ in now}
        return {
            name for name, input in inputs.items() if input in reread and (input, checksums[name]) not in now
        }

    def _key(self, flags: Flags) -> tuple[FlagValue, ...]:
        return tuple(flags[name] for name in self.swept)

    def _check_fixed(self, now: Flags) -> None:
        """Old workdirs would refuse such a change, but new ones would take it, and not be comparable."""
        fixed = [name for name in _flags.with_role(self.job.options, Role.RESULT) if name not in self.swept]
        for point, entry in self.entries.items():
            changed = [name for name in fixed if entry.flags[name] != now[name]]
            if changed and self.workdir(point).environment.exists():
                changes = _flags.changes(changed, entry.flags, now)
                can_sweep = all(None not in (entry.flags[name], now[name]) for name in changed)
                other = ", or both values to sweep over them" if can_sweep else ""
                raise InputError(
                    f"{self.folder} holds a sweep with other flags: {changes}. Give another --workdir{other}."
                )


def _resolved(value: FlagValue) -> FlagValue:
    """One spelling for a path, which a run's `flags.txt` has in full."""
    return os.path.realpath(value) if isinstance(value, str) and os.path.exists(value) else value


def _free_name(flags: Flags, taken: set[str]) -> str:
    """Adds it to `taken`, in lower case, since some file systems ignore case."""
    stem = ",".join(f"{name}={_word(value)}" for name, value in flags.items())[:_LONGEST_NAME].rstrip(".")
    name = stem or "run"
    number = 1
    while name.lower() in taken:
        name = f"{stem}~{(number := number + 1)}"
    taken.add(name.lower())
    return name


def _word(value: FlagValue) -> str:
    """In characters that every file system and shell takes. Of a path, the end says most."""
    if value is None:
        return "default"
    text = value.rstrip("/").rpartition("/")[2] if isinstance(value, str) else json.dumps(value)
    return re.sub(r"[^\w.+=-]+", "_", text, flags=re.ASCII)[:_LONGEST_VALUE]
