"""Published dense peaks of accelerators, and the types in which they run products."""

import dataclasses
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxfront._core._errors import InputError
from jaxfront.cost._mfu._devices import BY_KIND, TYPES

_ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "tensorfloat32": "tf32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float8_e4m3fn": "fp8",
    "float8_e4m3fnuz": "fp8",
    "float8_e5m2": "fp8",
    "float8_e5m2fnuz": "fp8",
    "float4_e2m1fn": "fp4",
    "uint8": "int8",
}
_REMEDY = (
    "give the dense FLOP/s from the vendor's datasheet (available_flops= in Python, --peak_flops to a "
    "command), or measure a peak on the device with jaxfront.cost.measure_peak()"
)
# A stray product, such as a one-hot lookup in int32, should not deny a whole model its peak.
NEGLIGIBLE_SHARE = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceSpec:
    """The published figures of one JAX device.

    Attributes:
        flops: dense FLOP/s by the name of the type.
        memory_bytes_per_second: the bandwidth of the device's own memory.
        memory_nbytes: its nominal size. The driver and JAX's allocator leave a program less.
    """

    kind: str
    flops: Mapping[str, float] = dataclasses.field(hash=False)
    memory_bytes_per_second: float
    memory_nbytes: int


def device_spec(device_kind: str) -> DeviceSpec:
    """Returns the published figures of the device whose `device_kind` is exactly this.

    >>> device_spec("NVIDIA H200").memory_bytes_per_second
    4800000000000.0
    """
    if not isinstance(device_kind, str):
        raise InputError(f"device_kind is {device_kind!r}; give text, such as jax.devices()[0].device_kind.")
    if device_kind not in BY_KIND:
        similar = _similar_kinds(device_kind)
        hint = f" (names must match exactly, as in {', '.join(map(repr, similar[:5]))})" if similar else ""
        raise InputError(f"No peak is known for the device {device_kind!r}{hint}; {_REMEDY}.")
    row = BY_KIND[device_kind]
    return DeviceSpec(
        kind=device_kind,
        flops=dense_peaks(device_kind),
        memory_bytes_per_second=row.gigabytes_per_second * 1e9,
        memory_nbytes=row.gibibytes * 2**30,
    )


def _similar_kinds(name: str) -> list[str]:
    """The known names that hold the first word of `name` with a digit in it, or else all of `name`."""
    model = re.search(r"[a-z]*\d[a-z\d]*", name.lower())
    return [kind for kind in BY_KIND if (model[0] if model else name.lower()) in kind.lower()]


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
    if sparse not in (True, False):
        raise InputError(f"sparse is {sparse!r}; give True or False.")
    peaks = device_spec(device_kind).flops
    if name not in peaks:
        raise InputError(f"No {name} peak is known for {device_kind!r}, only {', '.join(peaks)}; {_REMEDY}.")
    factor = BY_KIND[device_kind].sparse_factor if sparse and name not in ("float64", "float32") else 1
    if not factor:
        raise InputError(f"No sparse peak is known for {device_kind!r}; {_REMEDY}.")
    return peaks[name] * factor


def scaled_peak(device_kind: str, dtype: jax.typing.DTypeLike, sparse_factor: float) -> float:
    """The dense peak, times `sparse_factor` if the device has structured sparsity for this type."""
    dense = peak_flops(device_kind, dtype)
    has_sparsity = sparse_factor > 1 and peak_flops(device_kind, dtype, sparse=True) > dense
    return dense * sparse_factor if has_sparsity else dense


def mixed_peak(device_kind: str, flops_by_type: Mapping[str, float], sparse_factor: float = 1) -> float:
    """The FLOP/s of one device that runs this mix of products, each at the `scaled_peak` of its type.

    `flops_by_type` is a field of a `FlopCount`, and must hold some FLOPs.
    """
    peaks, total = device_spec(device_kind).flops, sum(flops_by_type.values())
    running = [(running_type(device_kind, name), flops) for name, flops in flops_by_type.items()]
    if sum(flops for name, flops in running if name not in peaks) <= NEGLIGIBLE_SHARE * total:
        running = [(name, flops) for name, flops in running if name in peaks]
    return total / sum(flops / scaled_peak(device_kind, name, sparse_factor) for name, flops in running)


def running_type(device_kind: str, name: str) -> str:
    """The type in which a device runs the products that `count_flops` files under `name`."""
    if device_kind.startswith("TPU") and name in ("tf32", "float32"):
        return "bfloat16"  # In one pass or, at a higher precision, several.
    if name == "tf32" and name not in dense_peaks(device_kind):
        return "float32"
    return name


def dense_peaks(device_kind: str) -> dict[str, float]:
    """FLOP/s by type name; empty for an unknown device."""
    if device_kind not in BY_KIND:
        return {}
    cells = zip(TYPES, BY_KIND[device_kind].teraflops, strict=True)
    return {name: teraflops * 1e12 for name, teraflops in cells if teraflops}


def type_name(dtype: jax.typing.DTypeLike) -> str:
    """The name under which the table files `dtype`."""
    try:
        # NumPy would read None as float64.
        name = str(dtype) if isinstance(dtype, str | None) else jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    name = short_name(name)
    if name not in TYPES:
        raise InputError(f"No peak is known for the type {name!r}, only for {', '.join(TYPES)}; {_REMEDY}.")
    return name


def short_name(name: str) -> str:
    """One name for the types that share a peak."""
    return _ALIASES.get(name, name)
