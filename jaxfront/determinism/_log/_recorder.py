"""Records fingerprints without making the step wait."""

import collections
import os
from pathlib import Path
from types import TracebackType
from typing import Self, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._summary import Summary
from jaxfront.determinism._log._entries import SummaryEntry, TensorEntry
from jaxfront.determinism._log._file import LogFile, log_name
from jaxfront.determinism._log._redaction import Redactor
from jaxfront.determinism._log._secret import recording_key
from jaxfront.determinism._log._slots import Requests, Slots, Stages
from jaxfront.determinism._log._token_entry import TokenEntry

_Entry: TypeAlias = TensorEntry | SummaryEntry | TokenEntry

# Bounds the memory held for a device that has fallen behind.
_MAX_PENDING_CALLS = 1024
# These hold whole tensors.
_MAX_PENDING_MD5_CALLS = 2
# A step leaves the processor's caches cold, so lines cost less in bursts than one call at a time.
_BURST_RECORDS = 256


class Recorder:
    """Writes a log of digests for `diff`. Use it in a `with` block, from one thread; it starts none.

    Leaving the block finishes the log. If an exception leaves it, the records are kept but the log stays
    unfinished, and so is identical to no other.

    Args:
        path: a new file, of which each process of a run needs its own. Or a folder (one that exists, or text
            that ends with a slash), in which each process gets its own: see `log_name`.
        resume_at: continues the log at `path` from this step: earlier records stay and all else is dropped.
            With 0 the log need not exist. The finished file has the bytes of an uninterrupted run, plus a
            line if the environment has changed.
        clear_tokens: logs the token ids of `record_batch`, each argmax and the figures of integers as they
            are. Otherwise all that would spell the text is keyed with the user's secret.

    Attributes:
        path: the log's file.

    Raises:
        InputError: if the file has contents and is not resumed, if another recorder holds it, or if the part
            that `resume_at` would keep is missing or damaged.

    Example:
        >>> from jaxfront import determinism
        >>> with determinism.Recorder("run.jsonl") as log:
        ...     log.record(0, {"loss": 2.5})
    """

    def __init__(
        self, path: str | os.PathLike[str], *, resume_at: int | None = None, clear_tokens: bool = False
    ) -> None:
        if resume_at is not None:
            resume_at = _step_number("resume_at", resume_at)
        self._step = resume_at or 0
        self._redactor = None if clear_tokens else Redactor(recording_key())
        self._pending: collections.deque[_Entry] = collections.deque()
        self._records_since_burst = 0
        # The newest pending entry, if further summaries may join it.
        self._open_summaries: SummaryEntry | None = None
        self.path = Path(path)
        if self.path.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            self.path /= log_name(jax.process_index() if jax.process_count() > 1 else None)
        self._file = LogFile(self.path, resume_at, self._redactor.replay if self._redactor else None)

    def record(
        self,
        step: int,
        pytree: PyTree,
        *,
        requests: Requests | None = None,
        positions: npt.ArrayLike | None = None,
        stage: Stages | None = None,
        md5: bool = False,
    ) -> None:
        """Logs each array or `Fingerprint` in `pytree` under its path, such as `layers/0/w`.

        The call does not wait for the device, unless that is over 1,024 calls behind. An array and its
        fingerprint give the same digest. A tensor may have up to 2**31 - 1 rows of as many elements. If the
        batch is recorded under the name `inputs`, `diff` says whether it had already differed.

        Args:
            step: a whole number that never falls from one call to the next.
            pytree: what to log, or its `summary`. Its arrays may be changed or donated once this returns.
            requests: an id (text or an integer) for each index of the leading axis, or None for an idle
                slot. Each request then gets its own records. A scalar is still logged whole. If the requests
                are sharded over processes, each logs those that it holds.
            positions: token positions of shape `(requests,)` or `(requests, tokens)`, negative for padding.
                Each position then gets its own record.
            stage: a label such as "prefill" or "decode", or a list with one for each request.
            md5: also logs the MD5 of each array's float32 bytes, as FastDeploy does. That copies the whole
                array to the host and hashes it there, so it is slow, waits once the device is two calls
                behind, and takes no fingerprints. A tensor whose digest the log hides gets none, but `probs`
                keep theirs even if they are one-hot.

        Raises:
            InputError: for a call inside jit, a step that falls, or shapes that do not fit. The log stays as
                it was.
        """
        is_summary = type(pytree) is Summary and requests is None and positions is None and not md5
        # A short step pays for every line of Python here, since it has pushed them all out of the caches.
        if (
            is_summary
            and type(step) is int
            and step >= self._step
            and self._records_since_burst < _BURST_RECORDS
        ):
            entry = self._open_summaries
            if entry is not None and entry.extend(step, pytree, stage):
                self._step = step
                self._records_since_burst += entry.max_records or 1
                return
        step = self._checked_step(step)
        if is_summary and (stage is None or isinstance(stage, str)):
            entry = SummaryEntry(step, pytree, stage)
            self._add(entry)
            self._open_summaries = entry
        else:
            self._add(TensorEntry(step, pytree, Slots(requests, positions, stage), md5=md5), is_large=md5)

    def record_batch(
        self, step: int, tokens: npt.ArrayLike, *, requests: Requests, positions: npt.ArrayLike, stage: Stages
    ) -> None:
        """Logs what one forward pass was fed, without waiting for the device.

        The line counts the requests in prefill and in decode, and gives each one's range of positions with a
        digest of its tokens. `diff` compares those whatever the chunks in which the prompts were fed. It
        locates a changed token between the nearest range boundaries that both runs have. Positions that are
        fed again, as by drafts, are compared again if both runs go back equally often.

        Args:
            step: as for `record`.
            tokens: integer ids, in the shape of `positions`.
            requests: as for `record`.
            positions: as for `record`.
            stage: "prefill" or "decode", or a list with one for each request.
        """
        step = self._checked_step(step)
        self._add(TokenEntry(step, tokens, Slots(requests, positions, stage)))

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

    def _checked_step(self, step: int) -> int:
        self._require_open()
        step = _step_number("step", step)
        if step < self._step:
            raise InputError(f"step is {step}, but the log has reached step {self._step}; record in order.")
        return step

    def _add(self, entry: _Entry, *, is_large: bool = False) -> None:
        pending = self._pending
        pending.append(entry)
        self._step = entry.step
        self._open_summaries = None
        self._records_since_burst += max(entry.max_records, 1)
        if self._records_since_burst < _BURST_RECORDS and not is_large:
            return
        self._records_since_burst = 0
        max_pending = _MAX_PENDING_MD5_CALLS if is_large else _MAX_PENDING_CALLS
        # The newest entry is left for a later call, by when its transfer has had a whole step to finish.
        while len(pending) > 1 and (len(pending) > max_pending or pending[0].is_ready()):
            self._write_oldest()

    def _write_oldest(self) -> None:
        self._open_summaries = None
        try:
            self._file.append(*self._pending.popleft().lines(self._redactor))
        except BaseException:
            # The log now lacks records, so nothing more may be written, least of all an end record.
            self._file.close()
            raise

    def _require_open(self) -> None:
        if self._file.closed:
            raise InputError("This Recorder is closed; continue its log with Recorder(path, resume_at=STEP).")


def _step_number(name: str, value: object) -> int:
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.item() if value.ndim == 0 else value
    return whole_number(name, value, minimum=0)
