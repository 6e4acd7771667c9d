"""What a matrix is, and those whose rows lie at known places in files. Every format ends as one of these."""

import abc
import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._io.files._data_file import DataFile

PIECE_NBYTES = 1 << 20
"""Rows that need converting pass through a buffer of this size, which stays in the CPU's cache."""


class Matrix(Protocol):
    """Anything with a shape, a dtype and `[start:stop]`, such as an array or an h5py dataset."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and of columns."""

    @property
    def dtype(self) -> np.dtype:
        """The type of the values, which are real numbers."""

    def __getitem__(self, rows: slice, /) -> ArrayLike: ...


def real_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """`dtype` as NumPy's, if it holds real numbers that float64 can stand for."""
    with contextlib.suppress(TypeError):
        if np.can_cast(np.dtype(dtype), np.float64):
            return np.dtype(dtype)
    raise InputError(f"{name} has dtype {dtype}; give NumPy floats or integers of at most 64 bits.")


def check_matrix(name: str, shape: Sequence[int], dtype: DTypeLike) -> None:
    """Refuses all but a matrix of real numbers with at least one column."""
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 1:
        raise InputError(f"{name} has shape {tuple(shape)}; give [rows, columns], with a column or more.")
    real_dtype(name, dtype)


class StoredMatrix(abc.ABC):
    """A matrix in files. Several threads may read it at once.

    Attributes:
        name: The path that the user gave, for errors about rows.
        paths: Its shards.
        column_names: The names of its dimensions, if its files have any.
        key_names: The columns of its files that are no dimensions.
    """

    shape: tuple[int, int]
    dtype: np.dtype
    name: str
    paths: Sequence[str] = ()
    column_names: Sequence[str] | None = None
    key_names: Sequence[str] = ()

    @abc.abstractmethod
    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fills `out` with the rows from `start` on, converted to its dtype. They must exist."""

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise InputError(f"A stored matrix cannot be indexed with {rows!r}; give [start:stop].")
        start, stop, _ = rows.indices(self.shape[0])
        shape = (max(stop - start, 0), self.shape[1])
        values = shape[0] * shape[1]
        require_memory(values * self.dtype.itemsize, f"{values:,} values", "give fewer rows")
        out = np.empty(shape, self.dtype)
        self.read_into(start, out)
        return out


class RowMajor(StoredMatrix):
    """Rows one after another from `offset`, each after `prefix_nbytes` that are no part of it."""

    prefix_nbytes = 0

    def __init__(self, file: DataFile, offset: int, shape: Sequence[int], dtype: np.dtype) -> None:
        check_matrix(file.name, shape, dtype)
        self.shape = (shape[0], shape[1])
        self.dtype = dtype
        self._file = file
        self._offset = offset
        self._stride = self.prefix_nbytes + shape[1] * dtype.itemsize

    def require_whole_file(self) -> None:
        """Refuses a file that does not end where the matrix does."""
        name = self._file.name
        nbytes = self._file.nbytes
        end = self._offset + self.shape[0] * self._stride
        values = (
            f"the {self.shape[0]:,} x {self.shape[1]:,} {self.dtype.name} values that its header promises"
        )
        if nbytes < end:
            raise InputError(
                f"{name} is truncated: it has {nbytes:,} bytes, and needs {end:,} for {values}. "
                "Copy or write it again."
            )
        if nbytes > end:
            raise InputError(
                f"{name} has {nbytes - end:,} bytes after {values}, so it holds more than one array or is in "
                "another format. Write it again."
            )

    def read_into(self, start: int, out: np.ndarray) -> None:
        if out.dtype == self.dtype and out.flags.c_contiguous and not self.prefix_nbytes:
            self._file.read_into(self._offset + start * self._stride, out)
            return
        step = max(1, PIECE_NBYTES // self._stride)
        buffer = np.empty((min(step, len(out)), self._stride), np.uint8)
        for done in range(0, len(out), step):
            records = buffer[: len(out) - done]
            self._file.read_into(self._offset + (start + done) * self._stride, records)
            self._check_prefixes(records[:, : self.prefix_nbytes], start + done)
            _convert(records[:, self.prefix_nbytes :].view(self.dtype), out[done : done + step])

    def _check_prefixes(self, prefixes: np.ndarray, first_row: int) -> None:
        """For formats whose rows have a prefix."""


def _convert(values: np.ndarray, out: np.ndarray) -> None:
    if values.dtype == np.float16 and out.dtype == np.float32:
        # NumPy converts these one at a time. Instead, move each one's sign, exponent and fraction to their
        # places in a float32, and make up for the exponents' biases. Infinity and NaN become 2**16 or more.
        bits = out.view(np.int32)
        bits[:] = values.view(np.int16)
        bits <<= 13
        bits &= ~(0b111 << 28)
        out *= 2.0 ** (127 - 15)
        if max(out.max(), -out.min()) < 2**16:
            return
    out[:] = values


class ColumnMajor(RowMajor):
    """Columns one after another, as in Fortran."""

    def read_into(self, start: int, out: np.ndarray) -> None:
        rows, columns = self.shape
        step = max(1, 16 * PIECE_NBYTES // self._stride)  # Larger, since each column costs a system call.
        buffer = np.empty((columns, min(step, len(out))), self.dtype)
        for done in range(0, len(out), step):
            transposed = buffer[:, : len(out) - done]
            for j, column in enumerate(transposed):
                self._file.read_into(self._offset + (j * rows + start + done) * self.dtype.itemsize, column)
            out[done : done + step] = transposed.T


class Stacked(StoredMatrix):
    """Named shards, one beneath another."""

    def __init__(self, shards: dict[str, StoredMatrix]) -> None:
        (first_name, first), *others = shards.items()
        for name, shard in others:
            if shard.shape[1] != first.shape[1]:
                raise InputError(
                    f"{name} has {shard.shape[1]} columns, and {first_name} has {first.shape[1]}; "
                    "give shards of one matrix, picked with a pattern such as 'part-*.npy'."
                )
        self._shards = list(shards.values())
        self.column_names = first.column_names
        self.key_names = first.key_names
        self._starts = [0, *itertools.accumulate(shard.shape[0] for shard in self._shards)]
        self.shape = (self._starts[-1], first.shape[1])
        self.dtype = common_dtype([shard.dtype for shard in self._shards])

    def read_into(self, start: int, out: np.ndarray) -> None:
        for shard, row, part in self._parts(start, out):
            if shard.dtype == self.dtype:
                shard.read_into(row, part)
            else:
                part[:] = widened(shard[row : row + len(part)], self.dtype, "A shard")

    def _parts(self, start: int, out: np.ndarray) -> Iterator[tuple[StoredMatrix, int, np.ndarray]]:
        while len(out):
            index = bisect.bisect_right(self._starts, start) - 1
            count = self._starts[index + 1] - start
            yield self._shards[index], start - self._starts[index], out[:count]
            start += count
            out = out[count:]


def common_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    """The dtype that all have, or else the narrower of float32 and float64 that holds them all."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.dtype(np.float32 if all(np.can_cast(dtype, np.float32) for dtype in dtypes) else np.float64)


def widened(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """`values` in the `common_dtype`, which holds all but the largest 64-bit integers."""
    if values.dtype != dtype and values.dtype.kind in "iu" and values.itemsize == 8:
        inexact = values[(values > 2**53) | (values < -(2**53))]
        if len(inexact):
            raise InputError(
                f"{name} has the integer {inexact[0]}, which float64 would round; subtract an offset or "
                "convert it to floats."
            )
    return values.astype(dtype, copy=False)
