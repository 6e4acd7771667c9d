"""The integer arithmetic of digests, for NumPy and JAX arrays alike.

docs/formats.md defines every function here. Logs outlive releases, so no result may ever change.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront.determinism._types import Array

# The two uint32 halves of digests, kept as two arrays so that XLA fuses them into one pass.
Lanes: TypeAlias = tuple[Array, Array]

_MULTIPLIERS = (np.uint32(0x9E3779B1), np.uint32(0x85EBCA77))
_OFFSETS = (np.uint32(0x243F6A88), np.uint32(0x13198A2E))
# A position is `high * _SPAN + low`, so that an axis of any length needs only 32-bit arithmetic.
_SPAN = 2**32
# Elements that NumPy mixes at a time: few enough for the temporaries to stay in cache. Divides _SPAN.
_HOST_TILE = 2**15
# Rows up to this length get their keys as constants. XLA would work them out again for every row.
_MAX_CONSTANT_KEYS = 2**19


def word(value: int) -> np.ndarray:
    """A uint32 constant, as an array without axes."""
    return np.array(value, np.uint32)


def namespace(*arrays: Array) -> ModuleType:
    """`jax.numpy` if any of `arrays` belongs to JAX, and `numpy` otherwise."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection of uint32 in which every input bit reaches every output bit."""
    return _finish_mix(_start_mix(x))


def _start_mix(x: Array) -> Array:
    """Distributes over XOR, so a key and a word can each take this step once for all their pairings."""
    return x ^ (x >> 16)


def _finish_mix(x: Array) -> Array:
    with np.errstate(over="ignore"):
        x = x * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)


@functools.lru_cache(maxsize=4096)
def tag(text: str) -> Lanes:
    """Two words that stand for `text`."""
    first, second = np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], ">u4")
    return first, second


def absorb(keys: Lanes, words: Sequence[Array]) -> Lanes:
    """Mixes `words` into each lane of `keys`, one after the other."""
    first, second = keys
    for x in words:
        first, second = _mix(first ^ x), _mix(second ^ x)
    return first, second


def seal(sums: Lanes, text: str) -> Lanes:
    """Turns the `sums` of something that `text` describes into its digest."""
    first, second = tag(text)
    return _mix(sums[0] ^ first), _mix(sums[1] ^ second)


def add(a: Lanes, b: Lanes) -> Lanes:
    """Adds lane by lane, modulo 2**32."""
    with np.errstate(over="ignore"):
        return a[0] + b[0], a[1] + b[1]


def fold(words: Sequence[Array], *, may_be_sharded: bool = True) -> Lanes:
    """Sums the elements of the last axis, each mixed with its position. An element is one of each word."""
    if isinstance(words[0], jax.Array):
        return _fold_on_device(words, may_be_sharded)
    return _fold_on_host(words)


def position_terms(words: Sequence[Array], high: int = 0) -> Lanes:
    """What `fold` adds up, for up to 2**32 elements on a device, the first of them at `high * 2**32`."""
    *leading, length = words[0].shape
    shape = (1,) * len(leading) + (length,)
    low: Array
    if length <= _MAX_CONSTANT_KEYS and math.prod(leading) > 1:
        low = np.arange(length, dtype=np.uint32).reshape(shape)
    else:
        low = jax.lax.broadcasted_iota(np.uint32, shape, len(leading))
    started = _start_mix(words[0])
    first, second = (_finish_mix(started ^ _start_mix(key)) for key in position_keys(low, high))
    return absorb((first, second), words[1:])


def position_keys(low: Array, high: int) -> Lanes:
    """The keys of the positions `high * 2**32 + low`."""
    first, second = (
        _mix(low * multiplier + offset) ^ _mix(word(high * int(multiplier) % 2**32))
        for multiplier, offset in zip(_MULTIPLIERS, _OFFSETS, strict=True)
    )
    return first, second


def _fold_on_device(words: Sequence[Array], may_be_sharded: bool) -> Lanes:
    axis = words[0].ndim - 1
    length = words[0].shape[axis]
    zero = word(0)
    sums: Lanes = (zero, zero)
    for start in range(0, max(length, 1), _SPAN):
        stop = min(start + _SPAN, length)
        span = words if length <= _SPAN else [jax.lax.slice_in_dim(w, start, stop, axis=axis) for w in words]
        terms = position_terms(span, start // _SPAN)
        if may_be_sharded:
            sums = add(sums, (terms[0].sum(axis, np.uint32), terms[1].sum(axis, np.uint32)))
        else:
            # On CPU, XLA fuses a variadic reduction with its producers, but writes out the terms of a
            # plain sum. The price is that it gathers the axis if that is sharded.
            sums = add(sums, jax.lax.reduce(terms, (zero, zero), add, (axis,)))
    return sums


def _fold_on_host(words: Sequence[Array]) -> Lanes:
    *leading, length = words[0].shape
    rows = math.prod(leading)
    words = [x.reshape(rows, length) for x in words]
    sums = np.zeros((2, rows), np.uint32)
    for start in range(0, length, _HOST_TILE):
        width = min(_HOST_TILE, length - start)
        high, low = divmod(start, _SPAN)
        keys = position_keys(np.arange(width, dtype=np.uint32) + np.uint32(low), high)
        height = _HOST_TILE // width
        for top in range(0, rows, height):
            terms = absorb(keys, [x[top : top + height, start : start + width] for x in words])
            for lane in range(2):
                sums[lane, top : top + height] += terms[lane].sum(axis=1, dtype=np.uint32)
    return sums[0].reshape(leading), sums[1].reshape(leading)
