"""Threads that share out calls to kernels, which run free of the GIL."""

import collections
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

import numba

_Task = TypeVar("_Task")


class ThreadPool:
    """The calling thread and workers: one a core that this process may use, or NUMBA_NUM_THREADS in all."""

    def __init__(self) -> None:
        self.size: int = numba.config.NUMBA_NUM_THREADS
        self._executor = futures.ThreadPoolExecutor(self.size, thread_name_prefix="jaxfront")

    def run(self, work: Callable[[int, _Task], None], tasks: Iterable[_Task]) -> None:
        """Calls `work(thread, task)` for every task. No two calls at once have the same `thread`.

        Whether it returns or raises, no call is still running.
        """
        waiting = collections.deque(tasks)

        def drain(thread: int) -> None:
            while True:
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                work(thread, task)

        if self.size == 1 or len(waiting) <= 1:  # Waiting for no futures still takes microseconds.
            return drain(0)
        workers = []
        try:
            workers.extend([self._executor.submit(drain, t) for t in range(1, min(self.size, len(waiting)))])
            drain(0)
        finally:
            waiting.clear()
            futures.wait(workers)
        for worker in workers:
            worker.result()

    def close(self) -> None:
        """Ends the workers and waits for them."""
        self._executor.shutdown()
