"""The cyclic pipeline: while chunk i is computed, chunk i + 1 is copied and chunk i + 2 is read.

The device holds two chunks that pass through, and as many more as the budget allows stay there. At the end of
one sweep, the next one's first chunks are already on their way.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._memory import require_memory
from jaxfront._numba._aligned import aligned_zeros
from jaxfront.kmeans._engines._interface import Engine
from jaxfront.kmeans._points._rows import check_rows
from jaxfront.kmeans._points._source import Source, read_only
from jaxfront.kmeans._stream._timeline import Timeline

_IN_FLIGHT = 3
_CHUNK_NBYTES = 32 << 20
_MOST_CHUNK_ROWS = 1 << 20  # Labels and distances of a chunk outweigh its rows if those are narrow.


class Share(NamedTuple):
    """A device's part of `rows`, which are cut into chunks and dealt out to so many `lanes` in turn."""

    rows: range
    lane: int
    lanes: int


@dataclasses.dataclass(frozen=True)
class Budget:
    """The user's limits on each device's memory, where None leaves one to us, and whether to read ahead."""

    memory_nbytes: int | None
    chunk_rows: int | None
    overlap: bool

    def __post_init__(self) -> None:
        for name in ("memory_nbytes", "chunk_rows"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, minimum=1))
        if not isinstance(self.overlap, bool | np.bool_):
            raise InputError(f"overlap is {self.overlap!r}; give True or False.")

    def split(self, source: Source, share: Share, spare_nbytes: int) -> tuple[int, int]:
        """The rows in a chunk, and the number of chunks that can stay on the device."""
        room = (self.memory_nbytes or spare_nbytes) // source.row_nbytes
        rows, mine = self.chunk_rows, -(-len(share.rows) // share.lanes)
        if rows is None:
            rows = max(1, min(room // _IN_FLIGHT, _CHUNK_NBYTES // source.row_nbytes, _MOST_CHUNK_ROWS))
            rows -= rows % 1024 if rows > 1024 else 0  # Whole tiles need no padding.
        rows = max(1, min(rows, mine))
        if share.lanes > 1 and mine:  # As many chunks, but of one size, so that no device idles in the last.
            rows = -(-mine // -(-mine // rows))
        if room >= mine:
            return rows, -(-mine // rows)
        if self.memory_nbytes and room < _IN_FLIGHT * rows:
            needed = min(_IN_FLIGHT * rows, mine) * source.row_nbytes
            raise InputError(
                f"memory_nbytes is {self.memory_nbytes:,}, but {_IN_FLIGHT} chunks of {rows:,} rows must fit "
                f"in it; give at least {needed:,}{', or a smaller chunk_rows' if rows > 1 else ''}."
            )
        return rows, max(0, room // rows - _IN_FLIGHT)


class Pipeline:
    """Sweeps over a share of a source, as the engine's chunks. Only a `cyclic` one may be swept again.

    Spans count from the first of the share's `rows`.

    Attributes:
      reached: The start of the span that a sweep has in hand, or is waiting for.
    """

    def __init__(
        self,
        source: Source,
        share: Share,
        engine: Engine,
        timeline: Timeline,
        budget: Budget,
        spare_nbytes: int,
        cyclic: bool,
    ) -> None:
        self.source, self.engine, self.timeline = source, engine, timeline
        self._chunk_rows, keep = budget.split(source, share, spare_nbytes)
        self._rows, self.reached = share.rows, 0
        self._most_reads = _IN_FLIGHT if budget.overlap else 1
        self._numbers = range(share.lane, -(-len(share.rows) // self._chunk_rows), share.lanes)
        count = len(self._numbers)
        self._in_place = engine.in_place(source, self._chunk_rows)
        if not self._in_place:
            nbytes = min(min(count, self._most_reads) * self._chunk_rows, len(share.rows)) * source.row_nbytes
            require_memory(nbytes, f"Chunks of {self._chunk_rows:,} rows", "give a smaller chunk_rows")
        # Spread evenly, the chunks that stay give the reader time for those between them.
        self._stays = [cyclic and (i + 1) * keep // count > i * keep // count for i in range(count)]
        self._kept: dict[int, Any] = {}
        passing = [i for i in range(count) if cyclic and not self._stays[i]]
        self._order = itertools.chain(range(count), itertools.cycle(passing))
        self._buffers: collections.deque[np.ndarray] = collections.deque()
        self._reads: collections.deque[futures.Future[Any]] = collections.deque()
        self._copy: futures.Future[Any] | None = None
        self._reader = futures.ThreadPoolExecutor(1, "jaxfront-read")
        self._copier = futures.ThreadPoolExecutor(1, "jaxfront-copy")
        self._settings = jax.config.jax_default_device, bool(jax.config.jax_enable_x64)

    def sweep(self) -> Iterator[tuple[slice, Any]]:
        """Each chunk's rows and the chunk, which is valid until the next is asked for. Take them all."""
        for index, number in enumerate(self._numbers):
            rows = self._source_rows(index)
            self.reached = rows.start - self._rows.start
            if self._in_place:
                chunk = self._in_place(rows)
            else:
                chunk = self._kept[index] if index in self._kept else self._receive(index)
            start = self.timeline.now()
            yield slice(self.reached, rows.stop - self._rows.start), chunk
            self.timeline.record("compute", number, start, self.timeline.now())
            self.timeline.advance(rows.stop - rows.start)

    def check(self, span: slice, chunk: Any) -> None:
        """Refuses the chunk's first row that is no point."""
        rows = self.engine.fetch(chunk, np.arange(span.stop - span.start))
        check_rows(self.source.name, rows, self.engine.cosine, self._rows[span.start])

    def close(self) -> None:
        """Drops the work that has not begun, and waits for the threads to end."""
        with contextlib.ExitStack() as stack:
            for pool in (self._copier, self._reader):
                stack.callback(pool.shutdown, cancel_futures=True)
        self._kept.clear()

    def _source_rows(self, index: int) -> slice:
        rows = self._rows[self._numbers[index] * self._chunk_rows :][: self._chunk_rows]
        return slice(rows.start, rows.stop)

    def _receive(self, index: int) -> Any:
        """The next chunk in `_order`. The caller has done with the one before, whose buffer is now free."""
        asked = self.timeline.now()
        for upcoming in itertools.islice(self._order, self._most_reads - len(self._reads)):
            self._reads.append(self._start_read(upcoming))
        read = self._reads.popleft()
        copy = self._copy or self._copier.submit(self._put, read)
        chunk, copying = copy.result()
        self._copy = self._copier.submit(self._put, self._reads[0]) if self._reads else None
        number = self._numbers[index]
        self.timeline.record("read", number, *read.result()[1])
        self.timeline.record("copy", number, *copying)
        self.timeline.record("wait", number, asked, self.timeline.now())
        if self._stays[index]:
            self._kept[index] = chunk
        return chunk

    def _start_read(self, index: int) -> futures.Future[Any]:
        span = self._source_rows(index)
        if (array := self.source.in_memory()) is not None:
            return self._reader.submit(lambda: (array[span], (self.timeline.now(),) * 2))
        rows = span.stop - span.start
        if self._stays[index]:  # On a CPU, the buffer is the chunk.
            return self._reader.submit(self._read, span.start, self._new_buffer(rows))
        full = len(self._buffers) == _IN_FLIGHT
        self._buffers.append(self._buffers.popleft() if full else self._new_buffer(self._chunk_rows))
        return self._reader.submit(self._read, span.start, self._buffers[-1][:rows])

    def _new_buffer(self, rows: int) -> np.ndarray:
        return aligned_zeros((rows, self.source.columns), self.source.dtype)

    def _read(self, first_row: int, buffer: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
        start = self.timeline.now()
        device, x64 = self._settings  # They are per thread, and a lazy source may compute with JAX.
        with jax.default_device(device), jax.enable_x64(x64):
            self.source.read_into(first_row, buffer)
        return read_only(buffer), (start, self.timeline.now())

    def _put(self, read: futures.Future[Any]) -> tuple[Any, tuple[float, float]]:
        rows, _ = read.result()
        start = self.timeline.now()
        return self.engine.put(rows, self._chunk_rows), (start, self.timeline.now())
