"""How every CPU kernel is compiled."""

import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba
from numba import types
from numba.extending import intrinsic

from jaxfront._numba._internals import NO_REFERENCE_COUNTS, compile_inline, set_cache
from jaxfront._numba._kernel_cache import KernelCache
from jaxfront._numba._llvm import Lowering

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def kernel(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Compiles `function` on first use, free of the GIL, and caches the machine code on disk."""
    return _cached(function)


def lean_kernel(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A `kernel` that counts no references, so it can neither allocate an array nor return one.

    A count is an atomic that threads share. Without it, a tuple of arrays is free to pass and to unpack.
    """
    return _cached(function, **NO_REFERENCE_COUNTS)


def inline(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A stage of a kernel. It counts no references, and takes all its arguments by position.

    Python cannot call it. LLVM simplifies it, but optimises and assembles it only as a part of its kernel, so
    cutting a kernel into stages costs no time in running and little in compiling.
    """

    def lower(_: object, *arguments: types.Type) -> Lowering:
        return compile_inline(function, arguments)

    own = inspect.signature(function)
    context = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    vars(lower)["__signature__"] = own.replace(parameters=[context, *own.parameters.values()])
    lower.__name__ = function.__name__
    return intrinsic(lower)


def _cached(function: Callable[_Arguments, _Result], **options: bool) -> Callable[_Arguments, _Result]:
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    # A local function may hold values that its source does not show.
    if "<" not in function.__qualname__:
        set_cache(compiled, KernelCache(function))
    return compiled
