"""The user's matrix as rows of a working type."""

import numpy as np

from jaxfront._errors import InputError
from jaxfront.io._matrix import Matrix
from jaxfront.kmeans._space import working_dtype


class Source:
    """Reads a matrix as float32, or as float64 if float32 would round."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        name = getattr(matrix, "name", None)
        self.name = name if isinstance(name, str) and name else "data"
        self.rows, self.columns = map(int, matrix.shape)
        self.dtype = working_dtype(matrix.dtype)
        self.row_nbytes = self.columns * self.dtype.itemsize
        self.may_round = _may_round(np.dtype(matrix.dtype))

    def in_memory(self) -> np.ndarray | None:
        """The matrix, if its slices are rows as they stand. A memory map's still have to be fetched."""
        array = self.matrix
        if not isinstance(array, np.ndarray) or isinstance(array, np.memmap) or array.dtype != self.dtype:
            return None
        return read_only(np.asarray(array)) if array.flags.c_contiguous and array.flags.aligned else None

    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fills `out` with the rows from `start` on."""
        if hasattr(self.matrix, "read_into") and not self.may_round:
            self.matrix.read_into(start, out)
            return
        stop = start + len(out)
        rows = np.asarray(self.matrix[start:stop])
        if rows.shape != out.shape or not np.can_cast(rows.dtype, self.dtype):
            raise InputError(
                f"data[{start}:{stop}] is {rows.shape} {rows.dtype}, not {out.shape} {self.matrix.dtype}; "
                "make the slices of data agree with its shape and dtype."
            )
        if _may_round(rows.dtype) and (inexact := ((rows > 2**53) | (rows < -(2**53))).any(1)).any():
            raise InputError(
                f"In {self.name}, row {start + inexact.argmax()} has an integer beyond 2**53, which "
                "float64 would round; subtract an offset or convert it to floats."
            )
        out[:] = rows


def _may_round(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written. Numba would compile each kernel again for one that can."""
    view = array.view()
    view.flags.writeable = False
    return view
