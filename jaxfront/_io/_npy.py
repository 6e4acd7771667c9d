"""The header of a .npy file."""

import tokenize
from typing import BinaryIO

import numpy as np

from jaxfront._core._errors import InputError

NPY_MARK = np.lib.format.MAGIC_PREFIX


def read_npy_header(file: BinaryIO, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Returns the shape, whether the values are stored column by column, and their type."""
    try:
        is_old = np.lib.format.read_magic(file) == (1, 0)
        return (np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0)(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise InputError(
            f"{name} is not a .npy file, or its header is cut short or damaged; write it with numpy.save."
        ) from None
