"""Rolling throughput from a caller's own clock and counters."""

import warnings
from collections import deque

from jaxfront._core._errors import InputError, finite_number, positive_number, whole_number
from jaxfront.cost._mfu._utilization import sparse_scale
from jaxfront.cost._mfu.monitor._rates import (
    ABOVE_PEAK_WARNING,
    DENSE_WARNING,
    Interval,
    check_separator,
    drop_impossible_mfu,
    rates,
)


class Throughput:
    """Rates and MFU over the latest updates, with the arguments and metric names of Lightning's class.

    Args:
        available_flops: One device's dense peak in FLOP/s, such as `peak_flops` gives. Without it there is
            no MFU.
        world_size: The number of devices, over all hosts. With one, only per-device rates are given.
        window_size: How many updates a rate spans, from the first of them to the last.
        separator: What follows "device" in the names of per-device metrics.
        using_sparse_model: Whether the products use structured sparsity, which raises the peak. Left unset,
            the peak stays dense, with a warning.
        sparse_cuda_acceleration_factor: By how much it raises the peak.

    Example:
        >>> from jaxfront import cost
        >>> meter = cost.Throughput(available_flops=100, window_size=2, using_sparse_model=False)
        >>> meter.update(time=1.0, batches=1, samples=8, flops=80)
        >>> meter.update(time=3.0, batches=2, samples=16, flops=80)
        >>> meter.compute()["device/mfu"]
        0.4
    """

    def __init__(
        self,
        available_flops: float | None = None,
        world_size: int = 1,
        window_size: int = 100,
        separator: str = "/",
        using_sparse_model: bool | None = None,
        sparse_cuda_acceleration_factor: float = 2.0,
    ) -> None:
        scale = sparse_scale(using_sparse_model, sparse_cuda_acceleration_factor)
        self.available_flops = (
            None if available_flops is None else scale * positive_number("available_flops", available_flops)
        )
        self.world_size = whole_number("world_size", world_size, minimum=1)
        self.separator = check_separator(separator)
        self._window: deque[Interval] = deque(maxlen=whole_number("window_size", window_size, minimum=2) - 1)
        self._totals: dict[str, float] = {}
        if available_flops is not None and using_sparse_model is None:
            warnings.warn(DENSE_WARNING, stacklevel=2)

    def update(
        self,
        *,
        time: float,
        batches: int,
        samples: int,
        lengths: int | None = None,
        flops: float | None = None,
    ) -> None:
        """Records one device's progress. An update that is refused changes nothing.

        Args:
            time: Seconds so far, read after waiting for the device.
            batches: Batches so far.
            samples: Samples so far.
            lengths: Tokens, or other items of the samples, so far. Give it in all updates or in none.
            flops: FLOPs since the last update.

        Raises:
            InputError: If a total does not increase.
        """
        given = {"time": time, "batches": batches, "samples": samples}
        if lengths is not None:
            given["lengths"] = lengths
        totals = {name: finite_number(name, value) for name, value in given.items()}
        flops = None if flops is None else finite_number("flops", flops)
        for more, fewer in (("samples", "batches"), ("lengths", "samples")):
            if more in totals and totals[more] < totals[fewer]:
                raise InputError(
                    f"{more} is {totals[more]}, less than {fewer} ({totals[fewer]}); give totals so far."
                )
        if self._totals:
            self._window.append(_interval(self._totals, totals, flops))
        self._totals = totals

    def compute(self) -> dict[str, float]:
        """Returns the latest totals and, once `window_size` updates have come, the rates.

        - `time`, `batches`, `samples` and `lengths` are the latest totals, per device.
        - `device/batches_per_sec` and `device/samples_per_sec` are rates over the window.
        - `device/items_per_sec` and `device/flops_per_sec` are those of `lengths` and `flops`, if these were
          given throughout the window.
        - With several devices, the four rates also come without `device/`, times `world_size`.
        - `device/mfu` is `device/flops_per_sec` over the peak. It is absent without `available_flops`, and
          where it would exceed 1.
        """
        if len(self._window) != self._window.maxlen:
            return dict(self._totals)
        metrics = self._totals | rates(
            self._window,
            world_size=self.world_size,
            available_flops=self.available_flops,
            separator=self.separator,
            over_all_devices=self.world_size > 1,
        )
        if drop_impossible_mfu(metrics, self.separator):
            warnings.warn(ABOVE_PEAK_WARNING, stacklevel=2)
        return metrics

    def reset(self) -> None:
        """Forgets all updates."""
        self._window.clear()
        self._totals = {}


def _interval(before: dict[str, float], after: dict[str, float], flops: float | None) -> Interval:
    if before.keys() != after.keys():
        raise InputError(
            "lengths is given in some updates only; give it in all or none, or call reset() first."
        )
    for name in after:
        if after[name] <= before[name]:
            raise InputError(
                f"{name} is {after[name]} after {before[name]}, and must increase; give the total so far, or "
                "call reset() to start again."
            )
    grown = {name: after[name] - before[name] for name in after}
    return Interval(grown["time"], grown["batches"], grown["samples"], grown.get("lengths"), flops)
