"""What a job with steps writes as it goes: fingerprints, metrics and checkpoints.

One rule makes a resume exact. The logs reach the disk before a checkpoint does, since a resume can drop the
lines of the steps after its checkpoint, but cannot redo those of the steps before.
"""

import contextlib
from pathlib import Path

import numpy as np

from jaxfront import determinism
from jaxfront._core._types import Json
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._run.workdir._lines import MetricsFile, metrics_file
from jaxfront._run.workdir._workdir import Workdir

_STATE = Format("jaxfront.state", 1)


class StepLog(contextlib.ExitStack):
    """A run's logs, open for the steps from `first` on. What a killed run wrote about those is dropped.

    Attributes:
        fingerprints: This process's fingerprint log.
        metrics: `metrics.jsonl`, which keeps the lines of process 0.
    """

    def __init__(self, workdir: Workdir, first: int, *, clear_tokens: bool) -> None:
        """Collective."""
        super().__init__()
        self._workdir = workdir
        self._first = first
        self._files: list[MetricsFile] = []
        try:
            with workdir.processes.together():
                self.fingerprints = self.enter_context(
                    determinism.Recorder(workdir.fingerprints, resume_at=first, clear_tokens=clear_tokens)
                )
            self.metrics = self.open_lines(workdir.metrics.name)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise

    def open_lines(self, name: str) -> MetricsFile:
        """Collective: a log among the job's `other_files`, which is kept as the metrics are."""
        file = MetricsFile(None)
        with self._workdir.processes.together():
            if self._workdir.processes.index == 0:
                file = self.enter_context(metrics_file(self._workdir.path / name, resume_at=self._first))
        self._files.append(file)
        return file

    def record(self, step: int, **numbers: float) -> None:
        """Logs each number as a metric, and its fingerprint."""
        self.fingerprints.record(step, {name: np.float64(value) for name, value in numbers.items()})
        self.metrics.append(step=step, **{name: float(value) for name, value in numbers.items()})

    def sync(self) -> None:
        """Writes all logs to the disk. Call it before any checkpoint of the job's own."""
        self.fingerprints.flush()
        for file in self._files:
            file.sync()

    def save(self, step: int, state: Json) -> None:
        """Collective: a checkpoint of a state that JSON holds. `Run.restore` then goes on at `step`."""

        def write() -> None:
            self._workdir.checkpoint.mkdir(exist_ok=True)
            write_document(_state_path(self._workdir), _STATE, {"step": step, "state": state})

        with self._workdir.processes.together():
            self.sync()
        self._workdir.on_first(write)


def restore(workdir: Workdir, initial: Json) -> tuple[int, Json]:
    """Collective: the step and the state of the last `StepLog.save`, or 0 and `initial`."""
    path = _state_path(workdir)
    saved = workdir.on_first(lambda: read_document(path, _STATE) if path.exists() else None)
    return (0, initial) if saved is None else (saved["step"], saved["state"])


def _state_path(workdir: Workdir) -> Path:
    return workdir.checkpoint / "state.json"
