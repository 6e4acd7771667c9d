"""Published dense peaks of accelerators."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfront._errors import InputError

_TYPES = ("float64", "float32", "tf32", "float16", "bfloat16", "fp8", "int8", "fp4")
_ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "tensorfloat32": "tf32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
    "float4_e2m1fn": "fp4",
}
_REMEDY = (
    "give the dense FLOP/s from the vendor's datasheet in its place, or measure one: divide 2 * n**3 by the "
    "seconds that a product of two large n x n matrices takes"
)


class _Device(NamedTuple):
    kinds: str  # Exact `device_kind` strings, separated by semicolons.
    sparse_factor: int  # The gain from 2:4 sparsity in tensor-core types.
    teraflops: tuple[float, ...]  # Dense, per JAX device, in the order of _TYPES.


# 0 marks a figure that does not exist or that no public table confirms. float64 is the tensor-core rate where
# there is one, since a matrix product reaches it. GeForce float16 and fp8 rates accumulate in float32.
_DEVICES = (
    _Device("Tesla V100-SXM2-16GB;Tesla V100-SXM2-32GB", 1, (7.8, 15.7, 0, 125, 0, 0, 0, 0)),
    _Device("Tesla V100-PCIE-16GB;Tesla V100-PCIE-32GB", 1, (7, 14, 0, 112, 0, 0, 0, 0)),
    _Device("Tesla V100S-PCIE-32GB", 1, (8.2, 16.4, 0, 130, 0, 0, 0, 0)),
    _Device("Tesla T4", 1, (0, 8.1, 0, 65, 0, 0, 130, 0)),
    _Device("NVIDIA A10", 2, (0, 31.2, 62.5, 125, 125, 0, 250, 0)),
    _Device("NVIDIA A100-SXM4-40GB;A100-SXM4-40GB", 2, (19.5, 19.5, 156, 312, 312, 0, 624, 0)),
    _Device("NVIDIA A100-SXM4-80GB", 2, (19.5, 19.5, 156, 312, 312, 0, 624, 0)),
    _Device("NVIDIA A100-PCIE-40GB;NVIDIA A100 80GB PCIe", 2, (19.5, 19.5, 156, 312, 312, 0, 624, 0)),
    _Device("NVIDIA L4", 2, (0, 30.3, 60, 121, 121, 242, 242, 0)),
    _Device("NVIDIA L40", 2, (0, 90.5, 90.5, 181, 181, 0, 362, 0)),
    _Device("NVIDIA L40S", 2, (0, 91.6, 183, 362, 362, 733, 733, 0)),
    _Device("NVIDIA GeForce RTX 3090", 2, (0, 35.6, 35.6, 71, 71, 0, 284, 0)),
    _Device("NVIDIA GeForce RTX 4090", 2, (0, 82.6, 82.6, 165.2, 165.2, 330.3, 660.6, 0)),
    _Device("NVIDIA GeForce RTX 5090", 2, (0, 104.8, 0, 209.5, 209.5, 0, 838, 1676)),
    _Device("NVIDIA H100 80GB HBM3", 2, (67, 67, 494.5, 989.5, 989.5, 1979, 1979, 0)),
    _Device("NVIDIA H100 PCIe", 2, (51, 51.2, 378, 756, 756, 1513, 1513, 0)),
    _Device("NVIDIA H100 NVL", 2, (0, 60, 417.5, 835.5, 835.5, 0, 1670.5, 0)),
    _Device("NVIDIA H200", 2, (67, 67, 494.5, 989.5, 989.5, 1979, 1979, 0)),
    _Device("NVIDIA H200 NVL", 2, (0, 60, 0, 0, 0, 0, 0, 0)),
    _Device("NVIDIA GH200 480GB;NVIDIA GH200 120GB", 2, (0, 67, 494.5, 989.5, 989.5, 1979, 1979, 0)),
    _Device("NVIDIA GH200 96GB HBM3;NVIDIA GH200 144G HBM3e", 2, (0, 67, 494.5, 989.5, 989.5, 1979, 1979, 0)),
    _Device("NVIDIA H20", 0, (1, 44, 74, 148, 148, 0, 296, 0)),
    _Device("NVIDIA B200", 2, (0, 0, 1125, 2250, 2250, 4500, 4500, 9000)),
    _Device("NVIDIA GB200", 2, (40, 80, 1250, 2500, 2500, 5000, 5000, 10000)),
    _Device("AMD Instinct MI300X", 0, (0, 163.4, 653.7, 1307.4, 1307.4, 0, 0, 0)),
    _Device("TPU v4", 1, (0, 0, 0, 0, 275, 0, 275, 0)),
    _Device("TPU v5 lite;TPU v5e", 1, (0, 0, 0, 0, 197, 0, 394, 0)),
    _Device("TPU v5;TPU v5p", 1, (0, 0, 0, 0, 459, 0, 918, 0)),
    _Device("TPU v6 lite;TPU v6e", 1, (0, 0, 0, 0, 918, 918, 1836, 0)),
    _Device("TPU7x;TPU7", 1, (0, 0, 0, 0, 1153.5, 2307, 0, 0)),  # Half a chip is one device.
)
_BY_KIND = {kind: device for device in _DEVICES for kind in device.kinds.split(";")}


def peak_flops(device_kind: str, dtype: jax.typing.DTypeLike, sparse: bool = False) -> float:
    """Returns the published peak of one device, in FLOP/s.

    Args:
        device_kind: exactly as `jax.devices()[0].device_kind` gives it.
        dtype: the type of the products' inputs, or its name. "tf32" is a type of its own.
        sparse: the peak with 2:4 structured sparsity. Where the hardware has none, it is the dense peak.

    Raises:
        InputError: if no peak is known for this device and type. None is ever guessed.

    >>> peak_flops("NVIDIA H200", "bfloat16")
    989500000000000.0
    """
    name = type_name(dtype)
    if not isinstance(device_kind, str):
        raise InputError(f"device_kind is {device_kind!r}; give text, such as jax.devices()[0].device_kind.")
    if sparse not in (True, False):
        raise InputError(f"sparse is {sparse!r}; give True or False.")
    if device_kind not in _BY_KIND:
        similar = [kind for kind in _BY_KIND if device_kind.lower() in kind.lower()]
        hint = f" (names must match exactly, as in {', '.join(map(repr, similar[:3]))})" if similar else ""
        raise InputError(f"No peak is known for the device {device_kind!r}{hint}; {_REMEDY}.")
    peaks = dense_peaks(device_kind)
    if name not in peaks:
        raise InputError(f"No {name} peak is known for {device_kind!r}, only {', '.join(peaks)}; {_REMEDY}.")
    factor = _BY_KIND[device_kind].sparse_factor if sparse and name not in ("float64", "float32") else 1
    if not factor:
        raise InputError(f"No sparse peak is known for {device_kind!r}; use sparse=False and scale that.")
    return peaks[name] * factor


def dense_peaks(device_kind: str) -> dict[str, float]:
    """FLOP/s by type name; empty for an unknown device."""
    if device_kind not in _BY_KIND:
        return {}
    cells = zip(_TYPES, _BY_KIND[device_kind].teraflops, strict=True)
    return {name: teraflops * 1e12 for name, teraflops in cells if teraflops}


def type_name(dtype: jax.typing.DTypeLike) -> str:
    """The name under which the table files `dtype`."""
    try:
        # NumPy would read None as float64.
        name = str(dtype) if isinstance(dtype, str | None) else jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    name = _ALIASES.get(name, name)
    if name not in _TYPES:
        raise InputError(f"No peak is known for the type {name!r}, only for {', '.join(_TYPES)}; {_REMEDY}.")
    return name
