"""The arithmetic of throughput and MFU: numbers in, numbers out."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError, finite_number, positive_number, whole_number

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
    window: Sequence[Interval], *, world_size: int, available_flops: float | None, separator: str, whole: bool
) -> dict[str, float]:
    """Each known figure's total over the window's time, per device and, if `whole`, over all devices."""
    seconds = math.fsum(interval.seconds for interval in window)
    metrics: dict[str, float] = {}
    for name in Interval._fields[1:]:
        amount = total(getattr(interval, name) for interval in window)
        if amount is None or not seconds:
            continue
        metrics[f"device{separator}{name}_per_sec"] = amount / seconds
        if whole:
            metrics[f"{name}_per_sec"] = amount / seconds * world_size
        if name == "flops" and available_flops:
            metrics[f"device{separator}mfu"] = amount / seconds / available_flops
    return metrics


def is_above_peak(mfu: float) -> bool:
    """By more than rounding. No run is, so one of the figures behind such an MFU is wrong."""
    return mfu > 1 + 1e-9


def total(amounts: Iterable[Any]) -> float | None:
    """The sum, unless a part of it is not known."""
    parts = list(amounts)
    return None if any(part is None for part in parts) else math.fsum(parts)


def sparse_scale(using_sparse_model: bool | None, factor: float) -> float:
    """What the dense peak is multiplied by. A bad factor is refused even where it would not be used."""
    if using_sparse_model not in (None, True, False):
        raise InputError(f"using_sparse_model is {using_sparse_model!r}; give True, False or None.")
    factor = finite_number("sparse_cuda_acceleration_factor", factor, minimum=1)
    return factor if using_sparse_model else 1


def check_separator(separator: str) -> str:
    if not isinstance(separator, str):
        raise InputError(f"separator is {separator!r}; give text, such as '/'.")
    return separator


def transformer_flops(
    parameters: float,
    *,
    layers: int | None = None,
    attention_dim: int | None = None,
    sequence_length: int | None = None,
) -> float:
    """Returns the FLOPs that training a transformer takes for each token: 6 N + 12 L H Q T, as in PaLM.

    Args:
        parameters: N. For a mixture of experts, those that one token uses.
        layers: L. Without it and the next two, attention scores are left out.
        attention_dim: H Q, the number of query heads times the size of one.
        sequence_length: T.

    >>> transformer_flops(1000, layers=2, attention_dim=8, sequence_length=10)
    7920
    """
    dense = 6 * positive_number("parameters", parameters)
    sizes = {"layers": layers, "attention_dim": attention_dim, "sequence_length": sequence_length}
    missing = [name for name, size in sizes.items() if size is None]
    if len(missing) == len(sizes):
        return dense
    if missing:
        raise InputError(
            f"Attention's FLOPs also need {' and '.join(missing)}; give all three sizes or none."
        )
    return dense + 12 * math.prod(whole_number(name, size, minimum=1) for name, size in sizes.items())
