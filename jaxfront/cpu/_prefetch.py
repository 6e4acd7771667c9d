"""A software prefetch for Numba kernels, whose time on scattered rows is otherwise spent on cache misses."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def prefetch(typing_context: Any, array: Any, element: Any) -> Any:
    """Starts loading element number `element` of a contiguous array. Any number is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        word = ir.IntType(32)
        declaration = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, declaration, "llvm.prefetch.p0")
        for_reading, all_levels, data_cache = word(0), word(3), word(1)
        builder.call(function, [address, for_reading, all_levels, data_cache])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate
