"""Pointers for Numba kernels, and loads and stores of vectors through them.

Pointers compile faster than arrays, and are indexed with no check for a negative index. A kernel takes arrays
and named tuples of them, and calls `pointers` on each before it hands them to its stages.
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxfront._numba import _llvm
from jaxfront._numba._internals import Context, Signature, alloca_once, array_fields
from jaxfront._numba._llvm import I32, Arguments, Lowering, pick
from jaxfront._numba._simd import VectorType
from jaxfront._numba._target import REGISTER_LANES

_Element = TypeVar("_Element")


class Pointer(Protocol[_Element]):
    """A pointer in a kernel's annotations. Nothing checks its bounds."""

    def __getitem__(self, at: int, /) -> _Element: ...
    def __setitem__(self, at: int, value: _Element, /) -> None: ...


def _pointer_type(kind: types.Type) -> types.Type:
    if isinstance(kind, types.BaseNamedTuple):
        return types.BaseTuple.from_types([_pointer_type(field) for field in kind], kind.instance_class)
    if not isinstance(kind, types.Array):
        return kind
    if kind.layout != "C":
        raise TypeError(f"A kernel needs C-contiguous arrays, but was given {kind}.")
    return types.CPointer(kind.dtype)


def _pointer_value(context: Context, b: ir.IRBuilder, kind: types.Type, value: ir.Value) -> ir.Value:
    if isinstance(kind, types.BaseNamedTuple):
        fields = [
            _pointer_value(context, b, field, b.extract_value(value, i)) for i, field in enumerate(kind)
        ]
        return context.make_tuple(b, _pointer_type(kind), fields)
    return array_fields(context, b, kind, value).data if isinstance(kind, types.Array) else value


@intrinsic
def pointers(_: object, value: types.Type) -> Lowering:
    """An array as a pointer to its first element, or a named tuple with each of its arrays as such a pointer.

    The caller keeps the arrays alive.
    """
    return _pointer_type(value)(value), lambda context, b, _, args: _pointer_value(context, b, value, args[0])


@intrinsic(prefer_literal=True)
def named_rows(
    _: object, names: types.NamedTupleClass, table: types.CPointer, length: types.IntegerLiteral
) -> Lowering:
    """The rows of a `table` [fields, length], as the named tuple `names` of pointers.

    They lie a constant `length` apart, so one register addresses them all.
    """
    count = len(names.instance_class._fields)
    result = types.NamedUniTuple(table, count, names.instance_class)

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        rows = [b.gep(args[1], [I32(row * length.literal_value)]) for row in range(count)]
        return context.make_tuple(b, result, rows)

    return result(names, table, length), generate


@intrinsic
def advance(_: object, pointer: types.CPointer, elements: types.Integer) -> Lowering:
    """`pointer + elements`."""
    return pointer(pointer, types.intp), lambda _, b, __, args: b.gep(args[0], [args[1]])


@intrinsic
def retyped(_: object, pointer: types.CPointer, dtype: types.NumberClass) -> Lowering:
    """`pointer` as a pointer to a NumPy scalar type."""
    result = types.CPointer(dtype.instance_type)
    return result(pointer, dtype), lambda c, b, _, args: b.bitcast(args[0], c.get_value_type(result))


@intrinsic
def prefetch_to_l2(_: object, pointer: types.CPointer, at: types.Integer) -> Lowering:
    """Asks for the cache line of `pointer[at]`. Harmless at any address."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        _llvm.prefetch(b, b.gep(args[0], [args[1]]), level=2)

    return types.void(pointer, types.intp), generate


def _vector_at(b: ir.IRBuilder, pointer: ir.Value, at: ir.Value, kind: ir.VectorType) -> ir.Value:
    return b.bitcast(b.gep(pointer, [at]), kind.as_pointer())


@intrinsic(prefer_literal=True)
def load(_: object, pointer: types.CPointer, at: types.Integer, lanes: types.IntegerLiteral) -> Lowering:
    """`pointer[at : at + lanes]`, for a constant `lanes`."""
    vector = VectorType(pointer.dtype, lanes.literal_value)

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        return b.load(_vector_at(b, args[0], args[1], context.get_value_type(vector)), align=1)

    return vector(pointer, types.intp, lanes), generate


@intrinsic
def store(_: object, pointer: types.CPointer, at: types.Integer, vector: VectorType) -> Lowering | None:
    """`pointer[at : at + lanes] = vector`."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        b.store(args[2], _vector_at(b, args[0], args[1], args[2].type), align=1)

    return (types.void(pointer, types.intp, vector), generate) if pointer.dtype == vector.dtype else None


def _masked_load(b: ir.IRBuilder, source: ir.Value, count: ir.Value, kind: ir.VectorType) -> ir.Value:
    """The first `count` lanes at `source`, and zeros."""
    places = ir.Constant(ir.VectorType(I32, kind.count), list(range(kind.count)))
    mask = b.icmp_signed("<", places, _llvm.broadcast(b, b.trunc(count, I32), kind.count))
    name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
    return _llvm.call(b, name, kind, [source, I32(1), mask, ir.Constant(kind, None)])


def _load_until(pointer: types.CPointer, result: VectorType) -> Lowering:
    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        stored = context.get_value_type(VectorType(pointer.dtype, result.lanes))
        loaded = context.get_value_type(result)
        source = _vector_at(b, args[0], args[1], stored)
        left = b.sub(args[2], args[1])
        values = alloca_once(b, loaded)
        with b.if_else(b.icmp_signed(">=", left, left.type(result.lanes)), likely=True) as (whole, ragged):
            with whole:
                b.store(b.fpext(b.load(source, align=1), loaded), values)
            with ragged:
                b.store(b.fpext(_masked_load(b, source, left, stored), loaded), values)
        return b.load(values)

    return result(pointer, types.intp, types.intp, types.literal(result.lanes)), generate


@intrinsic(prefer_literal=True)
def load_padded(
    _: object, pointer: types.CPointer, at: types.Integer, stop: types.Integer, lanes: types.IntegerLiteral
) -> Lowering:
    """The floats `pointer[at : at + lanes]`, with zeros from `stop` on, where nothing is read."""
    return _load_until(pointer, VectorType(pointer.dtype, lanes.literal_value))


@intrinsic(prefer_literal=True)
def load_float64(
    _: object, pointer: types.CPointer, at: types.Integer, stop: types.Integer, lanes: types.IntegerLiteral
) -> Lowering:
    """`load_padded`, converted to float64."""
    return _load_until(pointer, VectorType(types.float64, lanes.literal_value))


def _shuffle_quads(b: ir.IRBuilder, x: ir.Value, y: ir.Value, pattern: Sequence[int]) -> ir.Value:
    """Shuffles within each 128 bits, where that is quick. In `pattern`, 4 to 7 are of `y`."""
    size = x.type.count
    return pick(b, x, y, [quad + p % 4 + p // 4 * size for quad in range(0, size, 4) for p in pattern])


def _transpose_quads(b: ir.IRBuilder, rows: Arguments) -> list[ir.Value]:
    """Transposes the 4 x 4 values in each 128 bits of four registers."""
    w, x, y, z = rows
    columns = []
    for half in (0, 4, 1, 5), (2, 6, 3, 7):
        upper = _shuffle_quads(b, w, x, half)
        lower = _shuffle_quads(b, y, z, half)
        columns += [_shuffle_quads(b, upper, lower, pairs) for pairs in ((0, 1, 4, 5), (2, 3, 6, 7))]
    return columns


@intrinsic(prefer_literal=True)
def load_columns(
    _: object, table: types.CPointer, at: types.Integer, stride: types.Integer, lanes: types.IntegerLiteral
) -> Lowering:
    """The four columns from `at` on of a `table` [lanes, stride] of 32-bit values."""
    vector = VectorType(table.dtype, lanes.literal_value)

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        four = context.get_value_type(VectorType(table.dtype, 4))
        start = b.gep(args[0], [args[1]])

        def register(first_row: int) -> ir.Value:
            """Four values of every fourth row."""
            rows = range(first_row, first_row + REGISTER_LANES, 4)
            places = [_vector_at(b, start, b.mul(args[2], args[2].type(row)), four) for row in rows]
            return _llvm.concatenate(b, [b.load(place, align=1) for place in places])

        firsts = range(0, vector.lanes, REGISTER_LANES)
        pieces = [_transpose_quads(b, [register(first + row) for row in range(4)]) for first in firsts]
        columns = [_llvm.concatenate(b, parts) for parts in zip(*pieces, strict=True)]
        return context.make_tuple(b, signature.return_type, columns)

    return types.UniTuple(vector, 4)(table, types.intp, types.intp, lanes), generate
