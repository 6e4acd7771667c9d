"""The file under a recorder: its lock, its header, resuming, and its end record."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import jax

from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import sync_folder, writing_to
from jaxfront._io.store._lock import lock
from jaxfront.determinism._log._environment import describe_environment
from jaxfront.determinism._log._format import (
    Line,
    LogReader,
    Tally,
    current_header,
    encode,
    header,
    is_record,
)


class LogFile:
    """A log that this object alone may write until it is closed.

    The file changes only by appending and, on resuming, by one truncation and the digit of an older version.
    Steps never fall, so a kill at any moment leaves a prefix of the finished log, and at worst a torn last
    line. `on_kept` is called with each line that a resumed log keeps.
    """

    def __init__(self, path: Path, resume_at: int | None, on_kept: Callable[[Line], None] | None) -> None:
        self._path = path
        self._tally = Tally()
        environment = describe_environment()
        self._file = _open(path, resume_at)
        self._lock = contextlib.ExitStack()
        try:
            self._lock = lock(self._file, path)
            if resume_at:
                self._resume(resume_at, environment, on_kept)
            else:
                self._start(environment, replace=resume_at == 0)
            self.sync()
            sync_folder(path.parent)
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._file.closed

    def append(self, data: bytes, records: int = 0) -> None:
        """Writes whole lines, of which `records` are records."""
        with writing_to(self._path):
            self._file.write(data)
        self._tally.count(data, records)

    def append_end_record(self) -> None:
        with writing_to(self._path):
            self._file.write(encode(self._tally.end_record()))

    def sync(self) -> None:
        with writing_to(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._lock, writing_to(self._path):
            self._file.close()

    def _start(self, environment: Line, *, replace: bool) -> None:
        if replace:
            LogReader(self._file, self._path)  # Refuses a file that is not a log of ours.
        elif self._file.read(1):
            raise InputError(
                f"{self._path} exists already; give a new path, or resume_at=STEP to continue that log."
            )
        self._truncate()
        self.append(encode(header(jax.process_index(), jax.process_count(), environment)))

    def _resume(self, step: int, environment: Line, on_kept: Callable[[Line], None] | None) -> None:
        reader = LogReader(self._file, self._path)
        if reader.header is None:
            raise self._cannot_resume(step, reader)
        earlier_environment = reader.header["environment"]
        first_line = current_header(reader.data)
        self._tally.count(first_line, 0)
        for line in reader:
            if line["step"] >= step:
                continue
            if reader.tally.nbytes != self._tally.nbytes:
                # Something that would be dropped lies before a line that must be kept.
                raise self._cannot_resume(step, reader)
            self._tally.count(reader.data, is_record(line))
            if on_kept:
                on_kept(line)
            if line.get("kind") == "environment":
                earlier_environment = line["environment"]
        if reader.altered:
            raise self._cannot_resume(step, reader)
        self._truncate()
        os.pwrite(self._file.fileno(), first_line, 0)
        if environment != earlier_environment:
            self.append(encode({"kind": "environment", "step": step, "environment": environment}))

    def _truncate(self) -> None:
        self._file.seek(self._tally.nbytes)
        self._file.truncate()

    def _cannot_resume(self, step: int, reader: LogReader) -> InputError:
        flaw = reader.flaw or "has its steps out of order"
        return InputError(
            f"{self._path} {flaw}, so it cannot resume at step {step}; start again from step 0."
        )


def _open(path: Path, resume_at: int | None) -> BinaryIO:
    if resume_at and not path.exists():
        raise InputError(
            f"{path} does not exist, so it cannot resume at step {resume_at}; start from step 0."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}); give another path.") from error
