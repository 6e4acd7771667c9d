"""Records fingerprints without making the step wait."""

import collections
import os
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np

from jaxfront._errors import InputError, whole_number
from jaxfront.determinism._entry import Entry, capture
from jaxfront.determinism._log_file import LogFile

# Bounds the memory held for a device that has fallen behind.
_MAX_PENDING_CALLS = 1024


class Recorder:
    """Writes a log of digests for `diff`. Use it in a `with` block, from one thread.

    Leaving the block finishes the log. If an exception leaves it, the records are kept but the log stays
    unfinished, and so is identical to no other.

    Args:
        path: a new file. Each process of a run needs its own.
        resume_at: continues the log at `path` from this step: earlier records stay and all else is dropped.
            With 0 the log need not exist.
    """

    def __init__(self, path: str | os.PathLike[str], *, resume_at: int | None = None) -> None:
        if resume_at is not None:
            resume_at = _step_number("resume_at", resume_at)
        self._step = resume_at or 0
        self._pending: collections.deque[Entry] = collections.deque()
        self._file = LogFile(Path(path), resume_at)

    def record(
        self, step: int, pytree: Any, *, requests: Any = None, positions: Any = None, stage: str | None = None
    ) -> None:
        """Logs each array or `Fingerprint` in `pytree` under its path, without waiting for the device.

        Args:
            step: a whole number that never falls from one call to the next.
            pytree: what to log. Its arrays may be changed or donated as soon as this returns.
            requests: an id (text or an integer) for each index of the leading axis, or None for an idle
                slot. Each request then gets its own records. A scalar is still logged whole.
            positions: token positions of shape `(requests,)` or `(requests, tokens)`, negative for padding.
                Each position then gets its own record.
            stage: a label such as "prefill" or "decode".
        """
        self._require_open()
        step = _step_number("step", step)
        if step < self._step:
            raise InputError(f"step is {step}, but the log has reached step {self._step}; record in order.")
        self._pending.append(capture(step, pytree, requests, positions, stage))
        self._step = step
        # The newest entry is left for the next call, by when its transfer has had a whole step to finish.
        while len(self._pending) > 1 and (
            self._pending[0].is_ready() or len(self._pending) > _MAX_PENDING_CALLS
        ):
            self._write_oldest()

    def flush(self) -> None:
        """Waits for all that was recorded and makes it durable. Call it before each checkpoint."""
        self._require_open()
        while self._pending:
            self._write_oldest()
        self._file.sync()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._file.closed:
            return
        try:
            self.flush()
            if error is None:
                self._file.append_end_record()
                self._file.sync()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"The last fingerprints could not be written either: {failure}")
        finally:
            self._file.close()

    def _write_oldest(self) -> None:
        try:
            self._file.append(self._pending.popleft().lines())
        except BaseException:
            # The log now lacks records, so nothing more may be written, least of all an end record.
            self._file.close()
            raise

    def _require_open(self) -> None:
        if self._file.closed:
            raise InputError("This Recorder is closed; continue its log with Recorder(path, resume_at=STEP).")


def _step_number(name: str, value: object) -> int:
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.item() if value.ndim == 0 else value
    return whole_number(name, value, minimum=0)
