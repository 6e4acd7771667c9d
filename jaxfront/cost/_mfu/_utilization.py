"""The MFU of a run, from its numbers alone."""

import dataclasses

import jax

from jaxfront._core._errors import InputError, finite_number, positive_number, whole_number
from jaxfront._core._spelling import spell
from jaxfront.cost._mfu.peaks._lookup import scaled_peak, type_name


@dataclasses.dataclass(frozen=True)
class Utilization:
    """A run's MFU, and the peak that it rests on.

    Attributes:
        mfu: The share of the devices' peak that the run reached, from 0 to 1.
        peak_flops: One device's peak in FLOP/s, with any gain from sparsity.
        dense_peak_flops: The same without that gain.
        dtype: The name in `PEAK_TYPES` under which the peak was looked up. None if the peak was given.
    """

    mfu: float
    peak_flops: float
    dense_peak_flops: float
    dtype: str | None


def utilization(
    flops_per_second: float,
    *,
    devices: int = 1,
    device: str | None = None,
    dtype: jax.typing.DTypeLike = "bfloat16",
    peak_flops: float | None = None,
    using_sparse_model: bool = False,
    sparse_cuda_acceleration_factor: float = 2.0,
) -> Utilization:
    """Works out the MFU of a run from its rate of model FLOPs.

    Args:
        flops_per_second: The rate over all devices.
        devices: How many share the work.
        device: Their `device_kind`, whose published peak applies.
        dtype: The type of the products, as for `peak_flops`.
        peak_flops: One device's dense FLOP/s, in place of `device` and `dtype`.
        using_sparse_model: Whether the products use structured sparsity. That raises a given peak always,
            and a published one only if the device has sparsity for this type.
        sparse_cuda_acceleration_factor: By how much it raises the peak.

    Raises:
        InputError: If no peak is known, or the rate exceeds it.

    Example:
        >>> from jaxfront import cost
        >>> cost.utilization(400e12, devices=2, peak_flops=500e12).mfu
        0.4
    """
    rate = finite_number("flops_per_second", flops_per_second)
    devices = whole_number("devices", devices, minimum=1)
    scale = sparse_scale(using_sparse_model, sparse_cuda_acceleration_factor)
    if peak_flops is not None:
        name = None
        dense = positive_number("peak_flops", peak_flops)
        peak = dense * scale
    elif device is not None:
        name = type_name(dtype)
        dense = scaled_peak(device, name, 1)
        peak = scaled_peak(device, name, scale)
    else:
        raise InputError(f"The peak is missing. Give {spell('device')} or {spell('peak_flops')}.")
    mfu = rate / devices / peak
    if is_above_peak(mfu):
        raise InputError(
            f"These figures give {mfu:.4g} times the peak of {devices:,} device(s), which no run reaches. "
            f"Check {spell('devices')}, {spell('dtype')} and the figures' units."
        )
    return Utilization(mfu, peak, dense, name)


def is_above_peak(mfu: float) -> bool:
    """By more than rounding. No run is, so one of the figures behind such an MFU is wrong."""
    return mfu > 1 + 1e-9


def sparse_scale(using_sparse_model: bool | None, factor: float) -> float:
    """What the dense peak is multiplied by. A bad factor is refused even where it would not be used."""
    if using_sparse_model not in (None, True, False):
        raise InputError(f"using_sparse_model is {using_sparse_model!r}; give True, False or None.")
    factor = finite_number("sparse_cuda_acceleration_factor", factor, minimum=1)
    return factor if using_sparse_model else 1
