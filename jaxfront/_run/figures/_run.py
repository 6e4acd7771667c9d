"""A workdir as the figures read it, and how workdirs are found."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxfront._core._errors import InputError
from jaxfront._run.workdir._workdir import Workdir

SIMULATED = "simulated CPU devices"
NUMBER = (int, float)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """`results` is None while the run is unfinished. `environment` is that of its last start."""

    workdir: Workdir
    command: str
    flags: dict[str, Any]
    input: dict[str, str]
    environment: dict[str, Any]
    processes: int
    first_environment: dict[str, Any]
    results: dict[str, Any] | None

    @classmethod
    def read(cls, path: Path) -> "Run":
        workdir = Workdir(path)
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            raise InputError(f"{path} may hold runs, and cannot be read. Change its permissions.")
        if not workdir.environment.exists() and path.name in Workdir(path.parent).sweep_points():
            raise InputError(f"{path} is a point of a sweep, and has no run. Give the sweep's command again.")
        stored = workdir.description()
        described = {key: stored[key] for key in ("command", "flags", "input", "processes")}
        first = stored["environment"]
        last = stored.get("last_environment", first)
        return cls(
            workdir, **described, environment=last, first_environment=first, results=workdir.stored_results()
        )

    def finished(self) -> dict[str, Any]:
        return self.workdir.finished_results() if self.results is None else self.results

    @property
    def devices(self) -> int:
        return self.flags.get("devices") or 1

    @property
    def cpu(self) -> str:
        model, cores = self.environment.get("cpu_model"), self.environment.get("cpu_count")
        return ", ".join(filter(None, [model, cores and counted(cores, "core")])) or "unknown model"

    @property
    def hardware(self) -> str:
        """What `train` or `cluster` ran on. A resumed run may have ended on another machine."""
        began = dataclasses.replace(self, environment=self.first_environment)
        first = began.devices_of(began.environment["device_kinds"][0])
        last = self.devices_of((self.results or {}).get("device", self.environment["device_kinds"][0]))
        return first if last == first else f"{first}, and later {last}"

    def devices_of(self, kind: str) -> str:
        if kind != "cpu":
            return f"{self.devices} × {kind}"
        if self.devices > self.processes:
            return f"{self.devices} {SIMULATED} ({self.cpu})"
        return f"{self.devices} CPU processes ({self.cpu})" if self.devices > 1 else f"a CPU ({self.cpu})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def lines(path: Path, fields: Mapping[str, Any]) -> Iterator[list[Any]]:
    """The values of `fields`, which gives their types, on each line of a log. A torn last line is none."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                record = _DECODE(line.decode())
                values = [record[name] for name in fields]
            except (ValueError, KeyError, TypeError, RecursionError):
                values = None
            if values is None or not all(map(isinstance, values, fields.values())):
                raise InputError(f"line {number:,} of {path.name} is damaged. Use an intact copy.")
            yield values


def _finite(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


_DECODE = json.JSONDecoder(parse_constant=str, parse_float=_finite).decode  # So NaN is no number.


def find_workdirs(paths: Sequence[str]) -> list[Path]:
    """Each of `paths` that is a workdir, and those under each that is not, once and in order."""
    found: dict[Path, Path] = {}
    for text in paths:
        if not text or not Path(text).is_dir():
            raise InputError(f"{text!r} is not a folder. Give a run's --workdir, or a folder of workdirs.")
        if not (under := list(_under(Path(text), set()))):
            raise InputError(
                f"{text} is not a workdir and holds none. Give a run's --workdir, or a folder of workdirs."
            )
        for path in under:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Also gives what may be a run and cannot be read, so that it is not passed over in silence."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    workdir = Workdir(folder)
    if not os.access(folder, os.R_OK | os.X_OK) or workdir.environment.exists() or workdir.has_remains():
        yield folder
        return
    points = [folder / name for name in workdir.sweep_points()]
    for child in sorted({*folder.iterdir(), *points}, key=_natural):
        if child in points:
            yield child
        elif child.is_dir() and not child.name.startswith(".") and child.name != "lost+found":
            yield from _under(child, seen)


def _natural(path: Path) -> tuple[list[Any], str]:
    """Puts size=64 before size=512, and rate=0.05 before rate=0.1."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)], path.name
