"""The options of `jaxfront mfu`."""

import dataclasses
from typing import Any

from jaxfront._core._errors import InputError
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags

ATTENTION = ("layers", "attention_dim", "sequence_length")


def _number(help: str) -> Any:
    return option(None, Role.RESULT, help)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MfuOptions(OutputFlags):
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


def _one_of(flags: MfuOptions, what: str, *names: str) -> str:
    given = [name for name in names if getattr(flags, name) is not None]
    if len(given) != 1:
        fault = f"is given twice, by --{given[0]} and --{given[1]}" if given else "is missing"
        raise InputError(f"{what} {fault}. Give one of {', '.join(f'--{name}' for name in names)}.")
    return given[0]


def check(flags: MfuOptions) -> None:
    """Refuses figures that are missing, or given twice."""
    for name, value in dataclasses.asdict(flags).items():
        if type(value) in (int, float) and not 1e-50 <= value <= 1e50:
            raise InputError(f"--{name} is {value}. Give a number from 1e-50 to 1e50.")
    work = _one_of(flags, "The work", "parameters", "flops_per_token", "flops_per_step")
    speed = _one_of(flags, "The speed", "tokens_per_second", "step_seconds")
    if (work == "flops_per_step") != (speed == "step_seconds") and flags.tokens_per_step is None:
        raise InputError(f"--tokens_per_step is missing. Give it to relate --{work} to --{speed}.")
    if work != "parameters" and (unused := [name for name in ATTENTION if getattr(flags, name)]):
        raise InputError(f"--{unused[0]} goes with --parameters. Leave it out beside --{work}.")
    if flags.device is None and flags.peak_flops is None:
        raise InputError(
            "The peak is missing. Give --device, such as --device='NVIDIA H200', or --peak_flops."
        )
