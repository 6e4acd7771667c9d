"""A software prefetch for Numba kernels, whose time on scattered rows is otherwise spent on cache misses."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxfront._numba import _llvm


@intrinsic
def prefetch(_: Any, array: Any, element: Any) -> Any:
    """Starts loading element number `element` of a contiguous array. Any number is safe."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        values = context.make_array(array)(context, b, args[0])
        first = b.bitcast(b.gep(values.data, [args[1]]), cgutils.voidptr_t)
        _llvm.prefetch(b, first)
        if isinstance(array.dtype, types.Record):  # It may straddle two cache lines.
            _llvm.prefetch(b, b.gep(first, [b.sub(values.itemsize, values.itemsize.type(1))]))
        return context.get_dummy_value()

    return types.void(array, types.int64), generate
