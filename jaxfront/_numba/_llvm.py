"""Pieces of LLVM IR that several emitters need. Each takes llvmlite's builder as `b`."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I32 = ir.IntType(32)


def call(b: Any, name: str, result: Any, args: Sequence[Any]) -> Any:
    """Calls the function `name`, and declares it if need be."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def float_intrinsic(b: Any, name: str, *args: Any) -> Any:
    """Calls LLVM's intrinsic `name` on float vectors of one type."""
    kind = args[0].type
    return call(b, f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, args)


def pick(b: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """A vector of some `lanes` of two, whose numbers run on from the first into the second."""
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def broadcast(b: Any, value: Any, lanes: int) -> Any:
    first = b.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return pick(b, first, first, [0] * lanes)


def concatenate(b: Any, parts: list[Any]) -> Any:
    """Joins a power of two of vectors of one type."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [pick(b, low, high, range(2 * low.type.count)) for low, high in pairs]
    return parts[0]


def prefetch(b: Any, address: Any, *, level: int = 1, to_write: bool = False) -> None:
    """Asks for the line at `address` to be brought into the data cache of this `level`."""
    locality, data_cache = I32(4 - level), I32(1)
    arguments = [b.bitcast(address, cgutils.voidptr_t), I32(int(to_write)), locality, data_cache]
    call(b, "llvm.prefetch.p0", ir.VoidType(), arguments)
