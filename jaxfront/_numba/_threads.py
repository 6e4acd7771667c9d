"""Threads that share out calls to kernels, which run free of the GIL."""

import collections
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

import numba

_Task = TypeVar("_Task")


class Team:
    """The calling thread and helpers: one a core that this process may use, or NUMBA_NUM_THREADS in all."""

    def __init__(self) -> None:
        self.size: int = numba.config.NUMBA_NUM_THREADS
        self._pool = futures.ThreadPoolExecutor(self.size, thread_name_prefix="jaxfront")

    def run(self, work: Callable[[int, _Task], None], tasks: Iterable[_Task]) -> None:
        """Calls `work(member, task)` for every task. No two calls at once have the same `member`.

        Whether it returns or raises, no call is still running.
        """
        waiting = collections.deque(tasks)

        def drain(member: int) -> None:
            while True:
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                work(member, task)

        helpers = []
        try:
            helpers.extend([self._pool.submit(drain, m) for m in range(1, min(self.size, len(waiting)))])
            drain(0)
        finally:
            waiting.clear()
            futures.wait(helpers)
        for helper in helpers:
            helper.result()

    def close(self) -> None:
        """Ends the helpers and waits for them."""
        self._pool.shutdown()
