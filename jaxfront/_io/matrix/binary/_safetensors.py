"""A tensor of a safetensors file.

The library reads and checks the header. The rows are read as every other format's are: the library's slices
keep what they touch resident, and have no float8 in NumPy.
"""

import math
import re
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import listed
from jaxfront._io.files._data_file import DataFile
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import RowMajor, check_matrix

_DTYPES: dict[str, DTypeLike] = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
# What compressed-tensors, DeepSeek, MLX, GPTQ and bitsandbytes store beside `layer.weight`.
_SCALES = ("weight_scale", "weight_scale_inv", "scales", "SCB", "weight.absmax")


class _Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    offset: int


def open_safetensors(file: BinaryIO, reading: Reading, notes: list[str]) -> RowMajor:
    reading.refuse_all_but("select", what=f"{file.name} is a safetensors file")
    data = DataFile(file, file.name)
    tensors = _read_header(file)
    name = _choose(file.name, tensors, reading, notes)
    tensor = tensors[name]
    label = f"The tensor {name!r} in {file.name}"
    if tensor.dtype not in _DTYPES:
        raise InputError(f"{label} has dtype {tensor.dtype!r}; give one of {', '.join(_DTYPES)}.")
    dtype = np.dtype(_DTYPES[tensor.dtype])
    check_matrix(label, tensor.shape, dtype)
    layer = name[: name.rfind(".") + 1]
    scales = [layer + ending for ending in _SCALES if layer + ending in tensors]
    if reading.strict and scales and name.endswith("weight") and (dtype.itemsize == 1 or dtype.kind in "iu"):
        raise InputError(
            f"{label} is quantized, and its values mean nothing without {scales[0]!r}; give the "
            f"unquantized model, or take the stored values with {spell('strict', False)}."
        )
    return RowMajor(data, tensor.offset, tensor.shape, dtype)


def _read_header(file: BinaryIO) -> dict[str, _Tensor]:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    offset = 8 + int.from_bytes(file.read(8), "little")
    try:
        with safe_open(f"/dev/fd/{file.fileno()}", "numpy") as header:  # An unpacked copy has no other name.
            # The library has checked that they follow each other without a gap.
            for name in header.offset_keys():
                entry = header.get_slice(name)
                tensors[name] = tensor = _Tensor(entry.get_dtype(), entry.get_shape(), offset)
                bits = re.search(r"\d+", tensor.dtype)
                offset += math.prod(tensor.shape) * (int(bits[0]) if bits else 8) // 8
    except (SafetensorError, OSError, MemoryError) as error:
        raise InputError(
            f"{file.name} is truncated or damaged, or is no safetensors file ({str(error)[:100]!r}). "
            "Copy or write it again."
        ) from None
    return tensors


def _choose(file_name: str, tensors: dict[str, _Tensor], reading: Reading, notes: list[str]) -> str:
    matrices = [name for name, tensor in tensors.items() if len(tensor.shape) == 2]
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
    matrices.sort(key=lambda name: -tensors[name].shape[0])  # A model's embeddings are among the tallest.
    choices = listed([f"{name!r} {tensors[name].shape}" for name in matrices])
    raise InputError(f"{file_name} {problem}; set {spell('select')} to one of these: {choices}.")
