"""The formats of the nearest-neighbour benchmarks: TEXMEX's .fvecs and big-ann's .fbin, and their kin.

They have no signature, so only a file's name tells its format and its type.
"""

import re
import struct
from typing import BinaryIO

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io.files._data_file import DataFile
from jaxfront._io.files._stream import suffix_of
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import RowMajor

CROPPED = re.compile(r"\.crop_nb_(\d+)\Z")
"""Ends the name of a file that holds only the first rows of one of big-ann's."""


def open_bin(dtype: str, file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    """The numbers of rows and of columns as uint32, and then the rows."""
    reading.refuse_all_but(what=f"{file.name} is a {suffix_of(file.name)} file")
    data = DataFile(file, file.name)
    rows, columns = _unpack(file, "<II")
    if cropped := CROPPED.search(file.name):  # Its header may still be that of the whole file.
        rows = min(rows, int(cropped[1]))
    matrix = RowMajor(data, file.tell(), (rows, columns), np.dtype(dtype))
    matrix.require_whole_file()
    return matrix


def open_vecs(dtype: str, file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    """No header, but each row starts with its length, as an int32."""
    suffix = suffix_of(file.name)
    reading.refuse_all_but(what=f"{file.name} is a {suffix} file")
    data = DataFile(file, file.name)
    (columns,) = _unpack(file, "<i")
    row_nbytes = _Vecs.prefix_nbytes + max(columns, 0) * np.dtype(dtype).itemsize
    rows, rest = divmod(data.nbytes, row_nbytes)
    if rest or columns < 1:
        raise InputError(
            f"{file.name} is truncated, or is not a {suffix} file: its {data.nbytes:,} bytes are no whole "
            f"number of rows of the {columns:,} values that its first row claims. Copy or write it again."
        )
    return _Vecs(data, 0, (rows, columns), np.dtype(dtype))


class _Vecs(RowMajor):
    prefix_nbytes = 4

    def _check_prefixes(self, prefixes: np.ndarray, first_row: int) -> None:
        lengths = prefixes.view("<i4")[:, 0]
        if (wrong := np.flatnonzero(lengths != self.shape[1])).size:
            raise InputError(
                f"In {self._file.name}, row {first_row + wrong[0]} claims {lengths[wrong[0]]:,} values, and "
                f"row 0 has {self.shape[1]:,}: the file is damaged or in another format. Write it again."
            )


def _unpack(file: BinaryIO, layout: str) -> tuple[int, ...]:
    try:
        return struct.unpack(layout, file.read(struct.calcsize(layout)))
    except struct.error:
        raise InputError(
            f"{file.name} is empty or truncated: it ends in its header. Copy or write it again."
        ) from None
