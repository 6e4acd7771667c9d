"""Copies scattered records. A slot of -1 is skipped."""

import threading
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxfront._numba._internals import Context, Signature, array_fields, raw_memcpy
from jaxfront._numba._jit import kernel
from jaxfront._numba._llvm import Arguments, Lowering
from jaxfront._numba._prefetch import prefetch
from jaxfront._numba._threads import ThreadPool

_AHEAD = 12
_CACHE_LINE_WORDS = 16
_LEAST_WORDS_A_THREAD = 1 << 17  # Less does not pay for waking one.


@intrinsic
def _copy(
    _: object,
    target: types.Array,
    to: types.Integer,
    source: types.Array,
    start: types.Integer,
    words: types.Integer,
) -> Lowering:
    """`memcpy` between contiguous arrays, at word offsets. A loop of Numba's is several times slower."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        to_address = b.gep(array_fields(context, b, target, args[0]).data, [args[1]])
        from_address = b.gep(array_fields(context, b, source, args[2]).data, [args[3]])
        raw_memcpy(b, to_address, from_address, args[4], 4)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


@kernel
def _move(records: np.ndarray, slots: np.ndarray, start: int, words: np.ndarray, is_load: bool) -> None:
    """Copies between the rows of `words` and the records' columns from `start` on."""
    n, width = words.shape
    stride = records.shape[1]
    zeros = np.zeros(width, np.uint32)
    for i in range(n):
        if i + _AHEAD < n and slots[i + _AHEAD] >= 0:
            first = slots[i + _AHEAD] * stride + start
            for word in range(first & -_CACHE_LINE_WORDS, first + width, _CACHE_LINE_WORDS):
                prefetch(records, word)
        if slots[i] < 0:
            if is_load:
                _copy(words, i * width, zeros, 0, width)
        elif is_load:
            _copy(words, i * width, records, slots[i] * stride + start, width)
        else:
            _copy(records, slots[i] * stride + start, words, i * width, width)


@kernel
def swap(ours: np.ndarray, our_slots: np.ndarray, theirs: np.ndarray, their_slots: np.ndarray) -> None:
    """Exchanges whole records between two arrays. It skips none."""
    n = len(our_slots)
    width = ours.shape[1]
    for i in range(n):
        coming = min(i + _AHEAD // 2, n - 1)
        for word in range(0, width, _CACHE_LINE_WORDS):
            prefetch(ours, our_slots[coming] * width + word)
            prefetch(theirs, their_slots[coming] * width + word)
        our, their = our_slots[i], their_slots[i]
        for word in range(width):
            ours[our, word], theirs[their, word] = theirs[their, word], ours[our, word]


def in_parallel(
    threads: ThreadPool | None, count: int, words_each: int, work: Callable[[slice], None]
) -> None:
    """Covers `count` scattered records. One core cannot keep the memory busy, so large jobs are split."""
    splits = min(threads.size, count * words_each // _LEAST_WORDS_A_THREAD) if threads else 1
    # While Python exits, as when a table is saved by `atexit`, a pool takes no work.
    if threads and splits > 1 and threading.main_thread().is_alive():
        parts = [slice(count * i // splits, count * (i + 1) // splits) for i in range(splits)]
        threads.run(lambda _, part: work(part), parts)
    else:
        work(slice(count))


def gather(
    records: np.ndarray, slots: np.ndarray, start: int, width: int, threads: ThreadPool | None = None
) -> np.ndarray:
    """Returns the columns as a new array, with zeros for skipped slots.

    It is aligned to 64 bytes, so that JAX on a CPU takes it without a copy.
    """
    size = len(slots) * width
    spare = np.empty(size + _CACHE_LINE_WORDS, np.uint32)
    words = spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(len(slots), width)
    in_parallel(
        threads, len(slots), width, lambda part: _move(records, slots[part], start, words[part], True)
    )
    return words


def scatter(records: np.ndarray, slots: np.ndarray, start: int, values: np.ndarray) -> None:
    """Stores `values`, of any 32-bit type, in the columns from `start` on."""
    _move(records, slots, start, np.ascontiguousarray(values).view(np.uint32), False)
