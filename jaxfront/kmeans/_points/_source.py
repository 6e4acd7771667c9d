"""The user's matrix as rows of a working type."""

import contextlib
import threading

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io.matrix._in_memory import dense
from jaxfront._io.matrix._open import Matrix
from jaxfront.kmeans._points._rows import working_dtype


class Source:
    """Reads a matrix as float32, or as float64 if float32 would round. Any thread may read.

    Attributes:
        name: What messages call it.
        dtype: The working type.
        may_round: Whether it holds 64-bit integers, which must be checked before they become floats.
    """

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self._slicing = threading.Lock()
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
        # The user's object need not be safe for threads, and may reuse the buffer that it returns.
        with contextlib.nullcontext() if isinstance(self.matrix, np.ndarray) else self._slicing:
            rows = _slice(self.matrix, start, start + len(out))
            self._check_slice(rows, start, out)
            out[:] = rows

    def _check_slice(self, rows: np.ndarray, start: int, out: np.ndarray) -> None:
        stop = start + len(out)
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


def _slice(matrix: Matrix, start: int, stop: int) -> np.ndarray:
    """A sharded array is read shard by shard, since slicing it whole takes all its devices and processes."""
    if not isinstance(matrix, jax.Array) or len(matrix.sharding.device_set) == 1:
        return dense("data", matrix[start:stop], start)
    rows = np.empty((stop - start, matrix.shape[1]), matrix.dtype)
    blocks = {}  # By their corners, so that replicas count once.
    for shard in matrix.addressable_shards:
        top, bottom, _ = shard.index[0].indices(matrix.shape[0])
        left, right, _ = shard.index[1].indices(matrix.shape[1])
        blocks[top, bottom, left, right] = shard.data
    filled = 0
    for (top, bottom, left, right), block in blocks.items():
        first, last = max(top, start), min(bottom, stop)
        if first < last:
            rows[first - start : last - start, left:right] = block[first - top : last - top]
            filled += (last - first) * (right - left)
    if filled < rows.size:
        raise InputError(
            f"Rows {start} to {stop - 1} of data are this process's to read, but not all are on its devices; "
            "shard data by rows over the same mesh, or give every process the same path."
        )
    return rows


def _may_round(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written. Numba would compile each kernel again for one that can."""
    view = array.view()
    view.flags.writeable = False
    return view
