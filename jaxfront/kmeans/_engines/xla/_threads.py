"""The threads that call XLA."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import jax

if TYPE_CHECKING:
    from jaxfront._numba._threads import ThreadPool

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_LEAST_THREAD_ROWS = 4096


class Threads:
    """Runs tasks on a device with 64-bit types on, which JAX sets for each thread.

    On a CPU, XLA leaves all cores but one idle in a loop of small steps. So there, threads share out a chunk.
    """

    def __init__(self, device: jax.Device, *, parallel: bool) -> None:
        self._device = device
        self._pool: ThreadPool | None = None
        if parallel:
            from jaxfront._numba import _threads

            self._pool = _threads.ThreadPool()
        self.count = self._pool.size if self._pool else 1

    def worth_using(self, rows: int) -> int:
        """How many threads should share so many rows."""
        return max(1, min(self.count, rows // _LEAST_THREAD_ROWS))

    def map(self, work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> list[_Result]:
        """`work(task)` for each of `tasks`, in their order."""
        results: dict[int, _Result] = {}

        def run(thread: int, index: int) -> None:
            with jax.enable_x64(True), jax.default_device(self._device):
                results[index] = work(tasks[index])

        if self._pool:
            self._pool.run(run, range(len(tasks)))
        else:
            for index in range(len(tasks)):
                run(0, index)
        return [results[index] for index in range(len(tasks))]

    def close(self) -> None:
        if self._pool:
            self._pool.close()
