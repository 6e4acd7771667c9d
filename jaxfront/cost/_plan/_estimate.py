"""The arithmetic of a plan: from one device's program to bounds on the step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from jaxfront._core._errors import InputError
from jaxfront.cost._mfu._utilization import is_above_peak
from jaxfront.cost._mfu.flops._count import FlopCount
from jaxfront.cost._plan._cluster import Cluster
from jaxfront.cost._plan._lower import Lowered
from jaxfront.cost._plan._result import Bounds, Collective, Memory, Plan
from jaxfront.cost._plan.hlo._graph import Module
from jaxfront.cost._plan.hlo._kernels import Kernel
from jaxfront.cost._plan.hlo._work import Footprint, Work, device_work

# Beside the arguments, the GPU compiler has needed nearly twice the planned memory (docs/benchmarks.md).
_MEMORY_MARGIN = 2
_JAX_MEMORY_SHARE = 0.75
_NOTABLE_REPETITION = 1.5


def estimate(lowered: Lowered, module: Module, cluster: Cluster, model_flops: float | None) -> Plan:
    """`module` is one device's part of `lowered`."""
    layout = cluster.layout
    work, footprint = device_work(module, layout, cluster.serial_seconds)
    kernels = _all_kernels(work, lowered, layout.devices)
    flops = _flops_by_type(kernels).total()
    accessed_nbytes = sum(kernel.nbytes * count for kernel, count in kernels.items())
    memory = _memory(footprint, cluster.device.memory_nbytes, lowered.uses_host)

    collectives = _collectives(work, cluster)
    seconds_by_source = _seconds_by_source(collectives)
    collective_seconds = sum(seconds_by_source.values(), 0.0)
    roofline_seconds = cluster.roofline_seconds(kernels)
    if work.varies or lowered.flops.branches_differ:
        shortest = _seconds_of_least_work(lowered, module, cluster)
    else:
        shortest = max(roofline_seconds, collective_seconds)
    is_partial = work.is_partial or lowered.flops.uncounted or lowered.uses_host
    step_seconds = Bounds(shortest, None if is_partial else roofline_seconds + collective_seconds)

    executed_peak = cluster.mixed_peak_flops(_flops_by_type(kernels))
    peak = cluster.mixed_peak_flops(lowered.flops.matmul_by_type) or executed_peak
    if model_flops is None and not (lowered.flops.uncounted or lowered.flops.branches_differ):
        model_flops = lowered.flops.matmul
    return Plan(
        device=cluster.device.kind,
        mesh=dict(layout.mesh),
        devices=layout.devices,
        devices_per_node=layout.devices_per_node,
        step_seconds=step_seconds,
        mfu=_mfu(model_flops, layout.devices * (peak or 0), step_seconds),
        memory=memory,
        collectives=tuple(collectives),
        collective_seconds=collective_seconds,
        collective_seconds_by_source=seconds_by_source,
        roofline_seconds=roofline_seconds,
        compute_seconds=sum((cluster.compute_seconds(one) * count for one, count in kernels.items()), 0.0),
        memory_seconds=accessed_nbytes / cluster.device.memory_bytes_per_second,
        roofline_source=cluster.device_source,
        efficiency=cluster.efficiency,
        flops=flops,
        accessed_nbytes=accessed_nbytes,
        model_flops=model_flops,
        peak_flops=peak,
        caveats=tuple(dict.fromkeys(_caveats(work, lowered, flops * layout.devices, memory))),
    )


def _all_kernels(work: Work, lowered: Lowered, devices: int) -> Counter[Kernel]:
    """With the products inside custom calls, which only the jaxpr shows."""
    kernels = work.kernels.copy()
    if work.custom_calls:
        pallas = lowered.pallas_flops.hardware_by_type
        kernels.update(Kernel(nbytes=0, flops=flops, dtype=dtype) for dtype, flops in pallas.items())
        kernels.update(_hidden_products(lowered.flops, _flops_by_type(kernels), devices))
    return kernels


def _hidden_products(count: FlopCount, shown: Counter[str], devices: int) -> list[Kernel]:
    """What the jaxpr has beyond the products found so far is in other custom calls."""
    missing = count.hardware // devices - shown.total()
    if missing <= 0:
        return []
    dtype = max(count.hardware_by_type, key=lambda name: count.hardware_by_type[name] / devices - shown[name])
    return [Kernel(nbytes=0, flops=missing, dtype=dtype)]


def _flops_by_type(kernels: Mapping[Kernel, int]) -> Counter[str]:
    flops: Counter[str] = Counter()
    for kernel, count in kernels.items():
        flops[kernel.dtype] += kernel.flops * count
    return +flops  # Without the zeros.


def _memory(footprint: Footprint, capacity_nbytes: int, uses_host: bool) -> Memory:
    estimated = footprint.peak_nbytes - footprint.argument_nbytes
    if footprint.argument_nbytes + _MEMORY_MARGIN * estimated <= _JAX_MEMORY_SHARE * capacity_nbytes:
        fits = True
    elif uses_host or footprint.peak_nbytes <= capacity_nbytes:
        fits = None
    else:
        fits = False
    return Memory(**footprint._asdict(), capacity_nbytes=capacity_nbytes, fits=fits)


def _collectives(work: Work, cluster: Cluster) -> list[Collective]:
    """The costliest first."""
    collectives = []
    for (transfer, count_known), count in work.transfers.items():
        time = cluster.predict(transfer)
        collectives.append(
            Collective(**transfer._asdict(), **vars(time), count=count, count_known=count_known)
        )
    return sorted(collectives, key=lambda one: -one.seconds * one.count)


def _seconds_by_source(collectives: list[Collective]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for one in collectives:
        seconds[one.source] += one.seconds * one.count
    return dict(seconds)


def _seconds_of_least_work(lowered: Lowered, module: Module, cluster: Cluster) -> float:
    """With the fastest branches, and full overlap."""
    work, _ = device_work(module, cluster.layout, cluster.serial_seconds, least=True)
    # The products inside custom calls are known only for the dearest branches.
    is_known = not lowered.flops.branches_differ
    kernels = _all_kernels(work, lowered, cluster.layout.devices) if is_known else work.kernels
    return max(cluster.roofline_seconds(kernels), cluster.collective_seconds(work))


def _mfu(model_flops: float | None, peak_flops: float, step_seconds: Bounds) -> Bounds:
    """`peak_flops` is that of all devices."""
    if model_flops is None:
        return Bounds(None, None)
    if not model_flops:
        return Bounds(0.0, 0.0)
    if not peak_flops:
        raise InputError(
            "model_flops is given, but no product shows which type's peak applies; leave it out."
        )
    shortest, longest = step_seconds
    ideal = model_flops / peak_flops
    if longest and is_above_peak(ideal / longest):
        raise InputError(
            f"{model_flops:.4g} model FLOPs in a step of {longest:.3g} s would exceed the devices' peak; "
            "give those of one call as model_flops (--model_flops to the command)."
        )
    return Bounds(longest and ideal / longest, ideal / max(shortest or 0, ideal))


def _caveats(work: Work, lowered: Lowered, executed_flops: int, memory: Memory) -> Iterator[str]:
    """Why a figure is only a bound, is missing, or may surprise. `executed_flops` are over all devices."""
    count = lowered.flops
    yield from work.caveats
    if lowered.uses_host:
        yield "The memory includes arrays on the host, and the time to move them is not known."
    if work.custom_calls:
        yield (
            f"Custom calls ({', '.join(sorted(work.custom_calls))}) are taken to read and write their arrays "
            "once, with no scratch memory and no collectives inside."
        )
    if count.uncounted:
        yield f"The FLOPs of {', '.join(count.uncounted)} are not known, so MFU needs model_flops."
    elif count.branches_differ:
        yield "The FLOPs depend on the branch that a cond takes, so MFU needs model_flops."
    if not count.uncounted and 0 < _NOTABLE_REPETITION * count.hardware < executed_flops:
        yield (
            f"Each device multiplies {executed_flops / count.hardware:.3g} times its share, since some "
            "products are not sharded along every axis."
        )
    if memory.fits is None and memory.peak_nbytes <= memory.capacity_nbytes:
        yield (
            "The step may not fit. Beside its arguments XLA's GPU compiler has needed up to twice the "
            "planned memory, and by default JAX takes only 75% of a GPU's."
        )
