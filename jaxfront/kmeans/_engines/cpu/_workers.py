"""Sharing a chunk's rows among the threads."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._internals import specialise
from jaxfront._numba._threads import ThreadPool
from jaxfront.kmeans._engines.cpu._points import Assignment, Rows
from jaxfront.kmeans._engines.cpu.prefilter._kernel import PrefilterScratch, prefilter_rows
from jaxfront.kmeans._engines.cpu.prefilter._packing import TiledCentroids
from jaxfront.kmeans._engines.cpu.screen._bounds import BLOCK
from jaxfront.kmeans._engines.cpu.screen._kernel import screen_rows
from jaxfront.kmeans._engines.cpu.screen._packing import PackedCentroids
from jaxfront.kmeans._engines.cpu.screen._scratch import Scratch

# In products of bytes. The least take as long as handing a task out. Ctrl-C waits for the tasks in hand.
_LEAST_TASK_WORK = 1 << 23
_MOST_TASK_WORK = 1 << 35


class Workers:
    """An engine's threads, each with its scratch. They take disjoint rows, so their results need no lock."""

    def __init__(self, columns: int) -> None:
        self.pool = ThreadPool()
        self.all_entries = functools.lru_cache(2)(np.arange)
        self._columns = columns
        self._screen_kernels: dict[tuple[object, ...], Callable[..., int]] = {}
        self._scratch = functools.cache(lambda thread: Scratch.allocate(columns))
        self._prefilter_scratch = functools.cache(lambda thread: PrefilterScratch.allocate(columns))

    def tasks(self, rows: int, k: int) -> list[slice]:
        """Runs of rows that shrink toward the end: few calls, and yet all threads finish together."""
        row_work = (k + 32) * (self._columns + 32)
        unit = BLOCK * (1 + _LEAST_TASK_WORK // (row_work * BLOCK))
        most_units = max(1, _MOST_TASK_WORK // (row_work * unit))
        tasks = []
        start = 0
        while start < rows:
            units = 2 * (rows - start) // (3 * self.pool.size * unit)
            stop = min(start + unit * min(most_units, max(1, units)), rows)
            tasks.append(slice(start, stop))
            start = stop
        return tasks

    def prefilter(self, rows: Rows, centroids: TiledCentroids, out: Assignment) -> NDArray[np.intp]:
        """Decides most rows, and returns the others."""
        undecided = [np.empty(0, np.intp)]
        kernel = specialise(
            prefilter_rows, rows, 0, 0, centroids, out, self._prefilter_scratch(0), undecided[0]
        )

        def work(thread: int, task: slice) -> None:
            entries = np.empty(task.stop - task.start, np.intp)
            scratch = self._prefilter_scratch(thread)
            count = kernel(rows, task.start, task.stop, centroids, out, scratch, entries)
            undecided.append(entries[:count].copy())

        self.pool.run(work, self.tasks(rows.size, len(centroids.points)))
        return np.concatenate(undecided)

    def screen(
        self,
        rows: Rows,
        entries: NDArray[np.intp],
        centroids: PackedCentroids,
        most_candidates: int,
        out: Assignment,
    ) -> bool:
        """Searches `rows[entries]`, and returns whether all were decided."""
        if not len(entries):
            return True
        undecided = []
        # Only the caller's arrays vary in type. Small chunks would notice a check of all the others.
        key = tuple([(array.dtype, array.flags.num) for array in (rows.values, entries, *out)])
        if (kernel := self._screen_kernels.get(key)) is None:
            kernel = specialise(screen_rows, rows, entries, centroids, most_candidates, out, self._scratch(0))
            self._screen_kernels[key] = kernel

        def work(thread: int, task: slice) -> None:
            scratch = self._scratch(thread)
            undecided.append(kernel(rows, entries[task], centroids, most_candidates, out, scratch))

        self.pool.run(work, self.tasks(len(entries), len(centroids.points)))
        return not any(undecided)
