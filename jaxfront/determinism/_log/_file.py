"""The file under a recorder: its name, its lock, its header, resuming, and its end record."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Callable
from pathlib import Path

import jax

from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import sync_folder, writing_to
from jaxfront._io.store._lock import lock
from jaxfront.determinism._log._environment import describe_environment
from jaxfront.determinism._log._format import (
    FORMAT,
    VERSION,
    Checksum,
    Environment,
    EnvironmentLine,
    Record,
    encode,
    upgraded_header,
)
from jaxfront.determinism._log._reader import LogReader

_ONE_PROCESS = "fingerprints.jsonl"
_EACH_PROCESS = "fingerprints.process-{}.jsonl"


def log_name(process: int | None = None) -> str:
    """Returns the name that a `Recorder` gives its log in a folder.

    That is `fingerprints.jsonl`, or `fingerprints.process-N.jsonl` for one of several processes.

    Args:
        process: the index of the process under `jax.distributed`, or None if the run has only one.
    """
    return _ONE_PROCESS if process is None else _EACH_PROCESS.format(process)


def find_logs(folder: str | os.PathLike[str]) -> list[Path]:
    """Returns the files in `folder` that are named as logs, in the order of their processes.

    That of a run of one process comes first. A folder that does not exist holds none.
    """
    one = Path(folder, _ONE_PROCESS)
    each = Path(folder).glob(_EACH_PROCESS.format("*"))
    # Shorter names first, so that process 10 follows process 9.
    ordered = sorted(each, key=lambda path: (len(path.name), path.name))
    return [one, *ordered] if one.exists() else ordered


class LogFile:
    """A log that this object alone may write until it is closed.

    The file changes only by appending and, on resuming, by one truncation and the digit of an older version.
    Steps never fall, so a kill at any moment leaves a prefix of the finished log, and at worst a torn last
    line. `on_kept` is called with each record of a request that a resumed log keeps.
    """

    def __init__(self, path: Path, resume_at: int | None, on_kept: Callable[[Record], None] | None) -> None:
        self._path = path
        self._checksum = Checksum()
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
        self._checksum.add(data, records)

    def append_end_record(self) -> None:
        with writing_to(self._path):
            self._file.write(encode({"kind": "end", **dataclasses.asdict(self._checksum.end_line())}))

    def sync(self) -> None:
        with writing_to(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._lock, writing_to(self._path):
            self._file.close()

    def _start(self, environment: Environment, *, replace: bool) -> None:
        if replace:
            LogReader(self._file, self._path)  # Refuses a file that is not a log of ours.
        elif self._file.read(1):
            raise InputError(
                f"{self._path} exists already; give a new path, or resume_at=STEP to continue that log."
            )
        self._truncate()
        header = {
            "format": FORMAT,
            "version": VERSION,
            "kind": "header",
            "process": jax.process_index(),
            "processes": jax.process_count(),
            "environment": environment,
        }
        self.append(encode(header))

    def _resume(self, step: int, environment: Environment, on_kept: Callable[[Record], None] | None) -> None:
        reader = LogReader(self._file, self._path)
        if reader.header is None:
            raise self._cannot_resume(step, reader)
        earlier_environment = reader.header.environment
        kept_nbytes = len(reader.header_data)
        kept_records = 0
        for data, line in reader.lines():
            if line.step >= step:
                continue
            if reader.checksum.nbytes != kept_nbytes:
                # Something that would be dropped lies before a line that must be kept.
                raise self._cannot_resume(step, reader)
            kept_nbytes += len(data)
            if type(line) is Record:
                kept_records += 1
                if on_kept and line.request is not None:
                    on_kept(line)
            elif type(line) is EnvironmentLine:
                earlier_environment = line.environment
        if reader.is_altered:
            raise self._cannot_resume(step, reader)
        first_line = upgraded_header(reader.header_data)
        self._checksum.add(first_line, kept_records)
        self._file.seek(len(first_line))
        while data := self._file.read(min(kept_nbytes - self._checksum.nbytes, 2**20)):
            self._checksum.add(data)
        self._truncate()
        os.pwrite(self._file.fileno(), first_line, 0)
        if environment != earlier_environment:
            self.append(encode({"kind": "environment", "step": step, "environment": environment}))

    def _truncate(self) -> None:
        self._file.seek(self._checksum.nbytes)
        self._file.truncate()

    def _cannot_resume(self, step: int, reader: LogReader) -> InputError:
        flaw = reader.flaw or "has its steps out of order"
        return InputError(
            f"{self._path} {flaw}, so it cannot resume at step {step}; start again from step 0."
        )


def _open(path: Path, resume_at: int | None) -> io.BufferedRandom:
    if resume_at and not path.exists():
        raise InputError(
            f"{path} does not exist, so it cannot resume at step {resume_at}; start from step 0."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}); give another path.") from error
