"""The arithmetic of throughput and MFU: numbers in, numbers out."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront.cost._mfu._utilization import is_above_peak

# Lightning's warning starts with the same words, so one filter serves both.
DENSE_WARNING = (
    "MFU assumes dense model FLOPs. Pass using_sparse_model=False to confirm that, or True if the model's "
    "products use structured sparsity."
)
ABOVE_PEAK_WARNING = (
    "There is no MFU, since the FLOP/s exceed the peak; check available_flops (FLOP/s of one device), "
    "world_size and flops."
)


class Interval(NamedTuple):
    """What one device did in a stretch of time. None is a figure that is not known."""

    seconds: float
    batches: float
    samples: float | None
    items: float | None
    flops: float | None


def rates(
    window: Sequence[Interval],
    *,
    world_size: int,
    available_flops: float | None,
    separator: str,
    over_all_devices: bool,
) -> dict[str, float]:
    """Each known figure's total over the window's time, for one device and perhaps also for all."""
    seconds = math.fsum(interval.seconds for interval in window)
    metrics: dict[str, float] = {}
    for name in Interval._fields[1:]:
        amount = total(getattr(interval, name) for interval in window)
        if amount is None or not seconds:
            continue
        metrics[f"device{separator}{name}_per_sec"] = amount / seconds
        if over_all_devices:
            metrics[f"{name}_per_sec"] = amount / seconds * world_size
        if name == "flops" and available_flops:
            metrics[f"device{separator}mfu"] = amount / seconds / available_flops
    return metrics


def drop_impossible_mfu(metrics: dict[str, float], separator: str) -> bool:
    """Removes an MFU above 1, and returns whether there was one."""
    name = f"device{separator}mfu"
    if is_impossible := is_above_peak(metrics.get(name, 0)):
        del metrics[name]
    return is_impossible


def total(amounts: Iterable[float | None]) -> float | None:
    """The sum, unless a part of it is not known."""
    parts = list(amounts)
    known = [part for part in parts if part is not None]
    return math.fsum(known) if len(known) == len(parts) else None


def check_separator(separator: str) -> str:
    if not isinstance(separator, str):
        raise InputError(f"separator is {separator!r}; give text, such as '/'.")
    return separator
