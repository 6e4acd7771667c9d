"""Holds signal handlers back while rows are between tiers."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_SIGNALS = sorted(signal.valid_signals())


@contextlib.contextmanager
def uninterrupted(*, allow_ctrl_c: bool = False) -> Iterator[None]:
    """Runs Python's signal handlers after the block, so that one may save the table, or raise.

    With `allow_ctrl_c`, the handler that only raises `KeyboardInterrupt` is not held back.
    """
    held: dict[int, FrameType | None] = {}
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}

    def deliver(number: int) -> None:
        if number in held:
            handlers[number](number, held[number])

    if threading.current_thread() is threading.main_thread():
        handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
        if allow_ctrl_c and handlers.get(signal.SIGINT) is signal.default_int_handler:
            del handlers[signal.SIGINT]
    # The stack runs last first, and goes on if a handler raises.
    with contextlib.ExitStack() as stack:
        for number in handlers:
            stack.callback(deliver, number)
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, held.__setitem__)
        yield
