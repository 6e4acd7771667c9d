"""Measures the peak and the memory bandwidth of a device that has no published ones."""

import dataclasses
import math
import time
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.cost._mfu.peaks._lookup import dense_peaks, device_spec, type_name
from jaxfront.cost._mfu.peaks._table import BY_KIND

_MEASURABLE = ("float64", "float32", "tf32", "float16", "bfloat16")
_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_REPEATS = 5
_BUDGET_SECONDS = 1.0
_STREAM_NBYTES = 1 << 28  # Several times the last-level cache of most processors.


@dataclasses.dataclass(frozen=True)
class Roofline:
    """The two limits of one device, and whether each is "published" or "measured".

    Attributes:
        peak_flops: Its dense FLOP/s.
        peak_source: Where that figure comes from.
        memory_bytes_per_second: What its memory moves in a second, reads and writes together.
        memory_source: Where that figure comes from.
    """

    peak_flops: float
    peak_source: Literal["published", "measured"]
    memory_bytes_per_second: float
    memory_source: Literal["published", "measured"]


def device_roofline(device: jax.Device, dtype: jax.typing.DTypeLike = "float32") -> Roofline:
    """Returns a device's published limits, and measures those that are not published.

    Args:
        device: One of `jax.local_devices()`.
        dtype: The type of the products, as for `peak_flops`.
    """
    if not hasattr(device, "device_kind"):
        raise InputError(f"device is {device!r}; give one of jax.local_devices().")
    kind = device.device_kind
    peak = dense_peaks(kind).get(type_name(dtype))
    bandwidth = device_spec(kind).memory_bytes_per_second if kind in BY_KIND else None
    return Roofline(
        peak_flops=peak or measure_peak(dtype, device=device),
        peak_source="published" if peak else "measured",
        memory_bytes_per_second=bandwidth or _measure_bandwidth(device),
        memory_source="published" if bandwidth else "measured",
    )


def measure_peak(dtype: jax.typing.DTypeLike = "float32", *, device: jax.Device | None = None) -> float:
    """Returns the best FLOP/s that large matrix products reach on one device, after timing them for a second.

    It lies below the hardware's limit, and further below it on a busy machine, so an MFU that rests on it
    reads high.

    Args:
        dtype: "float32" is float32 at the highest precision, and "tf32" is float32 at the default one.
        device: By default, the one on which JAX puts new arrays.
    """
    name = type_name(dtype)
    if name not in _MEASURABLE:
        raise InputError(
            f"dtype is {name!r}, and only {', '.join(_MEASURABLE)} can be measured; give the figure from the "
            "vendor's datasheet in its place."
        )
    if device is not None and not isinstance(device, jax.Device):
        raise InputError(f"device is {device!r}; give one of jax.local_devices().")
    with jax.enable_x64(name == "float64"):
        return _best_rate(device, name)


def _best_rate(device: jax.Device | None, name: str) -> float:
    """Times ever larger square products for as long as the next is expected to fit in the budget."""
    dtype, precision = ("float32", "default") if name == "tf32" else (name, "highest")
    product = jax.jit(lambda a, b: jax.lax.dot(a, b, precision=precision))
    deadline = time.perf_counter() + _BUDGET_SECONDS
    best = 0.0
    for size in _SIZES:
        flops = 2 * size**3
        if best and time.perf_counter() + 4 * flops / best > deadline:
            break
        # Random entries, since a chip that multiplies zeros draws less power and clocks higher.
        matrix = jax.device_put(
            np.random.default_rng(0).random((size, size), np.float32).astype(dtype), device
        )
        product(matrix, matrix).block_until_ready()  # Compiles.
        for _ in range(_REPEATS):
            start = time.perf_counter()
            product(matrix, matrix).block_until_ready()
            stop = time.perf_counter()
            best = max(best, flops / (stop - start))
            if stop + (stop - start) > deadline:
                break
    return best


def _measure_bandwidth(device: jax.Device) -> float:
    """The bytes a second of the best of a few passes over a large array."""
    # In place, since the first write to a new array would time the operating system.
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = jnp.zeros(_STREAM_NBYTES // 4, jnp.float32, device=device)
    seconds = math.inf
    for _ in range(_REPEATS):  # The first also compiles.
        start = time.perf_counter()
        array = increment(array).block_until_ready()
        seconds = min(seconds, time.perf_counter() - start)
    return 2 * _STREAM_NBYTES / seconds
