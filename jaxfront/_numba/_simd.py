"""Vectors of a fixed number of lanes for Numba kernels.

Explicit vectors fix the order of every sum, which automatic vectorisation leaves to the compiler. LLVM
splits a vector into as many registers as it needs, so all of this compiles for any CPU.
Kernels hand each other pointers, not arrays: an array's reference count is an atomic that threads share.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from jaxfront._numba import _llvm
from jaxfront._numba._internals import alloca_once, array_fields
from jaxfront._numba._jit import inline as part  # noqa: F401
from jaxfront._numba._jit import lean_kernel  # noqa: F401
from jaxfront._numba._llvm import I32, pick
from jaxfront._numba._target import REGISTER_LANES


class _Vector(types.Type):
    """The Numba type of `lanes` values of `dtype`. Has `+`, `-`, `*`, and `/` or else `&` and `|`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        prefix = "f" if isinstance(signature.return_type.dtype, types.Float) else ""
        return getattr(b, prefix + instruction)(*args)

    type_callable(function)(lambda _: lambda a, b: a if isinstance(a, _Vector) and a == b else None)
    lower_builtin(function, _Vector, _Vector)(generate)


_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")
_define_operator(operator.truediv, "div")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")


def _compare(b: Any, sign: str, x: Any, y: Any) -> Any:
    return (b.icmp_signed if isinstance(x.type.element, ir.IntType) else b.fcmp_ordered)(sign, x, y)


def _lesser(b: Any, x: Any, y: Any) -> Any:
    return b.select(_compare(b, "<", x, y), x, y)


def _greater(b: Any, x: Any, y: Any) -> Any:
    return b.select(_compare(b, ">", x, y), x, y)


def _plus(b: Any, x: Any, y: Any) -> Any:
    return b.fadd(x, y)


def _lanewise(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, x, y: (x(x, x), lambda _, b, __, args: emit(b, *args)))


def _unary(name: str) -> Any:
    return intrinsic(lambda _, x: (x(x), lambda _, b, __, args: _llvm.float_intrinsic(b, name, *args)))


def _fold(b: Any, emit: Callable[..., Any], value: Any, lanes: int) -> Any:
    while (half := value.type.count // 2) >= lanes:
        value = emit(b, *(pick(b, value, value, range(at, at + half)) for at in (0, half)))
    return value


def _reduction(emit: Callable[..., Any]) -> Any:
    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.extract_element(_fold(b, emit, args[0], 1), I32(0))

    return intrinsic(lambda _, x: (x.dtype(x), generate))


minimum, maximum = _lanewise(_lesser), _lanewise(_greater)
absolute, rint, root, trunc = _unary("fabs"), _unary("rint"), _unary("sqrt"), _unary("trunc")
least, greatest = _reduction(_lesser), _reduction(_greater)
total = _reduction(_plus)


@intrinsic
def greater_half(_: Any, x: Any) -> Any:
    """The greater of two totals: that of lanes 0, 1, 4, 5, ... and that of lanes 2, 3, 6, 7, ..."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        four = _fold(b, _plus, args[0], 4)
        two = b.fadd(pick(b, four, four, [0, 2]), pick(b, four, four, [1, 3]))
        return b.extract_element(_fold(b, _greater, two, 1), I32(0))

    return x.dtype(x), generate


@intrinsic
def keep_loops(_: Any) -> Any:
    """Keeps LLVM from unrolling the caller's loops, which slows both compiling and short loops."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        b.function.attributes.add("optsize")

    return types.void(), generate


@intrinsic
def address(_: Any, array: Any) -> Any:
    """A pointer to the first element of a C-contiguous array, which the caller keeps alive."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return array_fields(context, b, array, args[0]).data

    return (types.CPointer(array.dtype)(array), generate) if array.layout == "C" else None


@intrinsic
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    """`pointer + elements`."""
    return pointer(pointer, types.intp), lambda _, b, __, args: b.gep(args[0], [args[1]])


@intrinsic
def retyped(_: Any, pointer: Any, dtype: Any) -> Any:
    """`pointer` as a pointer to a NumPy scalar type."""
    result = types.CPointer(dtype.instance_type)
    return result(pointer, dtype), lambda c, b, _, args: b.bitcast(args[0], c.get_value_type(result))


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, at: Any, lanes: Any) -> Any:
    """`pointer[at : at + lanes]`, for a constant `lanes`."""
    vector = _Vector(pointer.dtype, lanes.literal_value)

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(vector).as_pointer()
        return b.load(b.bitcast(b.gep(args[0], [args[1]]), kind), align=1)

    return vector(pointer, types.intp, lanes), generate


def _load_until(pointer: Any, result: _Vector) -> Any:
    count = result.lanes

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        kind, wide = context.get_value_type(_Vector(pointer.dtype, count)), context.get_value_type(result)
        source, left = b.gep(args[0], [args[1]]), b.sub(args[2], args[1])
        values = alloca_once(b, wide)
        with b.if_else(b.icmp_signed(">=", left, left.type(count)), likely=True) as (whole, ragged):
            with whole:
                b.store(b.fpext(b.load(b.bitcast(source, kind.as_pointer()), align=1), wide), values)
            with ragged:
                places = ir.Constant(ir.VectorType(I32, count), list(range(count)))
                mask = b.icmp_signed("<", places, _llvm.broadcast(b, b.trunc(left, I32), count))
                operands = [b.bitcast(source, kind.as_pointer()), I32(1), mask, ir.Constant(kind, None)]
                name = f"llvm.masked.load.v{count}{kind.element.intrinsic_name}.p0"
                b.store(b.fpext(_llvm.call(b, name, kind, operands), wide), values)
        return b.load(values)

    return result(pointer, types.intp, types.intp, types.literal(count)), generate


@intrinsic(prefer_literal=True)
def load_some(_: Any, pointer: Any, at: Any, stop: Any, lanes: Any) -> Any:
    """The floats `pointer[at : at + lanes]`, with zeros from `stop` on, where nothing is read."""
    return _load_until(pointer, _Vector(pointer.dtype, lanes.literal_value))


@intrinsic(prefer_literal=True)
def load_wide(_: Any, pointer: Any, at: Any, stop: Any, lanes: Any) -> Any:
    """`load_some`, in float64."""
    return _load_until(pointer, _Vector(types.float64, lanes.literal_value))


@intrinsic(prefer_literal=True)
def transpose(_: Any, pointer: Any, at: Any, stride: Any, lanes: Any) -> Any:
    """The four columns from `at` on of a table [lanes, stride] of 32-bit values."""
    vector = _Vector(pointer.dtype, lanes.literal_value)

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        four, start = context.get_value_type(_Vector(pointer.dtype, 4)), b.gep(args[0], [args[1]])

        def piece(row: int) -> Any:
            place = b.gep(start, [b.mul(args[2], args[2].type(row))])
            return b.load(b.bitcast(place, four.as_pointer()), align=1)

        def mixed(x: Any, y: Any, pattern: tuple[int, ...]) -> Any:
            """Shuffles stay within 128 bits, where they are quick. In `pattern`, 4 to 7 are of `y`."""
            size = x.type.count
            return pick(b, x, y, [q + p % 4 + p // 4 * size for q in range(0, size, 4) for p in pattern])

        registers = []
        for first in range(0, vector.lanes, REGISTER_LANES):
            rows = [range(first + r, first + REGISTER_LANES, 4) for r in range(4)]
            w, x, y, z = (_llvm.concatenate(b, [piece(row) for row in each]) for each in rows)
            pairs = [(mixed(w, x, half), mixed(y, z, half)) for half in ((0, 4, 1, 5), (2, 6, 3, 7))]
            registers.append([mixed(*pair, half) for pair in pairs for half in ((0, 1, 4, 5), (2, 3, 6, 7))])
        columns = [_llvm.concatenate(b, list(parts)) for parts in zip(*registers, strict=True)]
        return context.make_tuple(b, signature.return_type, columns)

    return types.UniTuple(vector, 4)(pointer, types.intp, types.intp, lanes), generate


@intrinsic
def store(_: Any, pointer: Any, at: Any, vector: Any) -> Any:
    """`pointer[at : at + lanes] = vector`."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        b.store(args[2], b.bitcast(b.gep(args[0], [args[1]]), args[2].type.as_pointer()), align=1)

    return (types.void(pointer, types.intp, vector), generate) if pointer.dtype == vector.dtype else None


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """`value` in each of a constant number of lanes."""
    vector = _Vector(types.unliteral(value), lanes.literal_value)

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return _llvm.broadcast(b, args[0], vector.lanes)

    return vector(vector.dtype, lanes), generate


@intrinsic
def convert(_: Any, vector: Any, pointer: Any) -> Any:
    """`vector` in the type that `pointer` points to: int32 to float32, or float64 to anything.

    Integers go through int32, since before AVX-512 there is no vector conversion to int64.
    """
    result = _Vector(pointer.dtype, vector.lanes)

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result)
        if result == vector:
            return args[0]
        if isinstance(result.dtype, types.Integer):
            resize = b.sext if result.dtype.bitwidth > 32 else b.trunc
            return resize(b.fptosi(args[0], ir.VectorType(I32, vector.lanes)), kind)
        return (b.sitofp if isinstance(vector.dtype, types.Integer) else b.fptrunc)(args[0], kind)

    return result(vector, pointer), generate


@intrinsic
def at_most(_: Any, x: Any, y: Any) -> Any:
    """An integer whose bit i says whether `x[i] <= y[i]`."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.zext(b.bitcast(b.fcmp_ordered("<=", *args), ir.IntType(x.lanes)), ir.IntType(64))

    return types.int64(x, x), generate


@intrinsic
def where_less(_: Any, x: Any, y: Any, value: Any) -> Any:
    """`value` where `x` is less than `y`, and infinity elsewhere."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.select(b.fcmp_ordered("<", *args[:2]), args[2], ir.Constant(args[0].type, math.inf))

    return x(x, x, x), generate


@intrinsic
def if_less(_: Any, x: Any, y: Any, value: Any, other: Any) -> Any:
    """`value` where `x` is less than `y`, and `other` elsewhere."""
    return x(x, x, x, x), lambda _, b, __, args: b.select(_compare(b, "<", *args[:2]), *args[2:])


@intrinsic
def bits_of(_: Any, x: Any) -> Any:
    """A vector of float32 as int32, bit for bit."""
    result = _Vector(types.int32, x.lanes)
    return result(x), lambda c, b, _, args: b.bitcast(args[0], c.get_value_type(result))


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""
    return bits(bits), lambda _, b, __, args: b.cttz(args[0], _llvm.FALSE)


@intrinsic
def prefetch(_: Any, pointer: Any, at: Any) -> Any:
    """Asks for the cache line of `pointer[at]`. Harmless at any address."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        _llvm.prefetch(b, b.gep(args[0], [args[1]]), level=2)

    return types.void(pointer, types.intp), generate
