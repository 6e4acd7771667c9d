"""Rows of numbers at known places in files. `pread`, unlike a memory map, leaves nothing resident."""

import abc
import bisect
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._spelling import spell

PIECE_NBYTES = 1 << 20
"""Rows that need converting pass through a buffer of this size, which stays in the CPU's cache."""
_LONGEST_READ_NBYTES = 1 << 30
_FOR_TABLES = ("delimiter", "encoding", "header", "decimal", "footer")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a file. The fields are `open_matrix`'s keywords, and flags of the command."""

    select: str | Sequence[str] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    decimal: str | None = None
    footer: int | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        if self.footer is not None and (type(self.footer) is not int or self.footer < 0):
            raise InputError(f"{spell('footer', self.footer)} is no number of rows; give 0 or more.")

    def selected(self, names: Sequence[str]) -> list[str]:
        """The parts of `select`. One of `names` is not split at its commas."""
        if isinstance(self.select, str):
            return [self.select] if self.select in names else self.select.split(",")
        if not isinstance(self.select, Sequence) or not self.select:
            raise InputError(
                f"The value of {spell('select')} is {self.select!r}; give a name or a list of names."
            )
        return [str(part) for part in self.select]

    def refuse_all_but(self, *used: str, what: str) -> None:
        """Refuses the options that mean nothing for `what`."""
        for name in ("select", *_FOR_TABLES):
            if getattr(self, name) is not None and name not in used:
                raise InputError(f"{what}, so {spell(name)} means nothing; leave it out.")


class SharedReading(Reading):
    """Options that are given for several files at once, of which only some need be text."""

    def refuse_all_but(self, *used: str, what: str) -> None:
        super().refuse_all_but(*used, *_FOR_TABLES, what=what)


def real_dtype(name: str, dtype: Any) -> np.dtype:
    """`dtype` as NumPy's, if it holds real numbers that float64 can stand for."""
    with contextlib.suppress(TypeError):
        if np.can_cast(np.dtype(dtype), np.float64):
            return np.dtype(dtype)
    raise InputError(f"{name} has dtype {dtype}; give NumPy floats or integers of at most 64 bits.")


def check_matrix(name: str, shape: Sequence[int], dtype: Any) -> None:
    """Refuses all but a matrix of real numbers with at least one column."""
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 1:
        raise InputError(f"{name} has shape {tuple(shape)}; give [rows, columns], with a column or more.")
    real_dtype(name, dtype)


class DataFile:
    """A file that any thread may read, and that must not change meanwhile.

    Once `file` is closed, each read opens it again, so that a folder may have more shards than a process
    may have open files.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._path = os.path.abspath(name)
        self._stamp = _stamp(file)
        self.name = name
        self.nbytes = self._stamp[0]

    def read_into(self, offset: int, out: np.ndarray) -> None:
        """Fills the C-contiguous `out` with the bytes from `offset` on."""
        rest = out.reshape(-1).view(np.uint8).data
        try:
            with (
                open(self._path, "rb", 0) if self._file.closed else contextlib.nullcontext(self._file) as file
            ):
                while rest and (nbytes := os.preadv(file.fileno(), [rest[:_LONGEST_READ_NBYTES]], offset)):
                    rest, offset = rest[nbytes:], offset + nbytes
                stamp = _stamp(file)
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}. Check the file.") from error
        if rest or stamp != self._stamp:
            change = "truncated" if stamp[0] < self.nbytes else "changed"
            raise InputError(f"{self.name} was {change} while it was being read. Start again.")


def _stamp(file: Any) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class StoredMatrix(abc.ABC):
    """A matrix in files. Several threads may read it at once."""

    shape: tuple[int, int]
    dtype: np.dtype
    name: str  # The path that the user gave, for errors about rows.
    paths: Sequence[str] = ()  # Its shards.
    column_names: Sequence[str] | None = None
    key_names: Sequence[str] = ()  # The columns of its files that are no dimensions.

    @abc.abstractmethod
    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fills `out` with the rows from `start` on, converted to its dtype. They must exist."""

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise InputError(f"A stored matrix cannot be indexed with {rows!r}; give [start:stop].")
        start, stop, _ = rows.indices(self.shape[0])
        count, columns = max(stop - start, 0), self.shape[1]
        require_memory(
            count * columns * self.dtype.itemsize, f"{count * columns:,} values", "give fewer rows"
        )
        out = np.empty((count, columns), self.dtype)
        self.read_into(start, out)
        return out


class RowMajor(StoredMatrix):
    """Rows one after another from `offset`, each after `prefix_nbytes` that are no part of it."""

    prefix_nbytes = 0

    def __init__(self, file: DataFile, offset: int, shape: Sequence[int], dtype: np.dtype) -> None:
        check_matrix(file.name, shape, dtype)
        self.shape, self.dtype = (shape[0], shape[1]), dtype
        self._file, self._offset = file, offset
        self._stride = self.prefix_nbytes + shape[1] * dtype.itemsize
        self.end = offset + shape[0] * self._stride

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
        self.column_names, self.key_names = first.column_names, first.key_names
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
            start, out = start + count, out[count:]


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
