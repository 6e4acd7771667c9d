"""How every CPU kernel is compiled."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba

from jaxfront._numba._internals import NO_REFERENCE_COUNTS, set_cache
from jaxfront._numba._kernel_cache import KernelCache

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Each of these saves time in compiling.
_LEAN = {**NO_REFERENCE_COUNTS, "no_cfunc_wrapper": True}


def kernel(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Compiles `function` on first use, free of the GIL, and caches the machine code on disk."""
    return _cached(function, no_cfunc_wrapper=True)


def lean_kernel(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A `kernel` that counts no references, so it can neither allocate an array nor return one.

    A count is an atomic that threads share. Without it, a tuple of arrays is free to pass and to unpack.
    """
    return _cached(function, **_LEAN)


def inline(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A stage of a kernel, compiled into its callers. It counts no references, and Python cannot call it."""
    compiled: Callable[_Arguments, _Result]
    compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True, **_LEAN)(function)
    return compiled


def _cached(function: Callable[_Arguments, _Result], **options: bool) -> Callable[_Arguments, _Result]:
    compiled: Callable[_Arguments, _Result] = numba.njit(nogil=True, error_model="numpy", **options)(function)
    # A local function may hold values that its source does not show.
    if "<" not in function.__qualname__:
        set_cache(compiled, KernelCache(function))
    return compiled
