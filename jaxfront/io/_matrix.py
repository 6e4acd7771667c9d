"""Matrices that are read a range of rows at a time."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from jaxfront._errors import InputError


class Matrix(Protocol):
    """Anything with a shape, a dtype and `[start:stop]`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


MatrixLike = Matrix | str | os.PathLike[str]


class NpyFile:
    """A 2-D `.npy` file, read with `pread`: unlike a memory map, that leaves nothing resident."""

    def __init__(self, file: Any) -> None:
        self._file = file
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            self.shape, self._by_column, self.dtype = read_header(file)
        except ValueError as error:
            raise InputError(
                f"{file.name} is not a .npy file, or its header is damaged; write it with numpy.save."
            ) from error
        _check(file.name, self)
        self._offset = file.tell()
        if (
            os.fstat(file.fileno()).st_size
            < self._offset + self.shape[0] * self.shape[1] * self.dtype.itemsize
        ):
            raise self._truncated()

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        n, columns = self.shape
        start, stop, _ = rows.indices(n)
        if not self._by_column:
            return self._fill(np.empty((stop - start, columns), self.dtype), start * columns)
        transposed = np.empty((columns, stop - start), self.dtype)
        for j, column in enumerate(transposed):
            self._fill(column, j * n + start)
        return transposed.T

    def _fill(self, out: np.ndarray, first_element: int) -> np.ndarray:
        rest = out.reshape(-1).view(np.uint8).data
        at = self._offset + first_element * self.dtype.itemsize
        while rest.nbytes:
            nbytes = os.preadv(self._file.fileno(), [rest[: 2**30]], at)
            if not nbytes:
                raise self._truncated()
            rest, at = rest[nbytes:], at + nbytes
        return out

    def _truncated(self) -> InputError:
        return InputError(
            f"{self._file.name} is truncated: it has {os.fstat(self._file.fileno()).st_size:,} bytes, "
            f"too few for the {self.shape} {self.dtype} values that its header promises. Write it again."
        )


@contextlib.contextmanager
def open_matrix(data: MatrixLike) -> Iterator[Matrix]:
    """`data` as a matrix of real numbers with at least one column. A path is opened, and closed after."""
    if not isinstance(data, str | os.PathLike):
        if not all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")):
            raise InputError(
                f"data is a {type(data).__name__}; give a .npy path, or an array or anything else with "
                "shape, dtype and row slicing."
            )
        _check("data", data)
        yield data
        return
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(os.fspath(data), "rb"))
        except OSError as error:
            raise InputError(
                f"Cannot read {data}: {error.strerror}. Give the path of a .npy file."
            ) from error
        yield NpyFile(file)


def real_dtype(name: str, dtype: Any) -> np.dtype:
    """`dtype` as NumPy's, if it holds real numbers that float64 can stand for."""
    with contextlib.suppress(TypeError):
        if np.can_cast(np.dtype(dtype), np.float64):
            return np.dtype(dtype)
    raise InputError(f"{name} has dtype {dtype}; give NumPy floats or integers of at most 64 bits.")


def _check(name: str, matrix: Matrix) -> None:
    if len(matrix.shape) != 2 or matrix.shape[0] < 0 or matrix.shape[1] < 1:
        raise InputError(
            f"{name} has shape {tuple(matrix.shape)}; give [rows, columns], with a column or more."
        )
    real_dtype(name, matrix.dtype)
