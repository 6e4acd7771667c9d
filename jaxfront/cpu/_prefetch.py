"""A software prefetch for Numba kernels, whose time on scattered rows is otherwise spent on cache misses."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _prefetcher(both_ends: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, word = context.make_array(signature.args[0])(context, builder, arguments[0]), ir.IntType(32)
        first = builder.bitcast(builder.gep(array.data, [arguments[1]]), cgutils.voidptr_t)
        last = builder.gep(first, [builder.sub(array.itemsize, array.itemsize.type(1))])
        declaration = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, declaration, "llvm.prefetch.p0")
        for_reading, all_levels, data_cache = word(0), word(3), word(1)
        for address in (first, last) if both_ends else (first,):
            builder.call(function, [address, for_reading, all_levels, data_cache])
        return context.get_dummy_value()

    return generate


@intrinsic
def prefetch(typing_context: Any, array: Any, element: Any) -> Any:
    """Starts loading element number `element` of a contiguous array. Any number is safe."""
    # A structure may straddle two cache lines.
    return types.void(array, types.int64), _prefetcher(both_ends=isinstance(array.dtype, types.Record))
