"""Prepares coming examples on a worker thread."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from jaxfront.embedding._batch._query import Query

_Example = TypeVar("_Example")
_Prepared = TypeVar("_Prepared")


def read_ahead(
    examples: Iterable[_Example],
    query_of: Callable[[_Example], Query],
    prepare: Callable[[Query], _Prepared],
    depth: int,
) -> Generator[tuple[_Example, Future[_Prepared]], None, None]:
    """Yields each example with the future of its preparation, keeping `depth` more under way.

    The user's code runs on the caller's thread. Its errors surface in order, after the examples before them.
    """
    window: collections.deque[tuple[_Example, Future[_Prepared]]] = collections.deque()
    queries = ((example, query_of(example)) for example in examples)
    failure = None
    with ThreadPoolExecutor(1, thread_name_prefix="jaxfront-prefetch") as worker:
        while True:
            try:
                while len(window) <= depth and (coming := next(queries, None)):
                    example, query = coming
                    window.append((example, worker.submit(prepare, query)))
            except Exception as error:
                failure = error
            if not window:
                break
            yield window.popleft()
    if failure is not None:
        raise failure
