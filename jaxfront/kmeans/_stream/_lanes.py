"""A pipeline for each device, and the few things that they do together.

Each process takes one range of the rows, in proportion to its devices, and deals every chunk of that range
out among them. Without a mesh there is one lane, which runs in the caller's thread.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxfront._core._mesh import Processes, Shards, call_alike
from jaxfront._io.matrix._open import MatrixLike, open_matrix
from jaxfront.kmeans._engines._interface import Engine, Search, Sums
from jaxfront.kmeans._engines._open import open_engine
from jaxfront.kmeans._points._source import Source, read_only
from jaxfront.kmeans._stream._pipeline import Budget, Pipeline, Share
from jaxfront.kmeans._stream._timeline import Timeline

_Found = TypeVar("_Found")


def processes_of(shards: Shards | None) -> Processes:
    return shards.processes if shards else Processes()


def own_rows(rows: int, shards: Shards | None) -> range:
    """This process's part of so many rows."""
    if shards is None:
        return range(rows)
    before = sum(device.process_index < jax.process_index() for device in shards.devices)
    return range(rows * before // len(shards), rows * (before + len(shards.local)) // len(shards))


@functools.cache
def reduction(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    """Adds up the shards' blocks of an array, in one all-reduce."""
    add = functools.partial(jax.lax.psum, axis_name=mesh.axis_names)
    return jax.jit(jax.shard_map(add, mesh=mesh, in_specs=P(mesh.axis_names), out_specs=P()))


class Lanes:
    """This process's pipelines. Every process must call the same methods in the same order.

    Attributes:
      rows: This process's rows. A span counts from the first of them, as do all arrays with an entry a row.
    """

    def __init__(
        self,
        source: Source,
        shards: Shards | None,
        engines: Sequence[Engine],
        timeline: Timeline,
        budget: Budget,
        *,
        cyclic: bool = True,
    ) -> None:
        self.source, self.engines, self.timeline = source, engines, timeline
        self.rows, self.processes = own_rows(source.rows, shards), processes_of(shards)
        self.cosine = engines[0].cosine
        self._shards, self._budget = shards, budget
        self._pool = futures.ThreadPoolExecutor(len(engines), "jaxfront-lane")
        self._stop_at = math.inf
        # All lanes must cut the rows alike.
        spare_nbytes = min(engine.spare_nbytes() for engine in engines)
        self.pipelines = []
        for lane, engine in enumerate(engines):
            with _on(shards, lane):
                share = Share(self.rows, lane, len(engines))
                self.pipelines.append(Pipeline(source, share, engine, timeline, budget, spare_nbytes, cyclic))

    def over(self, source: Source) -> "Lanes":
        """The same devices, on other rows."""
        return Lanes(source, self._shards, self.engines, self.timeline, self._budget)

    @contextlib.contextmanager
    def first_engine(self) -> Iterator[Engine]:
        """For work that is not shared out."""
        with _on(self._shards, 0):
            yield self.engines[0]

    def each(self, work: Callable[[int], _Found]) -> list[_Found]:
        """`work(lane)` for every lane at once. Whether it returns or raises, none is still running."""

        def run(lane: int) -> _Found:
            with _on(self._shards, lane):
                return work(lane)

        others: list[futures.Future[_Found]] = []
        try:
            others.extend(self._pool.submit(run, lane) for lane in range(1, len(self.engines)))
            return [run(0), *(other.result() for other in others)]
        except BaseException:
            self._stop_at = -1
            raise
        finally:
            futures.wait(others)

    def searchers(self, centroids: np.ndarray, moves: np.ndarray | None = None) -> list[Search]:
        return self.each(lambda lane: self.engines[lane].searcher(centroids, moves=moves))

    def sweep(self, phase: str, work: Callable[[int, slice, Any], None], title: str = "") -> None:
        """Calls `work(lane, span, chunk)` on every chunk, which is valid only during the call.

        After an error the lanes go on as far as its rows, so that it is always the first that is raised.
        """
        self.timeline.begin_sweep(phase, len(self.rows), title)
        errors: dict[int, Exception] = {}

        def run(lane: int) -> None:
            pipeline = self.pipelines[lane]
            try:
                for span, chunk in pipeline.sweep():
                    if span.start > self._stop_at:
                        return
                    work(lane, span, chunk)
            except Exception as error:
                errors[pipeline.reached] = error
                self._stop_at = min(self._stop_at, pipeline.reached)

        with self.processes.together():
            self.each(run)
            if errors:
                raise errors[min(errors)]

    def take(self, phase: str, rows: np.ndarray) -> np.ndarray:
        """The rows with the given numbers in the whole source, in their order, from one sweep."""
        taken = np.empty((len(rows), self.source.columns), self.source.dtype)
        order = np.argsort(rows)
        rising = rows[order] - self.rows.start

        def fetch(lane: int, span: slice, chunk: Any) -> None:
            first, last = np.searchsorted(rising, [span.start, span.stop])
            if first < last:
                taken[order[first:last]] = self.engines[lane].fetch(chunk, rising[first:last] - span.start)

        self.sweep(phase, fetch)
        if self.processes.count > 1:
            mine = order[slice(*np.searchsorted(rising, [0, len(self.rows)]))]
            for places, values in self.processes.gather(mine, taken[mine]):
                taken[places] = values
        return read_only(taken)

    def total(self, sums: Sequence[Sums]) -> np.ndarray:
        """The sums of all lanes of all processes."""
        parts = self.each(lambda lane: sums[lane].read())
        if self._shards is None or len(self._shards) == 1:
            return np.asarray(parts[0])
        with jax.enable_x64(True), jax.set_mesh(None):
            return np.asarray(call_alike(reduction(self._shards.mesh), self._shards.joined(parts)))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for pipeline in self.pipelines:
                stack.callback(pipeline.close)
            self._pool.shutdown()


@contextlib.contextmanager
def _on(shards: Shards | None, lane: int) -> Iterator[None]:
    """Has the calling thread compute on a lane's device, whatever mesh the caller has set."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # JAX refuses in a trace, where the CPU kernels can still run.
            stack.enter_context(jax.set_mesh(None))
        if shards is not None:
            stack.enter_context(jax.default_device(shards.devices[shards.local[lane]]))
        yield


@contextlib.contextmanager
def open_lanes(
    data: MatrixLike,
    shards: Shards | None,
    cosine: bool,
    budget: Budget,
    progress: bool,
    implementation: str | None,
    *,
    cyclic: bool = True,
) -> Iterator[Lanes]:
    """Pipelines from `data` to the devices. However the block ends, their threads end before it closes."""
    count = len(shards.local) if shards else 1
    with contextlib.ExitStack() as stack:
        with processes_of(shards).together():
            timeline = stack.enter_context(contextlib.closing(Timeline(progress, count)))
            source, engines = Source(stack.enter_context(open_matrix(data))), []
            for lane in range(count):
                with _on(shards, lane):
                    engines.append(stack.enter_context(open_engine(implementation, source.columns, cosine)))
            lanes = Lanes(source, shards, engines, timeline, budget, cyclic=cyclic)
            stack.callback(lanes.close)
        yield lanes
