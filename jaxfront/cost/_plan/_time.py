"""The arithmetic of a plan: from one device's program to bounds on the step."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Literal

from jaxfront._core._errors import InputError
from jaxfront.cost._collectives._network import Network
from jaxfront.cost._collectives._prediction import Prediction
from jaxfront.cost._collectives._profile import Profile
from jaxfront.cost._mfu._flops import FlopCount
from jaxfront.cost._mfu._peaks import NEGLIGIBLE_SHARE, DeviceSpec, running_type
from jaxfront.cost._mfu._rates import is_above_peak
from jaxfront.cost._plan._partition import Partitioned
from jaxfront.cost._plan._result import Bounds, Collective, Memory, Plan
from jaxfront.cost._plan.hlo._collectives import Layout, Transfer
from jaxfront.cost._plan.hlo._graph import read_module
from jaxfront.cost._plan.hlo._kernels import Kernel
from jaxfront.cost._plan.hlo._work import Footprint, Work, device_work

# Beside the arguments, the GPU compiler has needed nearly twice the planned memory (docs/benchmarks.md).
_MEMORY_MARGIN = 2
_JAX_MEMORY_SHARE = 0.75
_NOTABLE_REPETITION = 1.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster:
    layout: Layout
    device: DeviceSpec
    device_source: Literal["published", "given"]
    efficiency: float
    profile: Profile | None
    analytical: Network | None

    def peak(self, dtype: str) -> float | None:
        return self.device.flops.get(dtype) or self.device.flops.get(running_type(self.device.kind, dtype))

    def compute_seconds(self, kernel: Kernel) -> float:
        peak = self.peak(kernel.dtype)
        return kernel.flops / (peak * self.efficiency) if peak else 0.0

    def roofline_seconds(self, kernels: Mapping[Kernel, int]) -> float:
        bandwidth = self.device.memory_bytes_per_second
        return sum(n * max(self.compute_seconds(one), one.nbytes / bandwidth) for one, n in kernels.items())

    def predict(self, one: Transfer) -> Prediction:
        group = {"devices": one.devices, "devices_per_node": one.devices_per_node}
        try:
            if self.profile is not None:
                if one.op == "send_recv" and not self.profile.covers(one.op, **group):
                    # All pairs send at once, so the slowest pair stands in for a ring that was not measured.
                    group = {"devices": 2, "devices_per_node": 1 if one.devices_per_node < one.devices else 2}
                return self.profile.predict(one.op, one.nbytes, analytical=self.analytical, **group)
            if self.analytical is not None:
                return self.analytical.predict(one.op, one.nbytes, algorithm=None, **group)
            raise InputError(
                "There is no profile; give one (--data to the command), or links (a Network as analytical=, "
                "or --intra_node_bandwidth and the like)."
            )
        except InputError as error:
            along = " and ".join(map(repr, one.axes))
            raise InputError(f"The step needs {one.op} along {along}, for {one.name}. {error}") from error

    def moving_seconds(self, work: Work) -> float:
        return sum(n * self.predict(one).seconds for (one, _), n in work.transfers.items())

    def serial_seconds(self, work: Work) -> float:
        """For ranking branches. One that cannot be priced comes first, so that the plan refuses it."""
        with contextlib.suppress(InputError):
            return self.moving_seconds(work) + self.roofline_seconds(work.kernels)
        return float("inf")


def estimate(program: Partitioned, cluster: Cluster, model_flops: float | None) -> Plan:
    layout, device, count = cluster.layout, cluster.device, program.flops
    module = read_module(program.hlo)
    work, footprint = device_work(module, layout, cluster.serial_seconds)
    kernels, caveats = _kernels(work, program, layout), _assumptions(work, program)
    flops = _flops_by_type(kernels).total()
    if not count.uncounted and 0 < _NOTABLE_REPETITION * count.hardware < flops * layout.devices:
        caveats += (
            f"Each device multiplies {flops * layout.devices / count.hardware:.3g} times its share, since "
            "some products are not sharded along every axis.",
        )
    fits = _fits(footprint, device.memory_nbytes, program.uses_host)
    if fits is None and footprint.peak_nbytes <= device.memory_nbytes:
        caveats += (
            "The step may not fit. Beside its arguments XLA's GPU compiler has needed up to twice the "
            "planned memory, and by default JAX takes only 75% of a GPU's.",
        )

    collectives = [_priced(one, n, known, cluster) for (one, known), n in work.transfers.items()]
    collectives.sort(key=lambda one: -one.seconds * one.count)
    by_source: dict[str, float] = collections.defaultdict(float)
    for one in collectives:
        by_source[one.source] += one.seconds * one.count
    moving, roofline = sum(by_source.values(), 0.0), cluster.roofline_seconds(kernels)
    shortest = max(roofline, moving)
    if work.varies or count.branches_differ:
        least, _ = device_work(module, layout, cluster.serial_seconds, least=True)
        # The products inside custom calls are known only for the dearest branches.
        certain = least.kernels if count.branches_differ else _kernels(least, program, layout)
        shortest = max(cluster.roofline_seconds(certain), cluster.moving_seconds(least))
    is_partial = work.is_partial or count.uncounted or program.uses_host
    step = Bounds(shortest, None if is_partial else roofline + moving)

    executed_peak = _mixed_peak(_flops_by_type(kernels), cluster)
    peak = _mixed_peak(count.matmul_by_type, cluster) or executed_peak
    if model_flops and not peak:
        raise InputError(
            "model_flops is given, but no product shows which type's peak applies; leave it out."
        )
    if model_flops is None and not (count.uncounted or count.branches_differ):
        model_flops = count.matmul
    accessed = sum(one.nbytes * n for one, n in kernels.items())
    return Plan(
        device=device.kind,
        mesh=dict(layout.mesh),
        devices=layout.devices,
        devices_per_node=layout.devices_per_node,
        step_seconds=step,
        mfu=_mfu(model_flops, layout.devices * (peak or 0), step),
        memory=Memory(
            **footprint._asdict(),
            capacity_nbytes=device.memory_nbytes,
            fits=fits,
        ),
        collectives=tuple(collectives),
        collective_seconds=moving,
        collective_seconds_by_source=dict(by_source),
        roofline_seconds=roofline,
        compute_seconds=sum((cluster.compute_seconds(one) * n for one, n in kernels.items()), 0.0),
        memory_seconds=accessed / device.memory_bytes_per_second,
        roofline_source=cluster.device_source,
        efficiency=cluster.efficiency,
        flops=flops,
        accessed_nbytes=accessed,
        model_flops=model_flops,
        peak_flops=peak,
        caveats=tuple(dict.fromkeys(caveats)),
    )


def _fits(footprint: Footprint, capacity_nbytes: int, uses_host: bool) -> bool | None:
    estimated = footprint.peak_nbytes - footprint.argument_nbytes
    if footprint.argument_nbytes + _MEMORY_MARGIN * estimated <= _JAX_MEMORY_SHARE * capacity_nbytes:
        return True
    return None if uses_host or footprint.peak_nbytes <= capacity_nbytes else False


def _kernels(work: Work, program: Partitioned, layout: Layout) -> collections.Counter[Kernel]:
    """With the products inside custom calls."""
    kernels = work.kernels.copy()
    if work.opaque:
        kernels.update(Kernel(0, n, dtype) for dtype, n in program.kernel_flops.hardware_by_type.items())
        kernels.update(_hidden_products(program.flops, _flops_by_type(kernels), layout.devices))
    return kernels


def _assumptions(work: Work, program: Partitioned) -> tuple[str, ...]:
    """Why a figure is only a bound, or is missing."""
    caveats, count = list(work.caveats), program.flops
    if program.uses_host:
        caveats.append("The memory includes arrays on the host, and the time to move them is not known.")
    if work.opaque:
        caveats.append(
            f"Custom calls ({', '.join(sorted(work.opaque))}) are taken to read and write their arrays once, "
            "with no scratch memory and no collectives inside."
        )
    if count.uncounted:
        caveats.append(f"The FLOPs of {', '.join(count.uncounted)} are not known, so MFU needs model_flops.")
    elif count.branches_differ:
        caveats.append("The FLOPs depend on the branch that a cond takes, so MFU needs model_flops.")
    return tuple(caveats)


def _mfu(model_flops: float | None, peak: float, step: Bounds) -> Bounds:
    """`peak` is that of all devices."""
    if model_flops is None:
        return Bounds(None, None)
    if not model_flops:
        return Bounds(0.0, 0.0)
    ideal = model_flops / peak
    if step.high and is_above_peak(ideal / step.high):
        raise InputError(
            f"{model_flops:.4g} model FLOPs in a step of {step.high:.3g} s would exceed the devices' peak; "
            "give those of one call as model_flops (--model_flops to the command)."
        )
    return Bounds(step.high and ideal / step.high, ideal / max(step.low or 0, ideal))


def _priced(one: Transfer, count: int, known: bool, cluster: Cluster) -> Collective:
    time = cluster.predict(one)
    band = {"seconds": time.seconds, "low": time.low, "high": time.high, "source": time.source}
    return Collective(**one._asdict(), **band, count=count, count_known=known)


def _flops_by_type(kernels: Mapping[Kernel, int]) -> collections.Counter[str]:
    flops: collections.Counter[str] = collections.Counter()
    for one, count in kernels.items():
        flops[one.dtype] += one.flops * count
    return +flops


def _hidden_products(count: FlopCount, shown: collections.Counter[str], devices: int) -> list[Kernel]:
    """What the jaxpr has beyond the products found so far is in other custom calls."""
    missing = count.hardware // devices - shown.total()
    if missing <= 0:
        return []
    dtype = max(count.hardware_by_type, key=lambda name: count.hardware_by_type[name] / devices - shown[name])
    return [Kernel(0, missing, dtype)]


def _mixed_peak(flops_by_type: Mapping[str, int], cluster: Cluster) -> float | None:
    peaks = {dtype: peak for dtype, flops in flops_by_type.items() if flops and (peak := cluster.peak(dtype))}
    total, covered = sum(flops_by_type.values()), sum(flops_by_type[dtype] for dtype in peaks)
    if total - covered > NEGLIGIBLE_SHARE * total:
        raise InputError(
            f"The function multiplies in {', '.join(sorted(set(flops_by_type) - set(peaks)))}, and "
            f"{cluster.device.kind!r} has peaks only for {', '.join(cluster.device.flops)}; give a "
            "DeviceSpec with that type's peak as the device (--peak_flops to the command)."
        )
    return covered / sum(flops_by_type[dtype] / peak for dtype, peak in peaks.items()) if peaks else None
