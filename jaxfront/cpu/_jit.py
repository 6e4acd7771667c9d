"""How every CPU kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles `function` on first use, free of the GIL, and caches the machine code on disk.

    Numba notices only edits to a kernel's own file. After editing a function that kernels in other
    files call, run `make clean`.
    """
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(**options)(function)
