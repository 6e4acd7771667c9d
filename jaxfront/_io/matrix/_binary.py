"""The headers of the binary formats, whose rows are read where they lie."""

import contextlib
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from jaxfront._errors import InputError
from jaxfront._io._npy import NPY_MARK, read_npy_header
from jaxfront._io._scratch import seekable
from jaxfront._io._stream import codec_of, open_stream, suffix_of
from jaxfront._io.matrix._rows import ColumnMajor, DataFile, Reading, RowMajor, check_matrix
from jaxfront._io.tabular._columns import listed

Opener = Callable[[BinaryIO, Reading, list[str]], RowMajor]

_VECS = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}
_BIN = {".fbin": "<f4", ".f16bin": "<f2", ".u8bin": "u1", ".i8bin": "i1", ".ibin": "<i4"}
_TENSOR_DTYPES: dict[str, Any] = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
_LONGEST_TENSOR_HEADER_NBYTES = 100_000_000  # The format's own limit.


@contextlib.contextmanager
def open_binary(path: str) -> Iterator[tuple[BinaryIO, Opener | None]]:
    """Gives a regular file and its reader, if it has one here. A compressed file that has is unpacked."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO = stack.enter_context(open(path, "rb"))
        start = os.pread(file.fileno(), 16, 0)
        # A count of rows may look like the mark of a compression.
        if codec_of(start) and not path.lower().endswith(tuple(OPENERS)):
            with open_stream(path) as (stream, _):
                if _opener(path, start := stream.peek()):
                    file = stack.enter_context(seekable(stream, path))
        yield file, _opener(path, start)


def _opener(name: str, start: bytes) -> Opener | None:
    """Only the name tells formats that have no signature."""
    if start.startswith(NPY_MARK):
        return _open_npy
    by_content = _open_safetensors if start[4:9] == b"\0\0\0\0{" else None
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
    shape, by_column, dtype = _read_npy_header(file, notes)
    data = DataFile(file, file.name)
    return _whole(data, (ColumnMajor if by_column else RowMajor)(data, file.tell(), shape, dtype))


def load_npy(path: str, notes: list[str]) -> np.ndarray:
    """A whole array of any shape. Unlike `numpy.load`, it checks the header's claim first."""
    with open_binary(path) as (file, _):
        shape, by_column, dtype = _read_npy_header(file, notes)
        data = DataFile(file, path)
        count = math.prod(shape) if min(shape, default=0) >= 0 else -1
        values = _whole(data, RowMajor(data, file.tell(), (count, 1), dtype))[:]
    return values.reshape(shape, order="F" if by_column else "C")


def _read_npy_header(file: BinaryIO, notes: list[str]) -> tuple[tuple[int, ...], bool, np.dtype]:
    shape, by_column, dtype = read_npy_header(file, file.name)
    if dtype == np.dtype("V2"):
        dtype = np.dtype(ml_dtypes.bfloat16)
        notes.append("Read the two-byte values of no type as bfloat16, which numpy.save stores that way.")
    return shape, by_column, dtype


def _open_bin(file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    """The numbers of rows and of columns as uint32, and then the rows."""
    suffix = suffix_of(file.name)
    reading.refuse_all_but(what=f"{file.name} is a {suffix} file")
    data = DataFile(file, file.name)
    return _whole(data, RowMajor(data, 8, _unpack(file, "<II"), np.dtype(_BIN[suffix])))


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


def _open_safetensors(file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    """The length of a JSON header as uint64, the header, and then the tensors' bytes."""
    reading.refuse_all_but("select", what=f"{file.name} is a safetensors file")
    data = DataFile(file, file.name)
    tensors = _read_tensor_header(file, data.nbytes)
    name = _choose_tensor(file.name, tensors, reading, notes)
    tensor, label = tensors[name], f"The tensor {name!r} in {file.name}"
    if tensor["dtype"] not in _TENSOR_DTYPES:
        raise InputError(f"{label} has dtype {tensor['dtype']!r}; give one of {', '.join(_TENSOR_DTYPES)}.")
    shape, dtype, (begin, end) = (
        tensor["shape"],
        np.dtype(_TENSOR_DTYPES[tensor["dtype"]]),
        tensor["data_offsets"],
    )
    check_matrix(label, shape, dtype)
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise InputError(
            f"{label} claims {shape[0]:,} x {shape[1]:,} {dtype.name} values, and has {end - begin:,} bytes: "
            "the header is damaged. Copy or write the file again."
        )
    return RowMajor(data, file.tell() + begin, shape, dtype)


def _read_tensor_header(file: BinaryIO, file_nbytes: int) -> dict[str, Any]:
    damaged = InputError(
        f"{file.name} is not a safetensors file, or its header is truncated or damaged. Write it again."
    )
    (nbytes,) = _unpack(file, "<Q")
    if nbytes > min(file_nbytes - 8, _LONGEST_TENSOR_HEADER_NBYTES):
        raise damaged
    try:
        header = json.loads(file.read(nbytes))
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(header, dict):
        raise damaged
    header.pop("__metadata__", None)
    if not all(map(_describes_tensor, header.values())):
        raise damaged
    needed = 8 + nbytes + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
    if needed > file_nbytes:
        raise InputError(
            f"{file.name} is truncated: it has {file_nbytes:,} bytes, and its header promises {needed:,}. "
            "Copy or write it again."
        )
    return header


def _describes_tensor(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": [*shape], "data_offsets": [begin, end]}:
            return all(type(number) is int and number >= 0 for number in (*shape, begin, end))
    return False


def _choose_tensor(file_name: str, tensors: dict[str, Any], reading: Reading, notes: list[str]) -> str:
    # The tallest come first, since a model's embeddings are among them.
    matrices = sorted(
        (name for name in tensors if len(tensors[name]["shape"]) == 2), key=lambda n: -tensors[n]["shape"][0]
    )
    if not matrices:
        raise InputError(f"{file_name} has no tensor of shape [rows, columns]; give a file that has one.")
    if reading.select is None and len(matrices) == 1:
        if len(tensors) > 1:
            notes.append(f"Took {matrices[0]!r}, the only tensor of shape [rows, columns].")
        return matrices[0]
    wanted = [] if reading.select is None else reading.selected(list(tensors))
    if len(wanted) == 1 and wanted[0] in tensors:
        return wanted[0]
    problem = f"has no tensor {reading.select!r}" if wanted else "has several matrices"
    choices = listed([f"{name!r} {tensors[name]['shape']}" for name in matrices])
    raise InputError(f"{file_name} {problem}; set --select to one of these: {choices}.")


OPENERS: dict[str, Opener] = {
    ".npy": _open_npy,
    ".safetensors": _open_safetensors,
    **dict.fromkeys(_VECS, _open_vecs),
    **dict.fromkeys(_BIN, _open_bin),
}
