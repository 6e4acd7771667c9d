"""How a message names an option: as a keyword, unless the program that calls the reader has its own way."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Spelling = Callable[[str, object], str]


def _as_keyword(option: str, value: object) -> str:
    return f"{option}=" if value is None else f"{option}={value!r}"


_CURRENT: contextvars.ContextVar[Spelling] = contextvars.ContextVar("spelling", default=_as_keyword)


def spell(option: str, value: object = None) -> str:
    """What the user types to set `option`, or to set it to `value`: `header=False`, or `--noheader`."""
    return _CURRENT.get()(option, value)


@contextlib.contextmanager
def spelling(way: Spelling) -> Iterator[None]:
    """Makes `spell` answer with `way(option, value)`."""
    token = _CURRENT.set(way)
    try:
        yield
    finally:
        _CURRENT.reset(token)
