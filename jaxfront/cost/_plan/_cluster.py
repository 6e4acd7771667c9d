"""What a kernel and a collective cost on the planned cluster. All of a plan's prices are here."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

from jaxfront._core._errors import InputError
from jaxfront.cost._collectives._network import Network
from jaxfront.cost._collectives._prediction import Prediction
from jaxfront.cost._collectives._profile import Profile
from jaxfront.cost._mfu.peaks._lookup import NEGLIGIBLE_SHARE, DeviceSpec, running_type
from jaxfront.cost._plan.hlo._collectives import Layout, Transfer
from jaxfront.cost._plan.hlo._kernels import Kernel
from jaxfront.cost._plan.hlo._work import Work


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster:
    """The checked options of `plan`, which has their meaning."""

    layout: Layout
    device: DeviceSpec
    device_source: Literal["published", "given"]
    efficiency: float
    profile: Profile | None
    analytical: Network | None

    def peak_flops(self, dtype: str) -> float | None:
        return self.device.flops.get(dtype) or self.device.flops.get(running_type(self.device.kind, dtype))

    def mixed_peak_flops(self, flops_by_type: Mapping[str, int]) -> float | None:
        """Of one device that runs each product at the peak of its type. None if there is no product."""
        peaks = {
            dtype: peak
            for dtype, flops in flops_by_type.items()
            if flops and (peak := self.peak_flops(dtype))
        }
        total = sum(flops_by_type.values())
        covered = sum(flops_by_type[dtype] for dtype in peaks)
        if total - covered > NEGLIGIBLE_SHARE * total:
            raise InputError(
                f"The function multiplies in {', '.join(sorted(set(flops_by_type) - set(peaks)))}, and "
                f"{self.device.kind!r} has peaks only for {', '.join(self.device.flops)}; give a "
                "DeviceSpec with that type's peak as the device (--peak_flops to the command)."
            )
        return covered / sum(flops_by_type[dtype] / peak for dtype, peak in peaks.items()) if peaks else None

    def compute_seconds(self, kernel: Kernel) -> float:
        peak = self.peak_flops(kernel.dtype)
        return kernel.flops / (peak * self.efficiency) if peak else 0.0

    def roofline_seconds(self, kernels: Mapping[Kernel, int]) -> float:
        """Each kernel takes the longer of its compute time and its memory time."""
        bandwidth = self.device.memory_bytes_per_second
        return sum(
            count * max(self.compute_seconds(kernel), kernel.nbytes / bandwidth)
            for kernel, count in kernels.items()
        )

    def predict(self, transfer: Transfer) -> Prediction[float, str]:
        try:
            return self._predict(transfer.op, transfer.nbytes, transfer.devices, transfer.devices_per_node)
        except InputError as error:
            along = " and ".join(map(repr, transfer.axes))
            raise InputError(
                f"The step needs {transfer.op} along {along}, for {transfer.name}. {error}"
            ) from error

    def collective_seconds(self, work: Work) -> float:
        return sum(count * self.predict(transfer).seconds for (transfer, _), count in work.transfers.items())

    def serial_seconds(self, work: Work) -> float:
        """For ranking branches. One that cannot be priced is the slowest, so that the plan refuses it."""
        try:
            return self.collective_seconds(work) + self.roofline_seconds(work.kernels)
        except InputError:
            return math.inf

    def _predict(self, op: str, nbytes: int, devices: int, per_node: int) -> Prediction[float, str]:
        if self.profile is not None:
            if op == "send_recv" and not self.profile.covers(op, devices=devices, devices_per_node=per_node):
                # All pairs send at once, so the slowest pair stands in for a ring that was not measured.
                per_node = 1 if per_node < devices else 2
                devices = 2
            return self.profile.predict(
                op, nbytes, devices=devices, devices_per_node=per_node, analytical=self.analytical
            )
        if self.analytical is not None:
            return self.analytical.predict(op, nbytes, devices=devices, devices_per_node=per_node)
        raise InputError(
            "There is no profile; give one (--data to the command), or links (a Network as analytical=, or "
            "--intra_node_bandwidth and the like)."
        )
