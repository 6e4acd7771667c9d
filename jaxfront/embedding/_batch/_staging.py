"""Prepares coming batches on a worker thread, without changing the table."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxfront.embedding._batch._request import Request


def staged(
    examples: Iterable[Any],
    request_of: Callable[[Any], Request],
    prepare: Callable[[Request], Any],
    depth: int,
) -> Generator[tuple[Any, Request, Future[Any]], None, None]:
    """Yields each example with the future of its preparation, keeping `depth` more under way.

    The user's code runs on the caller's thread. Its errors surface in order, after the examples before them.
    """
    waiting: collections.deque[tuple[Any, Request, Future[Any]]] = collections.deque()
    requests = ((example, request_of(example)) for example in examples)
    failure = None
    with ThreadPoolExecutor(1, thread_name_prefix="jaxfront-prefetch") as worker:
        while True:
            try:
                while len(waiting) <= depth and (coming := next(requests, None)):
                    waiting.append((*coming, worker.submit(prepare, coming[1])))
            except Exception as error:
                failure = error
            if not waiting:
                break
            yield waiting.popleft()
    if failure is not None:
        raise failure
