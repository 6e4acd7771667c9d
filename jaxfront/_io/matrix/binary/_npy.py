"""NumPy's .npy files, in C or Fortran order, of any real type or bfloat16."""

import math
from typing import BinaryIO

import ml_dtypes
import numpy as np

from jaxfront._io.files._data_file import DataFile
from jaxfront._io.files._npy import NpyHeader, read_npy_header
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import ColumnMajor, RowMajor


def open_npy(file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    reading.refuse_all_but(what=f"{file.name} is a .npy file")
    header = _read_header(file)
    layout = ColumnMajor if header.is_by_column else RowMajor
    matrix = layout(DataFile(file, file.name), file.tell(), header.shape, header.dtype)
    matrix.require_whole_file()
    return matrix


def read_array(file: BinaryIO) -> np.ndarray:
    """A whole array of any shape. Unlike `numpy.load`, it checks the header's claim first."""
    header = _read_header(file)
    count = math.prod(header.shape) if min(header.shape, default=0) >= 0 else -1
    column = RowMajor(DataFile(file, file.name), file.tell(), (count, 1), header.dtype)
    column.require_whole_file()
    return column[:].reshape(header.shape, order="F" if header.is_by_column else "C")


def _read_header(file: BinaryIO) -> NpyHeader:
    header = read_npy_header(file, file.name)
    if header.dtype == np.dtype("V2"):  # How numpy.save stores bfloat16, and no other type of number.
        return header._replace(dtype=np.dtype(ml_dtypes.bfloat16))
    return header
