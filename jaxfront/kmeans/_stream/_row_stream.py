"""This process's rows, as a pipeline for each of its devices."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

import numpy as np

from jaxfront._io.matrix._open import MatrixLike, open_matrix
from jaxfront.kmeans._engines._choice import open_engine
from jaxfront.kmeans._engines._interface import Chunk, Engine, Search
from jaxfront.kmeans._points._rows import check_rows
from jaxfront.kmeans._points._source import Source, read_only
from jaxfront.kmeans._stream._pipeline import Pipeline
from jaxfront.kmeans._stream._placement import Placement
from jaxfront.kmeans._stream._schedule import Schedule, StreamOptions
from jaxfront.kmeans._stream._timeline import Timeline

_T = TypeVar("_T")


class RowStream:
    """Sweeps over this process's rows. Every process must call the same methods in the same order.

    The first device's work runs in the caller's thread, and each other's in a thread of its own.

    Attributes:
        rows: This process's rows. A span counts from the first of them, as do all arrays with an entry a row.
        engines: One for each of this process's devices.
    """

    def __init__(
        self,
        source: Source,
        placement: Placement,
        engines: Sequence[Engine[Chunk]],
        timeline: Timeline,
        options: StreamOptions,
        *,
        cyclic: bool = True,
    ) -> None:
        self.source = source
        self.placement = placement
        self.processes = placement.processes
        self.engines = engines
        self.cosine = engines[0].cosine
        self.timeline = timeline
        self.rows = placement.own_rows(source.rows)
        self._options = options
        self._pool = futures.ThreadPoolExecutor(placement.devices, "jaxfront-device")
        self._stop_after_row = math.inf
        # All devices must cut the rows alike, so the one with the least memory decides.
        spare_nbytes = min(engine.spare_nbytes() for engine in engines)
        schedule = Schedule(self.rows, source.row_nbytes, placement.devices, options, spare_nbytes, cyclic)
        self._pipelines = []
        for device, engine in enumerate(engines):
            with placement.on(device):
                self._pipelines.append(Pipeline(source, engine, timeline, schedule, device))

    def over(self, source: Source) -> "RowStream":
        """The same devices, on other rows."""
        return RowStream(source, self.placement, self.engines, self.timeline, self._options)

    def on_each_device(self, work: Callable[[int], _T]) -> list[_T]:
        """`work(device)` for every device at once. Whether it returns or raises, none is still running."""

        def run(device: int) -> _T:
            with self.placement.on(device):
                return work(device)

        others: list[futures.Future[_T]] = []
        try:
            others.extend(self._pool.submit(run, device) for device in range(1, self.placement.devices))
            return [run(0), *(other.result() for other in others)]
        except BaseException:
            self._stop_after_row = -1
            raise
        finally:
            futures.wait(others)

    def searchers(self, centroids: np.ndarray, shifts: np.ndarray | None = None) -> list[Search[Chunk]]:
        """Each device's `Engine.searcher`."""
        return self.on_each_device(lambda device: self.engines[device].searcher(centroids, shifts))

    def sweep(self, phase: str, work: Callable[[int, slice, Chunk], None], title: str = "") -> None:
        """Calls `work(device, span, chunk)` on every chunk, which is valid only during the call.

        Each device calls it from its own thread. After an error the other devices go on as far as its rows,
        so the first in the data is the one raised. The progress bar shows `title`, or else `phase`.
        """
        self.timeline.begin_sweep(phase)
        self.timeline.progress.begin(title or phase, len(self.rows), " rows")
        errors_by_row: dict[int, Exception] = {}

        def run(device: int) -> None:
            pipeline = self._pipelines[device]
            try:
                for span, chunk in pipeline.sweep():
                    if span.start > self._stop_after_row:
                        return
                    work(device, span, chunk)
            except Exception as error:
                errors_by_row[pipeline.current_row] = error
                self._stop_after_row = min(self._stop_after_row, pipeline.current_row)

        with self.processes.together():
            self.on_each_device(run)
            if errors_by_row:
                raise errors_by_row[min(errors_by_row)]

    def refuse_bad_rows(self, device: int, span: slice, chunk: Chunk) -> None:
        """Raises for the chunk's first row that is no point."""
        rows = self.engines[device].fetch(chunk, np.arange(span.stop - span.start))
        check_rows(self.source.name, rows, self.cosine, self.rows[span.start])

    def take(self, phase: str, rows: np.ndarray) -> np.ndarray:
        """The rows with the given numbers in the whole source, in their order, from one sweep."""
        taken = np.empty((len(rows), self.source.columns), self.source.dtype)
        order = np.argsort(rows)
        rising = rows[order] - self.rows.start

        def fetch(device: int, span: slice, chunk: Chunk) -> None:
            first, last = np.searchsorted(rising, [span.start, span.stop])
            if first < last:
                taken[order[first:last]] = self.engines[device].fetch(chunk, rising[first:last] - span.start)

        self.sweep(phase, fetch)
        if self.processes.count > 1:
            first, last = np.searchsorted(rising, [0, len(self.rows)])
            own = order[first:last]
            for positions, values in self.processes.gather(own, taken[own]):
                taken[positions] = values
        return read_only(taken)

    def close(self) -> None:
        """Ends the threads of the pipelines, but leaves the engines open."""
        with contextlib.ExitStack() as stack:
            for pipeline in self._pipelines:
                stack.callback(pipeline.close)
            self._pool.shutdown()


@contextlib.contextmanager
def open_stream(
    data: MatrixLike, placement: Placement, options: StreamOptions, *, cosine: bool, cyclic: bool = True
) -> Iterator[RowStream]:
    """Opens `data` and the engines. However the block ends, all threads end before the data is closed.

    A stream that is not `cyclic` serves one sweep, and so keeps no chunk and reads none past the last.
    """
    with contextlib.ExitStack() as stack:
        with placement.processes.together():
            timeline = Timeline(options.progress, placement.devices)
            stack.callback(timeline.progress.close)
            source = Source(stack.enter_context(open_matrix(data)))
            engines = []
            for device in range(placement.devices):
                with placement.on(device):
                    engines.append(open_engine(options.implementation, source.columns, cosine))
                    stack.callback(engines[-1].close)
            stream = RowStream(source, placement, engines, timeline, options, cyclic=cyclic)
            stack.callback(stream.close)
        yield stream
