"""Moves scattered records, in the cache or in the host tier. A line of -1 is skipped."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxfront._numba._jit import kernel
from jaxfront._numba._prefetch import prefetch
from jaxfront._numba._threads import Team

_AHEAD = 12
_CACHE_LINE_WORDS = 16
_LEAST_SHARE_WORDS = 1 << 17  # Less does not pay for waking a thread.


@intrinsic
def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, words: Any) -> Any:
    """`memcpy` between contiguous arrays, at word offsets. A loop of Numba's is several times slower."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = (
            builder.gep(
                context.make_array(signature.args[i])(context, builder, arguments[i]).data, [arguments[i + 1]]
            )
            for i in (0, 2)
        )
        cgutils.raw_memcpy(builder, *addresses, arguments[4], 4)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.int64), generate


@kernel
def _move(records: np.ndarray, lines: np.ndarray, start: int, words: np.ndarray, is_load: bool) -> None:
    """Copies between the rows of `words` and the records' columns from `start` on."""
    (n, width), stride = words.shape, records.shape[1]
    zeros = np.zeros(width, np.uint32)
    for i in range(n):
        if i + _AHEAD < n and lines[i + _AHEAD] >= 0:
            first = lines[i + _AHEAD] * stride + start
            for word in range(first & -_CACHE_LINE_WORDS, first + width, _CACHE_LINE_WORDS):
                prefetch(records, word)
        if lines[i] < 0:
            if is_load:
                _copy(words, i * width, zeros, 0, width)
        elif is_load:
            _copy(words, i * width, records, lines[i] * stride + start, width)
        else:
            _copy(records, lines[i] * stride + start, words, i * width, width)


@kernel
def swap(ours: np.ndarray, our_lines: np.ndarray, theirs: np.ndarray, their_lines: np.ndarray) -> None:
    """Exchanges whole records between two arrays. It skips none."""
    n, width = len(our_lines), ours.shape[1]
    for i in range(n):
        coming = min(i + _AHEAD // 2, n - 1)
        for word in range(0, width, _CACHE_LINE_WORDS):
            prefetch(ours, our_lines[coming] * width + word)
            prefetch(theirs, their_lines[coming] * width + word)
        our, their = our_lines[i], their_lines[i]
        for word in range(width):
            ours[our, word], theirs[their, word] = theirs[their, word], ours[our, word]


def in_shares(team: Team | None, count: int, words_each: int, work: Callable[[slice], None]) -> None:
    """Covers `count` scattered records. One core cannot keep the memory busy, so large jobs are shared."""
    shares = min(team.size, count * words_each // _LEAST_SHARE_WORDS) if team else 1
    # While Python exits, as when a table is saved by `atexit`, a pool takes no work.
    if team and shares > 1 and threading.main_thread().is_alive():
        parts = [slice(count * i // shares, count * (i + 1) // shares) for i in range(shares)]
        team.run(lambda _, part: work(part), parts)
    else:
        work(slice(count))


def gather(
    records: np.ndarray, lines: np.ndarray, start: int, width: int, team: Team | None = None
) -> np.ndarray:
    """Returns the columns as a new array, with zeros for skipped lines.

    It is aligned to 64 bytes, so that JAX on a CPU takes it without a copy.
    """
    size = len(lines) * width
    spare = np.empty(size + _CACHE_LINE_WORDS, np.uint32)
    words = spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(len(lines), width)
    in_shares(team, len(lines), width, lambda part: _move(records, lines[part], start, words[part], True))
    return words


def scatter(records: np.ndarray, lines: np.ndarray, start: int, values: np.ndarray) -> None:
    """Stores `values`, of any 32-bit type, in the columns from `start` on."""
    _move(records, lines, start, np.ascontiguousarray(values).view(np.uint32), False)
