"""A software prefetch for Numba kernels, whose time on scattered rows is otherwise spent on cache misses."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxfront._numba import _llvm
from jaxfront._numba._internals import Context, Signature, array_fields
from jaxfront._numba._llvm import Arguments, Lowering


@intrinsic
def prefetch(_: object, array: types.Array, element: types.Integer) -> Lowering:
    """Starts loading element number `element` of a contiguous array. Any number is safe."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> None:
        fields = array_fields(context, b, array, args[0])
        first = b.bitcast(b.gep(fields.data, [args[1]]), _llvm.BYTE_POINTER)
        _llvm.prefetch(b, first)
        if isinstance(array.dtype, types.Record):  # It may straddle two cache lines.
            _llvm.prefetch(b, b.gep(first, [b.sub(fields.itemsize, fields.itemsize.type(1))]))

    return types.void(array, types.int64), generate
