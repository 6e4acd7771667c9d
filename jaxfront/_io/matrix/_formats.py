"""The list of the formats that a matrix may have. A new one is a module in `binary`, and a line here."""

import re
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from jaxfront._core._errors import InputError
from jaxfront._io.files._npy import NPY_MARK
from jaxfront._io.files._stream import suffix_of
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import RowMajor
from jaxfront._io.matrix.binary._ann import open_bin, open_vecs
from jaxfront._io.matrix.binary._npy import open_npy
from jaxfront._io.matrix.binary._safetensors import open_safetensors

Opener = Callable[[BinaryIO, Reading, list[str]], RowMajor]
"""Reads a file's header. It adds to the list a note of anything that it leaves out."""

BINARY: dict[str, Opener] = {
    ".npy": open_npy,
    ".safetensors": open_safetensors,
    ".fvecs": partial(open_vecs, "<f4"),
    ".bvecs": partial(open_vecs, "u1"),
    ".ivecs": partial(open_vecs, "<i4"),
    ".fbin": partial(open_bin, "<f4"),
    ".f16bin": partial(open_bin, "<f2"),
    ".u8bin": partial(open_bin, "u1"),
    ".i8bin": partial(open_bin, "i1"),
    ".ibin": partial(open_bin, "<i4"),
}
"""Any other file is taken for Parquet or text, and `decoded`."""

_NOT_READ = {
    rb"(?s)PK\x03\x04.{26}[^\0]*\.npy": "a .npz archive; unzip it, and give one of its .npy files",
    rb"(?s)PK\x03\x04.{26}[^\0]*data\.pkl|\x80[\x02-\x05]": "a pickle; save it as .npy or safetensors",
    rb"\x89HDF": "HDF5; save it as .npy or, from Python, give an h5py dataset as the data",
}


def binary_opener(name: str, head: bytes) -> Opener | None:
    """The signature of .npy outranks the file's name, and the name outranks the weak one of safetensors."""
    if head.startswith(NPY_MARK):
        return open_npy
    by_content = open_safetensors if head[4:9] == b"\0\0\0\0{" else None
    return BINARY.get(suffix_of(name), by_content)


def refuse_other_arrays(name: str, head: bytes) -> None:
    """Names a format of arrays that nothing here reads."""
    for signature, problem in _NOT_READ.items():
        if re.match(signature, head):
            raise InputError(f"{name} is {problem}.")
