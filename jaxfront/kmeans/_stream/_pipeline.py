"""One device's pipeline: while chunk i is computed, chunk i + 1 is copied and chunk i + 2 is read.

The device holds two chunks that pass through, and as many resident ones as the budget allows. The pipeline is
cyclic: at the end of one sweep, the next one's first chunks are already on their way.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from jaxfront._core._memory import require_memory
from jaxfront._numba._aligned import aligned_zeros
from jaxfront.kmeans._engines._interface import Chunk, Engine
from jaxfront.kmeans._points._source import Source, read_only
from jaxfront.kmeans._stream._schedule import IN_FLIGHT, Schedule
from jaxfront.kmeans._stream._timeline import Interval, Timeline


class _Read(NamedTuple):
    rows: np.ndarray
    interval: Interval


class _Copy(NamedTuple):
    chunk: Chunk
    interval: Interval


class Pipeline:
    """Sweeps over a device's chunks of a source. Spans count from this process's first row.

    Attributes:
        current_row: The start of the span that a sweep has in hand, or is waiting for.
    """

    def __init__(
        self, source: Source, engine: Engine[Chunk], timeline: Timeline, schedule: Schedule, device: int
    ) -> None:
        self.current_row = 0
        self._source = source
        self._engine = engine
        self._timeline = timeline
        self._schedule = schedule
        self._numbers = schedule.chunks_of(device)
        self._view_in_place = engine.in_place(source, schedule.chunk_rows)
        if not self._view_in_place:
            self._require_buffers()

        self._resident_numbers = schedule.resident_of(device)
        self._resident: dict[int, Chunk] = {}
        read_again = [n for n in self._numbers if schedule.cyclic and n not in self._resident_numbers]
        self._read_order = itertools.chain(self._numbers, itertools.cycle(read_again))

        self._buffers: collections.deque[np.ndarray] = collections.deque()
        self._reads: collections.deque[Future[_Read]] = collections.deque()
        self._next_copy: Future[_Copy] | None = None
        self._reader = ThreadPoolExecutor(1, "jaxfront-read")
        self._copier = ThreadPoolExecutor(1, "jaxfront-copy")
        # These settings are per thread, and a lazy source may compute with JAX in the reader's.
        self._default_device = jax.config.jax_default_device
        self._x64 = bool(jax.config.jax_enable_x64)

    def sweep(self) -> Iterator[tuple[slice, Chunk]]:
        """Each chunk's span and the chunk, which is valid until the next is asked for. Take them all."""
        for number in self._numbers:
            rows = self._schedule.rows_of(number)
            self.current_row = rows.start - self._schedule.rows.start
            if self._view_in_place:
                chunk = self._view_in_place(slice(rows.start, rows.stop))
            elif number in self._resident:
                chunk = self._resident[number]
            else:
                chunk = self._receive(number)
            start = self._timeline.now()
            yield slice(self.current_row, self.current_row + len(rows)), chunk
            self._timeline.record("compute", number, self._timeline.since(start))
            self._timeline.progress.advance(len(rows))

    def close(self) -> None:
        """Drops the work that has not begun, and waits for the threads to end."""
        with contextlib.ExitStack() as stack:
            for pool in (self._copier, self._reader):
                stack.callback(pool.shutdown, cancel_futures=True)
        self._resident.clear()

    def _require_buffers(self) -> None:
        chunk_rows = self._schedule.chunk_rows
        buffers = min(len(self._numbers), self._schedule.read_ahead)
        nbytes = min(buffers * chunk_rows, len(self._schedule.rows)) * self._source.row_nbytes
        require_memory(nbytes, f"Chunks of {chunk_rows:,} rows", "give a smaller chunk_rows")

    def _receive(self, number: int) -> Chunk:
        """The next chunk in the order of reading. The caller has done with the last, whose buffer is free."""
        asked = self._timeline.now()
        for upcoming in itertools.islice(self._read_order, self._schedule.read_ahead - len(self._reads)):
            self._reads.append(self._start_read(upcoming))
        read = self._reads.popleft()
        copy = (self._next_copy or self._copier.submit(self._copy, read)).result()
        self._next_copy = self._copier.submit(self._copy, self._reads[0]) if self._reads else None

        self._timeline.record("read", number, read.result().interval)
        self._timeline.record("copy", number, copy.interval)
        self._timeline.record("wait", number, self._timeline.since(asked))
        if number in self._resident_numbers:
            self._resident[number] = copy.chunk
        return copy.chunk

    def _start_read(self, number: int) -> Future[_Read]:
        rows = self._schedule.rows_of(number)
        if (array := self._source.in_memory()) is not None:
            return self._reader.submit(self._view, array[rows.start : rows.stop])
        if number in self._resident_numbers:  # On a CPU the buffer is the chunk, so it cannot be reused.
            return self._reader.submit(self._read, rows.start, self._new_buffer(len(rows)))
        if len(self._buffers) == IN_FLIGHT:
            self._buffers.rotate(-1)
        else:
            self._buffers.append(self._new_buffer(self._schedule.chunk_rows))
        return self._reader.submit(self._read, rows.start, self._buffers[-1][: len(rows)])

    def _new_buffer(self, rows: int) -> np.ndarray:
        return aligned_zeros((rows, self._source.columns), self._source.dtype)

    def _view(self, rows: np.ndarray) -> _Read:
        """A read of rows that are in memory already, which takes no time."""
        now = self._timeline.now()
        return _Read(rows, Interval(now, now))

    def _read(self, first_row: int, buffer: np.ndarray) -> _Read:
        start = self._timeline.now()
        with jax.default_device(self._default_device), jax.enable_x64(self._x64):
            self._source.read_into(first_row, buffer)
        return _Read(read_only(buffer), self._timeline.since(start))

    def _copy(self, read: Future[_Read]) -> _Copy:
        rows = read.result().rows
        start = self._timeline.now()
        chunk = self._engine.put(rows, self._schedule.chunk_rows)
        return _Copy(chunk, self._timeline.since(start))
