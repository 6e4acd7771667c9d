"""The line of source that a verdict names for an equation."""

import enum
import functools
import importlib.util
import os
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend import core


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class _Origin(enum.IntEnum):
    """Whose code a file is. The lower, the more a line of it tells the user."""

    USER = 0
    INSTALLED_PACKAGE = 1
    FRAMEWORK = 2
    # Python's own library, and our code that traces the function. It is on the stack, but computes nothing.
    PLUMBING = 3


# The first package that holds a file decides.
_PACKAGES = {
    "jaxfront.determinism._checks": _Origin.PLUMBING,
    "jaxfront.determinism._trace": _Origin.PLUMBING,
    "jaxfront.determinism": _Origin.FRAMEWORK,
    "flax": _Origin.FRAMEWORK,
    "optax": _Origin.FRAMEWORK,
}


def frames_of(eqn: core.JaxprEqn) -> tuple[Frame, ...]:
    """The call stack of `eqn` without JAX's own frames, innermost first.

    It ends where its jaxpr's trace began. JAX caches traces, so the frames beyond may be of an earlier call.
    """
    if not (traceback := eqn.source_info.traceback):
        return ()
    frames = []
    for frame in traceback.frames:
        if not _is_in("jax", frame.file_name):
            frames.append(Frame(frame.file_name, frame.line_num, frame.function_name))
        elif "trace_to_jaxpr" in frame.function_name:
            break
    return tuple(frames)


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or else of the library that is nearest to that."""
    candidates = (frame for frame in frames if _origin(frame.file) is not _Origin.PLUMBING)
    return min(candidates, key=lambda frame: _origin(frame.file), default=None)


@functools.cache
def _origin(file: str) -> _Origin:
    for package, origin in _PACKAGES.items():
        if _is_in(package, file):
            return origin
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return _Origin.INSTALLED_PACKAGE
    return _Origin.PLUMBING if file.startswith((sysconfig.get_path("stdlib"), "<frozen")) else _Origin.USER


@functools.cache
def _is_in(package: str, file: str) -> bool:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return any(file.startswith(folder + os.sep) for folder in folders)
