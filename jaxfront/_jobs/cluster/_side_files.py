"""Reads the small files that go with the data, weights or centroids, which have few flags of their own."""

import contextlib
import dataclasses
import os
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._io.files._stream import suffix_of
from jaxfront._io.matrix._files import load_npy, open_stored
from jaxfront._io.matrix._options import Reading, SharedReading
from jaxfront._io.matrix._rows import StoredMatrix
from jaxfront._run._progress import say
from jaxfront._run.options._flags import as_flag


class SideFile(NamedTuple):
    """A file that is read whole. Unless it is a .npy file, `matrix` describes it, and is closed."""

    array: np.ndarray
    matrix: StoredMatrix | None
    reading: Reading


def say_notes(path: str, notes: list[str]) -> None:
    for note in notes:
        say(f"{os.path.basename(path)}: {note}")


def read_whole(path: str, flag: str, reading: Reading) -> SideFile:
    def as_own_flag(option: str, value: object) -> str:
        return as_flag("weights_select" if (flag, option) == ("--weights", "select") else option, value)

    def with_remedy(message: str) -> str:
        remedy = f"--select is for --data, so save the right columns of {flag} alone, or give --nostrict."
        return f"{message} {remedy}" if "--select" in message else message

    notes: list[str] = []
    try:
        if suffix_of(path) == ".npy" and os.path.isfile(path) and reading.select is None:
            return SideFile(load_npy(path), None, reading)
        with spelling(as_own_flag), open_stored(path, reading, notes) as matrix:
            array = matrix[:]
    except InputError as error:
        raise InputError(f"{flag}: {with_remedy(str(error))}") from None
    say_notes(path, [note.partition("; --select")[0] for note in notes])
    return SideFile(array, matrix, reading)


def read_side_file(
    path: str, flag: str, of_data: Reading, select: str | None = None, rows: int | None = None
) -> SideFile:
    """The flags that describe text count for this file only if it cannot be read without them.

    With `rows`, it should be one column of that length, which leaves no doubt about its last row.
    """
    own = SharedReading(select, footer=None if rows is None else 0, strict=of_data.strict)
    shared = dataclasses.replace(of_data, select=select)
    with contextlib.suppress(InputError):
        if os.path.isfile(path) or os.path.isdir(path) or "*" in path:  # A pipe can be read only once.
            found = read_whole(path, flag, own)
            if rows is None or found.array.shape in ((rows,), (rows, 1)):
                return found
    return read_whole(path, flag, shared)
