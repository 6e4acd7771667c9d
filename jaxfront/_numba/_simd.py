"""Vectors of a fixed number of lanes for Numba kernels. `_pointers` loads and stores them.

Explicit vectors fix the order of every sum, which automatic vectorisation leaves to the compiler. LLVM
splits a vector into as many registers as it needs, so all of this compiles for any CPU.

A number that stands beside a vector, as in `x * 2.0` or `minimum(x, 0.0)`, is converted to the vector's type
and put in every lane.
"""

import operator
from collections.abc import Callable
from typing import Protocol

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

from jaxfront._numba import _llvm
from jaxfront._numba._internals import Context, Signature
from jaxfront._numba._llvm import I32, Arguments, Lowering, pick

_Combine = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]


class Vector(Protocol):
    """A vector in a kernel's annotations. Only floats have `/`, and only integers `&` and `|`."""

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...
    def __and__(self, other: "Vector | int") -> "Vector": ...
    def __or__(self, other: "Vector | int") -> "Vector": ...


class VectorType(types.Type):
    """The Numba type of `lanes` values of `dtype`."""

    def __init__(self, dtype: types.Number, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: models.DataModel, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


@lower_cast(types.Number, VectorType)
def _broadcast(
    context: Context, b: ir.IRBuilder, number: types.Number, vector: VectorType, value: ir.Value
) -> ir.Value:
    return _llvm.broadcast(b, context.cast(b, value, number, vector.dtype), vector.lanes)


def common_vector(*operands: types.Type) -> VectorType | None:
    """The type of the vectors among `operands`, if they all have one and the rest are numbers."""
    others = {operand for operand in operands if not isinstance(operand, types.Number)}
    vector = others.pop() if len(others) == 1 else None
    return vector if isinstance(vector, VectorType) else None


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        vector = signature.return_type
        x, y = (context.cast(b, arg, kind, vector) for arg, kind in zip(args, signature.args, strict=True))
        prefix = "f" if isinstance(vector.dtype, types.Float) else ""
        return getattr(b, prefix + instruction)(x, y)

    type_callable(function)(lambda _: lambda x, y: common_vector(x, y))
    for operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *operands)(generate)


_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")
_define_operator(operator.truediv, "div")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")


def _compare(b: ir.IRBuilder, sign: str, x: ir.Value, y: ir.Value) -> ir.Value:
    element = x.type.element if isinstance(x.type, ir.VectorType) else x.type
    return (b.icmp_signed if isinstance(element, ir.IntType) else b.fcmp_ordered)(sign, x, y)


def _lesser(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(_compare(b, "<", x, y), x, y)


def _greater(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(_compare(b, ">", x, y), x, y)


@intrinsic
def minimum(_: object, x: types.Type, y: types.Type) -> Lowering:
    """`x if x < y else y`, of vectors or numbers, in the type of `x`. It compiles faster than `min`."""
    return x(x, x), lambda _, b, __, args: _lesser(b, *args)


@intrinsic
def maximum(_: object, x: types.Type, y: types.Type) -> Lowering:
    """`x if x > y else y`, of vectors or numbers, in the type of `x`."""
    return x(x, x), lambda _, b, __, args: _greater(b, *args)


@intrinsic
def if_less(_: object, x: types.Type, y: types.Type, value: types.Type, other: types.Type) -> Lowering | None:
    """`value` where `x` is less than `y`, and `other` elsewhere."""
    if not (vector := common_vector(x, y, value, other)):
        return None
    return vector(*[vector] * 4), lambda _, b, __, args: b.select(_compare(b, "<", *args[:2]), *args[2:])


@intrinsic
def at_most(_: object, x: VectorType, y: types.Type) -> Lowering:
    """An integer whose bit i says whether `x[i] <= y[i]`."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        return b.zext(b.bitcast(b.fcmp_ordered("<=", *args), ir.IntType(x.lanes)), ir.IntType(64))

    return types.int64(x, x), generate


@intrinsic
def lowest_bit(_: object, bits: types.Integer) -> Lowering:
    """The position of the lowest set bit."""
    return bits(bits), lambda _, b, __, args: b.cttz(args[0], _llvm.FALSE)


def _unary(name: str) -> Callable[[Vector], Vector]:
    return intrinsic(lambda _, x: (x(x), lambda _, b, __, args: _llvm.float_intrinsic(b, name, *args)))


absolute = _unary("fabs")
rint = _unary("rint")
sqrt = _unary("sqrt")
trunc = _unary("trunc")


def fold(b: ir.IRBuilder, combine: _Combine, value: ir.Value, lanes: int) -> ir.Value:
    """Emits code that combines the two halves of a vector until `lanes` are left."""
    while (half := value.type.count // 2) >= lanes:
        value = combine(b, pick(b, value, value, range(half)), pick(b, value, value, range(half, 2 * half)))
    return value


def _reduction(combine: _Combine) -> Callable[[Vector], float]:
    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        return b.extract_element(fold(b, combine, args[0], 1), I32(0))

    return intrinsic(lambda _, x: (x.dtype(x), generate))


reduce_min = _reduction(_lesser)
reduce_max = _reduction(_greater)
reduce_sum = _reduction(ir.IRBuilder.fadd)


@intrinsic(prefer_literal=True)
def splat(_: object, value: types.Number, lanes: types.IntegerLiteral) -> Lowering:
    """`value` in each of a constant number of lanes."""
    vector = VectorType(types.unliteral(value), lanes.literal_value)
    return vector(vector, lanes), lambda _, b, __, args: args[0]


@intrinsic
def convert(_: object, vector: VectorType, dtype: types.NumberClass) -> Lowering:
    """`vector` in a NumPy scalar type: a float to any type, or int32 to a float.

    Integers go through int32, since before AVX-512 there is no vector conversion to int64.
    """
    result = VectorType(dtype.instance_type, vector.lanes)
    widens = result.dtype.bitwidth > 32

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        kind = context.get_value_type(result)
        if isinstance(vector.dtype, types.Integer):
            return b.sitofp(args[0], kind)
        if isinstance(result.dtype, types.Float):
            return (b.fpext if widens else b.fptrunc)(args[0], kind)
        return (b.sext if widens else b.trunc)(b.fptosi(args[0], ir.VectorType(I32, vector.lanes)), kind)

    return result(vector, dtype), generate


@intrinsic
def bits_of(_: object, x: VectorType) -> Lowering:
    """A vector of float32 as int32, bit for bit."""
    result = VectorType(types.int32, x.lanes)
    return result(x), lambda context, b, _, args: b.bitcast(args[0], context.get_value_type(result))


@intrinsic
def no_unrolling(_: object) -> Lowering:
    """Keeps LLVM from unrolling the caller's loops, which slows both compiling and short loops."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        b.function.attributes.add("optsize")

    return types.void(), generate
