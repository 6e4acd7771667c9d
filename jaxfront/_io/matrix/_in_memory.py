"""Arrays that `np.asarray` would misread: sparse ones, and masked ones."""

import numpy as np
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError
from jaxfront._io.matrix._rows import Matrix, check_matrix


def in_memory_matrix(data: Matrix) -> Matrix:
    """The user's object, once it is known to be a matrix, with dense slices."""
    if hasattr(data, "columns") and not hasattr(data, "dtype"):
        raise InputError(
            f"data is a {type(data).__name__}, which may hold ids or labels beside the vectors; give "
            "np.asarray(data[columns]), with the names of the columns to cluster."
        )
    has_rows = hasattr(data, "__getitem__") or hasattr(data, "tocsr")
    if not (has_rows and hasattr(data, "shape") and hasattr(data, "dtype")):
        raise InputError(
            f"data is a {type(data).__name__}; give a path, or an array or anything else with "
            "shape, dtype and row slicing."
        )
    check_matrix("data", data.shape, data.dtype)
    if hasattr(data, "tocsr"):
        return _SparseRows(data.tocsr())  # The other formats slice slowly, or not at all.
    return dense("data", data) if isinstance(data, np.ma.MaskedArray) else data


class _SparseRows:
    """A compressed sparse row matrix, whose slices are dense."""

    def __init__(self, matrix: Matrix) -> None:
        self.shape = matrix.shape
        self.dtype = matrix.dtype
        self._matrix = matrix

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        return dense("data", self._matrix[rows])


def dense(name: str, values: ArrayLike, first_row: int = 0) -> np.ndarray:
    """`values` as a plain NumPy array. What lies under a mask is no data, so a masked entry is refused."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row = np.atleast_1d(values.mask).argmax() // max(1, int(np.prod(values.shape[1:])))
        raise InputError(
            f"In {name}, row {first_row + row} has a masked value; drop such rows, or fill them with "
            "np.ma.filled."
        )
    return np.asarray(values.todense() if hasattr(values, "todense") else values)
