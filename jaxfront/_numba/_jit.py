"""How every CPU kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba

from jaxfront._numba._kernel_cache import KernelCache


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles `function` on first use, free of the GIL, and caches the machine code on disk."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    # A local function may hold values that its source does not show.
    if "<" not in function.__qualname__:
        dispatcher._cache = KernelCache(function)
    return dispatcher
