"""Mosaic GPU as the kernels import it, and all that differs between its releases."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

__all__ = ["READ_ONLY", "Accumulator", "BarrierRef", "Layout", "Ref", "interpret_params", "pl", "plgpu"]

if TYPE_CHECKING:
    from jax._src.pallas.mosaic_gpu.core import SomeLayout as Layout
    from jax._src.pallas.mosaic_gpu.core import WGMMAAbstractAccumulatorRef as Accumulator
    from jax._src.state.types import AbstractRef as BarrierRef
    from jax._src.state.types import TransformedRef as Ref
else:  # The types in Mosaic's own signatures are private, so only the type checker imports them.
    Accumulator = BarrierRef = Layout = Ref = object

# The type of a ref that `plgpu.inline_mgpu` only reads. jax 0.11.2 makes no such distinction.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def interpret_params(interpret: bool = True) -> plgpu.InterpretGPUParams | None:
    """The `interpret` argument of `plgpu.kernel`: None for a device.

    The interpreter raises on a race and on a read out of bounds, and fills unwritten memory with NaN or the
    largest integer.
    """
    if not interpret:
        return None
    if not hasattr(plgpu.InterpretGPUParams, "on_race"):
        _raise_on_races()
    return plgpu.InterpretGPUParams(detect_races=True)


@functools.cache
def _raise_on_races() -> None:
    """jax 0.11.2 prints a race and carries on. This makes it raise, as later releases do."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    def raising(check: Callable[..., None]) -> Callable[..., None]:
        def checked(detector: gpu_callbacks.GPURaceDetectionState, *args: object, **kwargs: object) -> None:
            check(detector, *args, **kwargs)
            if detector.races_found:
                raise RuntimeError("RACE DETECTED between the two accesses that the interpreter printed")

        return checked

    detector = gpu_callbacks.GPURaceDetectionState
    for name in ("check_read", "check_write"):
        setattr(detector, name, raising(getattr(detector, name)))
