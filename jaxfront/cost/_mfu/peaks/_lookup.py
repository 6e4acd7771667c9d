"""Looks up the published peaks of accelerators."""

import dataclasses
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxfront._core._errors import InputError
from jaxfront.cost._mfu.peaks._table import BY_KIND
from jaxfront.cost._mfu.peaks._types import PEAK_TYPES, short_name

_REMEDY = (
    "give the dense FLOP/s from the vendor's datasheet (available_flops= in Python, --peak_flops to a "
    "command), or measure a peak on the device with jaxfront.cost.measure_peak()"
)
# A stray product, such as a one-hot lookup in int32, should not deny a whole model its peak.
NEGLIGIBLE_SHARE = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceSpec:
    """The figures of one JAX device. `device_spec` gives the published ones.

    Attributes:
        kind: Its `device_kind`.
        flops: Its dense FLOP/s, by the name of the type.
        memory_bytes_per_second: The bandwidth of its own memory.
        memory_nbytes: That memory's nominal size. The driver and JAX's allocator leave a program less.
    """

    kind: str
    flops: Mapping[str, float] = dataclasses.field(hash=False)
    memory_bytes_per_second: float
    memory_nbytes: int


def device_spec(device_kind: str) -> DeviceSpec:
    """Returns the published figures of the device whose `device_kind` is exactly this.

    Raises:
        InputError: If it is not among `DEVICE_KINDS`.

    Example:
        >>> from jaxfront import cost
        >>> cost.device_spec("NVIDIA H200").memory_bytes_per_second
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

    The figures come from public tables that were checked against each other. What none confirms is left out:
    the A10G's float32 and int8, the L40's fp8, and the H20's sparse peak. Of a TPU 7x, one device is half a
    chip.

    Args:
        device_kind: Exactly as `jax.devices()[0].device_kind` gives it.
        dtype: The type of the products' inputs, or its name in `PEAK_TYPES`. By default JAX multiplies
            float32 matrices as "tf32" on NVIDIA GPUs since the A100, and as bfloat16 on TPUs. "float32" means
            products at the highest precision. "float64" is on tensor cores, where they have it.
        sparse: Whether to give the peak with 2:4 structured sparsity. That is twice the dense one for
            tensor-core types on GPUs that have it, and the dense one elsewhere.

    Raises:
        InputError: If no peak is known for this device and type, as for any CPU. None is ever guessed.

    Example:
        >>> from jaxfront import cost
        >>> cost.peak_flops("NVIDIA H200", "bfloat16")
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
    peaks = device_spec(device_kind).flops
    total = sum(flops_by_type.values())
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
    cells = zip(PEAK_TYPES, BY_KIND[device_kind].teraflops, strict=True)
    return {name: teraflops * 1e12 for name, teraflops in cells if teraflops}


def type_name(dtype: jax.typing.DTypeLike) -> str:
    """The name under which the table files `dtype`."""
    try:
        # NumPy would read None as float64.
        name = str(dtype) if isinstance(dtype, str | None) else jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    name = short_name(name)
    if name not in PEAK_TYPES:
        known = ", ".join(PEAK_TYPES)
        raise InputError(f"No peak is known for the type {name!r}, only for {known}; {_REMEDY}.")
    return name
