"""Reads a trace's ids from .npy."""

import io
import math
import os

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io.files._npy import read_npy_header
from jaxfront._jobs.replay.trace._raw import read_up_to

_MOST_FIELDS = 8
_FEWEST_RECORDS = 20


def _check_length(nbytes: int, wanted: int, count: int, kind: np.dtype) -> None:
    if nbytes < wanted:
        raise InputError(
            f"its header claims {count:,} ids and it holds {nbytes // kind.itemsize:,}; save it again."
        )


def read_npy(stream: io.BufferedReader, most: int) -> tuple[np.ndarray, str]:
    """Returns the first `most` ids, row by row, and the format's name."""
    shape, is_fortran, kind = read_npy_header(stream, "this")
    if kind.kind not in "iu" or min(shape, default=0) < 0:
        raise InputError(
            f"this .npy file holds {kind}{list(shape)}, and ids are integers; save them as int64, without "
            "passing them through a float, or as text."
        )
    count = math.prod(shape)
    is_table = sum(length > 1 for length in shape) > 1
    is_by_column = is_fortran and is_table
    if is_by_column and count > most:
        raise InputError(
            "only the start of this .npy file can be read, and it is stored column by column; "
            "save it with np.ascontiguousarray."
        )
    wanted = min(count, most) * kind.itemsize
    if stream.seekable():
        _check_length(os.fstat(stream.fileno()).st_size - stream.tell(), wanted, count, kind)
    data = read_up_to(stream, wanted)
    _check_length(len(data), wanted, count, kind)
    if count <= most and stream.read(1):
        raise InputError(
            "it holds more than its header claims, as after several np.save calls; save one joined array."
        )
    ids = data.view(kind)
    if is_by_column:
        ids = ids.reshape(shape, order="F").ravel()
    if is_table and 1 < shape[-1] <= _MOST_FIELDS:
        _refuse_records(ids, shape[-1])
    return ids, f".npy, {kind.name}"


def _refuse_records(ids: np.ndarray, width: int) -> None:
    """A narrow array may be of batches or of records. A time or a size gives records away."""
    rows = ids[: len(ids) // width * width].reshape(-1, width)
    are_sorted = (rows[1:] >= rows[:-1]).all(axis=0)
    if len(rows) >= _FEWEST_RECORDS and are_sorted.any() and not are_sorted.all():
        raise InputError(
            f"column {are_sorted.argmax() + 1} of this array never falls, so its rows look like records and "
            "not like batches of ids; save the ids' column alone or, if all are ids, the array's ravel()."
        )
