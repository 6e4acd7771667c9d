"""The results of `mfu`, as a person reads them."""

from jaxfront._jobs.mfu._options import MfuOptions
from jaxfront._run._outcome import Results


def summary(flags: MfuOptions, results: Results, sparse_factor: float) -> list[str]:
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
