"""A count of FLOPs, and the ways in which counts combine."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlopCount:
    """The FLOPs of one call, over all devices. A multiply-add, real or complex, is two.

    Attributes:
        matmul: Model FLOPs in products and convolutions: the numerator of MFU.
        hardware: The same with repeated work, which `jax.checkpoint` recomputes or `shard_map` replicates.
        uncounted: The operations whose FLOPs cannot be known. With any, both figures are lower bounds.
        branches_differ: Whether some `cond` has branches of unequal cost. The dearest one is counted, so the
            figures are then upper bounds.
        matmul_by_type: `matmul` by the name of the type that is multiplied. "float32" is float32 at the
            highest precision, and "tf32" is float32 that the device may round first, as it may by default.
        hardware_by_type: The same for `hardware`.
    """

    matmul: int = 0
    hardware: int = 0
    uncounted: tuple[str, ...] = ()
    branches_differ: bool = False
    matmul_by_type: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)
    hardware_by_type: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)


def from_types(
    model: Mapping[str, int], hardware: Mapping[str, int], caveats_of: Sequence[FlopCount] = ()
) -> FlopCount:
    """A count of these FLOPs by type, with the `uncounted` and `branches_differ` of other counts."""
    return FlopCount(
        matmul=sum(model.values()),
        hardware=sum(hardware.values()),
        uncounted=tuple(sorted({name for count in caveats_of for name in count.uncounted})),
        branches_differ=any(count.branches_differ for count in caveats_of),
        matmul_by_type={name: flops for name, flops in sorted(model.items()) if flops},
        hardware_by_type={name: flops for name, flops in sorted(hardware.items()) if flops},
    )


def add(counts: Sequence[FlopCount]) -> FlopCount:
    model: Counter[str] = Counter()
    hardware: Counter[str] = Counter()
    for count in counts:
        model.update(count.matmul_by_type)
        hardware.update(count.hardware_by_type)
    return from_types(model, hardware, counts)


def dearest(branches: Sequence[FlopCount]) -> FlopCount:
    model = max(branches, key=lambda count: count.matmul).matmul_by_type
    hardware = max(branches, key=lambda count: count.hardware).hardware_by_type
    differ = len({(count.matmul, count.hardware) for count in branches}) > 1
    return from_types(model, hardware, [*branches, FlopCount(branches_differ=differ)])


def scale(count: FlopCount, *, model: int, hardware: int) -> FlopCount:
    return from_types(
        {name: flops * model for name, flops in count.matmul_by_type.items()},
        {name: flops * hardware for name, flops in count.hardware_by_type.items()},
        [count],
    )


def repeat(count: FlopCount, times: int) -> FlopCount:
    return scale(count, model=times, hardware=times)


def with_uncounted(count: FlopCount, name: str) -> FlopCount:
    return add([count, FlopCount(uncounted=(name,))])


def unknown_multiple(count: FlopCount, name: str) -> FlopCount:
    """What `count` comes to when the primitive `name` runs it an unknown number of times."""
    return count if count == FlopCount() else with_uncounted(FlopCount(uncounted=count.uncounted), name)
