"""Vector searches of one bucket of a C-contiguous directory, for Numba kernels.

Each takes the directory and the bucket's number, and returns the lowest way that qualifies, or `WAYS`.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxfront._numba import _llvm
from jaxfront._numba._internals import Context, Signature, array_fields
from jaxfront._numba._llvm import Arguments, Lowering
from jaxfront.pallas.cache._layout import (
    EMPTY_PRIORITY,
    FEATURE,
    HIGH,
    IN_USE_PRIORITY,
    LOW,
    SCORE,
    STAMP,
    WAYS,
)

_WORD, _INDEX = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_WORD, WAYS)
_DIRECTORY = types.Array(types.uint32, 3, "C", readonly=True)


class _Bucket:
    """Emits operations on vectors with one lane for each way."""

    def __init__(
        self, context: Context, builder: ir.IRBuilder, directory: ir.Value, number: ir.Value
    ) -> None:
        array = array_fields(context, builder, _DIRECTORY, directory)
        self.b = builder
        self._data = array.data
        self._number = number
        self._buckets = builder.extract_value(array.shape, 1)

    def plane(self, plane: int) -> ir.Value:
        b = self.b
        start = b.mul(b.add(b.mul(self._buckets, _INDEX(plane)), self._number), _INDEX(WAYS))
        return b.load(b.bitcast(b.gep(self._data, [start]), _VECTOR.as_pointer()), align=4)

    def splat(self, word: ir.Value | int) -> ir.Value:
        return _llvm.broadcast(self.b, _WORD(word) if isinstance(word, int) else word, WAYS)

    def equals(self, plane: int, word: ir.Value | int) -> ir.Value:
        return self.b.icmp_unsigned("==", self.plane(plane), self.splat(word))

    def least(self, vector: ir.Value, order: str = "smin") -> ir.Value:
        return _llvm.call(self.b, f"llvm.vector.reduce.{order}.v{WAYS}i32", _WORD, [vector])

    def first(self, flags: ir.Value) -> ir.Value:
        bits = self.b.bitcast(flags, ir.IntType(WAYS))
        return self.b.trunc(self.b.cttz(bits, _llvm.FALSE), _INDEX)

    def first_least(self, priorities: ir.Value, worst: int) -> ir.Value:
        """The lowest way with the least priority, unless that is `worst`."""
        b = self.b
        least = self.least(priorities)
        way = self.first(b.icmp_signed("==", priorities, self.splat(least)))
        return b.select(b.icmp_signed("==", least, _WORD(worst)), _INDEX(WAYS), way)

    def priorities(self, now: ir.Value) -> ir.Value:
        return self.b.sub(self.plane(SCORE), self.splat(now))


def _search(words: int, emit: Callable[..., ir.Value]) -> Lowering:
    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Arguments
    ) -> ir.Value:
        return emit(_Bucket(context, builder, *arguments[:2]), *arguments[2:])

    return types.int64(_DIRECTORY, types.int64, *[types.uint32] * words), generate


@intrinsic
def way_of_low_half(_: object, directory: types.Array, bucket: types.Integer, low: types.Integer) -> Lowering:
    """Settles nearly every key on a third of the memory that `way_of_key` reads."""
    return _search(1, lambda ways, low: ways.first(ways.equals(LOW, low)))


@intrinsic
def way_of_key(
    _: object,
    directory: types.Array,
    bucket: types.Integer,
    low: types.Integer,
    high: types.Integer,
    feature: types.Integer,
) -> Lowering:
    """The way that holds the key."""

    def emit(ways: _Bucket, low: ir.Value, high: ir.Value, feature: ir.Value) -> ir.Value:
        same_id = ways.b.and_(ways.equals(LOW, low), ways.equals(HIGH, high))
        return ways.first(ways.b.and_(same_id, ways.equals(FEATURE, feature)))

    return _search(3, emit)


@intrinsic
def way_of_least_score(
    _: object, directory: types.Array, bucket: types.Integer, now: types.Integer
) -> Lowering:
    """From the scores alone: `way_of_victim`, provided that the way is not in use.

    It gives `WAYS` where they do not settle it: a score of 0 may be an empty slot's, and priorities at either
    end of the range are clipped.
    """

    def emit(ways: _Bucket, now: ir.Value) -> ir.Value:
        b = ways.b
        priorities = ways.priorities(now)
        way = ways.first_least(priorities, EMPTY_PRIORITY)
        is_tied = b.icmp_signed(">=", ways.least(priorities), _WORD(IN_USE_PRIORITY - 1))
        has_zero = b.icmp_unsigned("==", ways.least(ways.plane(SCORE), "umin"), _WORD(0))
        return b.select(b.or_(is_tied, has_zero), _INDEX(WAYS), way)

    return _search(1, emit)


@intrinsic
def way_of_victim(
    _: object, directory: types.Array, bucket: types.Integer, stamp: types.Integer, now: types.Integer
) -> Lowering:
    """The way that `evict` takes."""

    def emit(ways: _Bucket, stamp: ir.Value, now: ir.Value) -> ir.Value:
        b = ways.b
        priorities = ways.priorities(now)
        for beyond, bound in ("<", EMPTY_PRIORITY + 1), (">", IN_USE_PRIORITY - 1):
            priorities = b.select(
                b.icmp_signed(beyond, priorities, ways.splat(bound)), ways.splat(bound), priorities
            )
        priorities = b.select(ways.equals(STAMP, stamp), ways.splat(IN_USE_PRIORITY), priorities)
        priorities = b.select(ways.equals(FEATURE, 0), ways.splat(EMPTY_PRIORITY), priorities)
        return ways.first_least(priorities, IN_USE_PRIORITY)

    return _search(2, emit)
