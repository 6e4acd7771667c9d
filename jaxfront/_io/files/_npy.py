"""The header of a .npy file."""

import tokenize
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError

NPY_MARK = np.lib.format.MAGIC_PREFIX


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_by_column: bool
    dtype: np.dtype


def read_npy_header(file: BinaryIO, name: str) -> NpyHeader:
    """Leaves `file` at the first value. An error calls the file `name`."""
    try:
        is_old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        return NpyHeader(*read(file))
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise InputError(
            f"{name} is not a .npy file, or its header is cut short or damaged; write it with numpy.save."
        ) from None
