"""The headers of the binary formats, whose rows are read where they lie."""

import contextlib
import math
import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO

import ml_dtypes
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io._npy import NPY_MARK, read_npy_header
from jaxfront._io._scratch import seekable
from jaxfront._io._stream import codec_of, open_stream, suffix_of
from jaxfront._io.matrix._rows import ColumnMajor, DataFile, Reading, RowMajor
from jaxfront._io.matrix._safetensors import open_safetensors

Opener = Callable[[BinaryIO, Reading, list[str]], RowMajor]

_VECS = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}
_BIN = {".fbin": "<f4", ".f16bin": "<f2", ".u8bin": "u1", ".i8bin": "i1", ".ibin": "<i4"}
_CROPPED = re.compile(r"\.crop_nb_(\d+)\Z")  # The first rows of a file of the big-ann benchmarks.


@contextlib.contextmanager
def open_binary(path: str) -> Iterator[tuple[BinaryIO, Opener | None]]:
    """Gives a regular file and its reader, if it has one here. A compressed file that has is unpacked."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO = stack.enter_context(open(path, "rb"))
        start = os.pread(file.fileno(), 16, 0)
        # A count of rows may look like the mark of a compression.
        if codec_of(start) and not _CROPPED.sub("", path.lower()).endswith(tuple(OPENERS)):
            with open_stream(path) as (stream, _):
                if _opener(path, start := stream.peek()):
                    file = stack.enter_context(seekable(stream, path))
        yield file, _opener(path, start)


def _opener(name: str, start: bytes) -> Opener | None:
    """Only the name tells formats that have no signature."""
    if start.startswith(NPY_MARK):
        return _open_npy
    by_content = open_safetensors if start[4:9] == b"\0\0\0\0{" else None
    return OPENERS.get(suffix_of(name), by_content)


def _whole(file: DataFile, matrix: RowMajor) -> RowMajor:
    """Refuses a file that does not end where its matrix does."""
    values = (
        f"the {matrix.shape[0]:,} x {matrix.shape[1]:,} {matrix.dtype.name} values that its header promises"
    )
    if file.nbytes < matrix.end:
        raise InputError(
            f"{file.name} is truncated: it has {file.nbytes:,} bytes, and needs {matrix.end:,} for {values}. "
            "Copy or write it again."
        )
    if file.nbytes > matrix.end:
        raise InputError(
            f"{file.name} has {file.nbytes - matrix.end:,} bytes after {values}, so it holds more than one "
            "array or is in another format. Write it again."
        )
    return matrix


def _unpack(file: BinaryIO, layout: str) -> tuple[int, ...]:
    start = file.read(struct.calcsize(layout))
    if len(start) < struct.calcsize(layout):
        raise InputError(f"{file.name} is empty or truncated: it ends in its header. Copy or write it again.")
    return struct.unpack(layout, start)


def _open_npy(file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    reading.refuse_all_but(what=f"{file.name} is a .npy file")
    shape, by_column, dtype = _read_npy_header(file)
    data = DataFile(file, file.name)
    return _whole(data, (ColumnMajor if by_column else RowMajor)(data, file.tell(), shape, dtype))


def load_npy(path: str) -> np.ndarray:
    """A whole array of any shape. Unlike `numpy.load`, it checks the header's claim first."""
    with open_binary(path) as (file, _):
        shape, by_column, dtype = _read_npy_header(file)
        data = DataFile(file, path)
        count = math.prod(shape) if min(shape, default=0) >= 0 else -1
        values = _whole(data, RowMajor(data, file.tell(), (count, 1), dtype))[:]
    return values.reshape(shape, order="F" if by_column else "C")


def _read_npy_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    shape, by_column, dtype = read_npy_header(file, file.name)
    if dtype == np.dtype("V2"):  # How numpy.save stores bfloat16, and no other type of number.
        dtype = np.dtype(ml_dtypes.bfloat16)
    return shape, by_column, dtype


def _open_bin(file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    """The numbers of rows and of columns as uint32, and then the rows."""
    suffix = suffix_of(file.name)
    reading.refuse_all_but(what=f"{file.name} is a {suffix} file")
    data = DataFile(file, file.name)
    rows, columns = _unpack(file, "<II")
    if cropped := _CROPPED.search(file.name):  # Its header may still be that of the whole file.
        rows = min(rows, int(cropped[1]))
    return _whole(data, RowMajor(data, 8, (rows, columns), np.dtype(_BIN[suffix])))


class _Vecs(RowMajor):
    """Each row starts with its length, as an int32."""

    prefix_nbytes = 4

    def _check_prefixes(self, prefixes: np.ndarray, first_row: int) -> None:
        lengths = prefixes.view("<i4")[:, 0]
        if (wrong := np.flatnonzero(lengths != self.shape[1])).size:
            raise InputError(
                f"In {self._file.name}, row {first_row + wrong[0]} claims {lengths[wrong[0]]:,} values, and "
                f"row 0 has {self.shape[1]:,}: the file is damaged or in another format. Write it again."
            )


def _open_vecs(file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    suffix = suffix_of(file.name)
    reading.refuse_all_but(what=f"{file.name} is a {suffix} file")
    data, dtype, (columns,) = DataFile(file, file.name), np.dtype(_VECS[suffix]), _unpack(file, "<i")
    rows, rest = divmod(data.nbytes, _Vecs.prefix_nbytes + max(columns, 0) * dtype.itemsize)
    if rest or columns < 1:
        raise InputError(
            f"{file.name} is truncated, or is not a {suffix} file: its {data.nbytes:,} bytes are no whole "
            f"number of rows of the {columns:,} values that its first row claims. Copy or write it again."
        )
    return _Vecs(data, 0, (rows, columns), dtype)


OPENERS: dict[str, Opener] = {
    ".npy": _open_npy,
    ".safetensors": open_safetensors,
    **dict.fromkeys(_VECS, _open_vecs),
    **dict.fromkeys(_BIN, _open_bin),
}
