"""The data as a stream of chunks."""

from collections.abc import Iterator

import numpy as np

from jaxfront._errors import InputError, whole_number
from jaxfront.io._matrix import Matrix
from jaxfront.kmeans._space import working_dtype

_CHUNK_NBYTES = 32 << 20


class Chunks:
    """Reads a matrix as read-only, C-contiguous chunks of float32, or float64 if float32 would round."""

    def __init__(self, matrix: Matrix, chunk_rows: int | None) -> None:
        self._matrix = matrix
        self.rows, self.columns = map(int, matrix.shape)
        self.dtype = working_dtype(matrix.dtype)
        if chunk_rows is None:
            chunk_rows = max(1, _CHUNK_NBYTES // (self.columns * self.dtype.itemsize))
        self.chunk_rows = whole_number("chunk_rows", chunk_rows, minimum=1)

    def __iter__(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, self.rows, self.chunk_rows):
            span = slice(start, min(start + self.chunk_rows, self.rows))
            yield span, self.read(span)

    def read(self, span: slice) -> np.ndarray:
        """The rows in `span`."""
        chunk = np.asarray(self._matrix[span])
        shape = (span.stop - span.start, self.columns)
        if chunk.shape != shape or not np.can_cast(chunk.dtype, self.dtype):
            raise InputError(
                f"data[{span.start}:{span.stop}] is {chunk.shape} {chunk.dtype}, not {shape} "
                f"{self._matrix.dtype}; make the slices of data agree with its shape and dtype."
            )
        if chunk.dtype.kind in "iu" and chunk.itemsize == 8:
            inexact = ((chunk > 2**53) | (chunk < -(2**53))).any(1)
            if inexact.any():
                raise InputError(
                    f"In data, row {span.start + inexact.argmax()} has an integer beyond 2**53, which "
                    "float64 would round; subtract an offset or convert it to floats."
                )
        return read_only(np.require(chunk, self.dtype, ["C", "A"]))

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The rows with the given numbers, in their order, reading only chunks that hold some."""
        taken = np.empty((len(rows), self.columns), self.dtype)
        order = np.argsort(rows)
        for group in np.split(order, np.flatnonzero(np.diff(rows[order] // self.chunk_rows)) + 1):
            first, last = int(rows[group[0]]), int(rows[group[-1]])
            taken[group] = self.read(slice(first, last + 1))[rows[group] - first]
        return read_only(taken)


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written. Numba would compile each kernel again for one that can."""
    view = array.view()
    view.flags.writeable = False
    return view
