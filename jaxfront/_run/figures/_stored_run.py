"""A workdir as the figures read it."""

import dataclasses
import json
import math
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._run.workdir._workdir import Workdir

SIMULATED = "simulated CPU devices"

Line = TypeVar("Line", bound=tuple[object, ...])


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRun:
    """What a workdir stores, and what its job says of its flags.

    Attributes:
        environment: That of its last start.
        results: None while it is unfinished.
        deciding_flags: Those that, with the input, decide the results.
        incidental_flags: Those that a user hopes change no bit of the results.
        has_steps: Whether its job logs fingerprints step by step.
    """

    workdir: Workdir
    command: str
    flags: dict[str, Json]
    input_source: str
    input_sha256: str
    processes: int
    first_environment: dict[str, Json]
    environment: dict[str, Json]
    results: dict[str, Json] | None
    deciding_flags: Sequence[str] = ()
    incidental_flags: Sequence[str] = ()
    has_steps: bool = False

    @property
    def path(self) -> Path:
        return self.workdir.path

    def finished(self) -> dict[str, Json]:
        """The results. For a run without any, it raises an `InputError` that says how to finish it."""
        return self.workdir.finished_results() if self.results is None else self.results

    @property
    def devices(self) -> int:
        return self.flags.get("devices") or 1

    @property
    def cpu(self) -> str:
        model = self.environment.get("cpu_model")
        cores = self.environment.get("cpu_count")
        return ", ".join(filter(None, [model, cores and counted(cores, "core")])) or "unknown model"

    @property
    def hardware(self) -> str:
        """What it ran on. A resumed run may have ended on another machine."""
        began = dataclasses.replace(self, environment=self.first_environment)
        first = began.devices_of(began.environment["device_kinds"][0])
        last = self.devices_of((self.results or {}).get("device", self.environment["device_kinds"][0]))
        return first if last == first else f"{first}, and later {last}"

    def devices_of(self, kind: str) -> str:
        """Its devices in words, if they are of this kind."""
        if kind != "cpu":
            return f"{self.devices} × {kind}"
        if self.devices > self.processes:
            return f"{self.devices} {SIMULATED} ({self.cpu})"
        return f"{self.devices} CPU processes ({self.cpu})" if self.devices > 1 else f"a CPU ({self.cpu})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def read_log(path: Path, line_type: type[Line]) -> Iterator[Line]:
    """Each line of a log as a named tuple, whose annotations it must match. A torn last line is skipped."""
    fields = typing.get_type_hints(line_type)
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                record = _DECODER.decode(line.decode())
                values = [record[name] for name in fields]
            except (ValueError, KeyError, TypeError, RecursionError):
                values = None
            if values is None or not all(map(isinstance, values, fields.values())):
                raise InputError(f"line {number:,} of {path.name} is damaged. Use an intact copy.")
            yield line_type(*values)


def _finite(text: str) -> float | str:
    number = float(text)
    return number if math.isfinite(number) else text


_DECODER = json.JSONDecoder(parse_constant=str, parse_float=_finite)  # So NaN is no number.
