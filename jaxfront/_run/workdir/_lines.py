"""The logs with a line of JSON for a step, such as `metrics.jsonl`."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxfront._core._types import Json
from jaxfront._io.store._atomic import atomic_write, writing_to


class MetricsFile:
    """Without a `file` it drops the lines, as every process but the first does."""

    def __init__(self, file: BinaryIO | None) -> None:
        self._file = file

    def append(self, **metrics: Json) -> None:
        if self._file:
            with writing_to(Path(self._file.name)):
                self._file.write(json.dumps(metrics, allow_nan=False).encode() + b"\n")
                self._file.flush()

    def sync(self) -> None:
        if self._file:
            with writing_to(Path(self._file.name)):
                os.fsync(self._file.fileno())


def _is_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] < step
    except (ValueError, KeyError, TypeError):
        return False


@contextlib.contextmanager
def metrics_file(path: Path, *, resume_at: int) -> Iterator[MetricsFile]:
    """Opens `path` for the steps from `resume_at` on, dropping what a killed run wrote about them."""
    if path.exists():
        with path.open("rb") as old, atomic_write(path) as new:
            new.writelines(itertools.takewhile(lambda line: _is_before(line, resume_at), old))
    file = path.open("ab")
    try:
        yield MetricsFile(file)
    finally:
        with writing_to(path):  # Closing tries a failed write again.
            file.close()
