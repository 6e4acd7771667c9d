"""`jaxfront mfu`."""

import dataclasses
from typing import Any, cast

from jaxfront._core._errors import InputError
from jaxfront._run._command import Command, Outcome, OutputFlags
from jaxfront._run.options._flags import Role, option

_ATTENTION = ("layers", "attention_dim", "sequence_length")


def _number(help: str) -> Any:
    return option(None, Role.RESULT, help)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(OutputFlags):
    device: str | None = option(
        None, Role.RESULT, "As JAX's device_kind names it, such as 'NVIDIA H100 80GB HBM3' or 'TPU v4'."
    )
    dtype: str = option("bfloat16", Role.RESULT, "Of the products, such as bfloat16, tf32 or fp8.")
    peak_flops: float | None = _number(
        "One device's dense FLOP/s, such as 989.5e12, in place of the table's."
    )
    devices: int = option(1, Role.RESULT, "How many share the work.", lower_bound=1)

    tokens_per_second: float | None = _number("The speed, over all devices.")
    step_seconds: float | None = _number("Or the time of one step.")
    tokens_per_step: float | None = _number("The tokens in one step, over all devices.")

    parameters: float | None = _number(
        "The work: training a transformer in which a token uses this many, such as 70e9. A token takes "
        "6 x parameters + 12 x layers x attention_dim x sequence_length FLOPs."
    )
    layers: int | None = _number("Without it and the next two, attention scores are left out.")
    attention_dim: int | None = _number("The query heads times the size of one.")
    sequence_length: int | None = _number("The tokens in one sequence.")
    flops_per_token: float | None = _number("Or the model FLOPs of one token.")
    flops_per_step: float | None = _number("Or those of one step, over all devices.")

    using_sparse_model: bool = option(False, Role.RESULT, "Whether the products use structured sparsity.")
    sparse_cuda_acceleration_factor: float = option(2.0, Role.RESULT, "By how much that raises the peak.")


def _one_of(flags: Flags, what: str, *names: str) -> str:
    given = [name for name in names if getattr(flags, name) is not None]
    if len(given) != 1:
        fault = f"is given twice, by --{given[0]} and --{given[1]}" if given else "is missing"
        raise InputError(f"{what} {fault}. Give one of {', '.join(f'--{name}' for name in names)}.")
    return given[0]


def _check(flags: Flags) -> None:
    for name, value in dataclasses.asdict(flags).items():
        if type(value) in (int, float) and not 1e-50 <= value <= 1e50:
            raise InputError(f"--{name} is {value}. Give a number from 1e-50 to 1e50.")
    work = _one_of(flags, "The work", "parameters", "flops_per_token", "flops_per_step")
    speed = _one_of(flags, "The speed", "tokens_per_second", "step_seconds")
    if (work == "flops_per_step") != (speed == "step_seconds") and flags.tokens_per_step is None:
        raise InputError(f"--tokens_per_step is missing. Give it to relate --{work} to --{speed}.")
    if work != "parameters" and (unused := [name for name in _ATTENTION if getattr(flags, name)]):
        raise InputError(f"--{unused[0]} goes with --parameters. Leave it out beside --{work}.")
    if flags.device is None and flags.peak_flops is None:
        raise InputError(
            "The peak is missing. Give --device, such as --device='NVIDIA H200', or --peak_flops."
        )


def _summary(flags: Flags, results: dict[str, Any], sparse_factor: float) -> list[str]:
    peak = "given" if flags.peak_flops else f"published {results['dtype']}"
    lines = [
        f"MFU       {100 * results['mfu']:.4g}%",
        f"Achieved  {results['flops_per_second'] / flags.devices / 1e12:,.4g} TFLOP/s per device, "
        f"{results['flops_per_second'] / 1e12:,.6g} on all {flags.devices:,}",
        f"Peak      {results['peak_flops'] / 1e12:,.5g} TFLOP/s: the {peak} dense peak"
        + (f" of {flags.device}" if flags.device else "")
        + (f", times {sparse_factor:g} for sparsity" if sparse_factor > 1 else ""),
    ]
    if flags.parameters:
        attention = "with" if flags.layers else "without"
        lines.append(
            f"Work      {results['flops_per_token'] / 1e9:,.5g} GFLOP per token, {attention} attention scores"
        )
    return lines


def _run(flags: Flags) -> Outcome:
    _check(flags)

    from jaxfront import cost
    from jaxfront.cost._mfu._peaks import scaled_peak, type_name
    from jaxfront.cost._mfu._rates import is_above_peak, sparse_scale

    per_token, tokens_per_second = flags.flops_per_token, flags.tokens_per_second
    if flags.parameters:
        per_token = cost.transformer_flops(
            flags.parameters, **{name: getattr(flags, name) for name in _ATTENTION}
        )
    if flags.tokens_per_step and flags.flops_per_step:
        per_token = flags.flops_per_step / flags.tokens_per_step
    if flags.tokens_per_step and flags.step_seconds:
        tokens_per_second = flags.tokens_per_step / flags.step_seconds
    if per_token and tokens_per_second:
        flops_per_second = per_token * tokens_per_second
    else:
        flops_per_second = cast(float, flags.flops_per_step) / cast(float, flags.step_seconds)
    scale = sparse_scale(flags.using_sparse_model, flags.sparse_cuda_acceleration_factor)
    dense = flags.peak_flops or cost.peak_flops(cast(str, flags.device), flags.dtype)
    peak = dense * scale if flags.peak_flops else scaled_peak(cast(str, flags.device), flags.dtype, scale)
    if is_above_peak(mfu := flops_per_second / flags.devices / peak):
        raise InputError(
            f"These figures give {mfu:.4g} times the peak of {flags.devices:,} device(s), which no run "
            "reaches. Check --devices, --dtype and the figures' units."
        )
    results = {
        "mfu": mfu,
        "flops_per_second": flops_per_second,
        "flops_per_token": per_token,
        "tokens_per_second": tokens_per_second,
        "device": flags.device,
        "devices": flags.devices,
        "dtype": None if flags.peak_flops else type_name(flags.dtype),
        "peak_flops": peak,
        "peak_source": "given" if flags.peak_flops else "published",
        "using_sparse_model": flags.using_sparse_model,
    }
    return Outcome(results, _summary(flags, results, peak / dense))


COMMAND = Command(
    "mfu",
    (),
    "Work out a run's model FLOPs utilisation from its speed, its model and its devices.",
    "jaxfront mfu --device='TPU v4' --devices=6144 --tokens_per_second=238300 --parameters=540.35e9",
    Flags,
    _run,
)
