"""Pieces of LLVM IR that several emitters need. Each takes llvmlite's builder as `b`."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from jaxfront._numba._internals import Context, Signature

I32 = ir.IntType(32)
BYTE_POINTER = ir.IntType(8).as_pointer()
FALSE = ir.IntType(1)(0)

Arguments = Sequence[ir.Value]

Lowering = tuple[Signature, Callable[[Context, ir.IRBuilder, Signature, Arguments], ir.Value | None]]
"""What a function under `numba.extending.intrinsic` returns: its signature, and what emits its code."""


def call(b: ir.IRBuilder, name: str, result: ir.Type, args: Arguments) -> ir.Value:
    """Calls the function `name`, and declares it if need be."""
    if name not in b.module.globals:
        ir.Function(b.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return b.call(b.module.globals[name], args)


def float_intrinsic(b: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    """Calls LLVM's intrinsic `name` on float vectors of one type."""
    kind = args[0].type
    return call(b, f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, args)


def pick(b: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """A vector of some `lanes` of two, whose numbers run on from the first into the second."""
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def broadcast(b: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """A vector with `value` in each lane."""
    first = b.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return pick(b, first, first, [0] * lanes)


def concatenate(b: ir.IRBuilder, parts: Arguments) -> ir.Value:
    """Joins a power of two of vectors of one type."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [pick(b, low, high, range(2 * low.type.count)) for low, high in pairs]
    return parts[0]


def prefetch(b: ir.IRBuilder, address: ir.Value, *, level: int = 1, to_write: bool = False) -> None:
    """Asks for the line at `address` to be brought into the data cache of this `level`."""
    locality = I32(4 - level)
    data_cache = I32(1)
    arguments = [b.bitcast(address, BYTE_POINTER), I32(int(to_write)), locality, data_cache]
    call(b, "llvm.prefetch.p0", ir.VoidType(), arguments)
