"""`jaxfront mfu`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, cast

from jaxfront._jobs.mfu._options import ATTENTION, MfuOptions, check
from jaxfront._jobs.mfu._summary import summary
from jaxfront._run._job import Context, Input, Job
from jaxfront._run._outcome import Results

if TYPE_CHECKING:
    from jaxfront._run._runner import Run
    from jaxfront.cost import Utilization


class Rates(NamedTuple):
    """The user's figures in one form. Those by token are None unless the flags give them."""

    flops_per_second: float
    flops_per_token: float | None
    tokens_per_second: float | None


class Mfu(Job[MfuOptions, Rates]):
    """Work out a run's model FLOPs utilisation from its speed, its model and its devices."""

    name = "mfu"
    options = MfuOptions
    example = "--device='TPU v4' --devices=6144 --tokens_per_second=238300 --parameters=540.35e9"

    def check(self, options: MfuOptions) -> None:
        check(options)

    def read(self, options: MfuOptions, context: Context) -> Input[MfuOptions, Rates]:
        return Input(options, _rates(options))

    def run(self, run: Run[MfuOptions, Rates]) -> Results:
        options = run.options
        found = _utilization(run)
        return {
            "mfu": found.mfu,
            **run.data._asdict(),
            "device": options.device,
            "devices": options.devices,
            "dtype": found.dtype,
            "peak_flops": found.peak_flops,
            "peak_source": "given" if options.peak_flops else "published",
            "using_sparse_model": options.using_sparse_model,
        }

    def summary(self, run: Run[MfuOptions, Rates], results: Results) -> list[str]:
        found = _utilization(run)
        return summary(run.options, results, found.peak_flops / found.dense_peak_flops)


def _rates(options: MfuOptions) -> Rates:
    from jaxfront import cost

    per_token = options.flops_per_token
    tokens_per_second = options.tokens_per_second
    if options.parameters:
        attention = {name: getattr(options, name) for name in ATTENTION}
        per_token = cost.transformer_flops(options.parameters, **attention)
    if options.tokens_per_step and options.flops_per_step:
        per_token = options.flops_per_step / options.tokens_per_step
    if options.tokens_per_step and options.step_seconds:
        tokens_per_second = options.tokens_per_step / options.step_seconds
    if per_token and tokens_per_second:
        per_second = per_token * tokens_per_second
    else:
        per_second = cast(float, options.flops_per_step) / cast(float, options.step_seconds)
    return Rates(per_second, per_token, tokens_per_second)


def _utilization(run: Run[MfuOptions, Rates]) -> Utilization:
    from jaxfront import cost

    options = run.options
    return cost.utilization(
        run.data.flops_per_second,
        devices=options.devices,
        device=options.device,
        dtype=options.dtype,
        peak_flops=options.peak_flops,
        using_sparse_model=options.using_sparse_model,
        sparse_cuda_acceleration_factor=options.sparse_cuda_acceleration_factor,
    )
