"""The results of the collective jobs, as a person reads them."""

from jaxfront._core._units import format_nbytes, format_seconds
from jaxfront._run._outcome import Results

ERRORS = ("interpolation_error", "extrapolation_error")


def profile_summary(results: Results) -> list[str]:
    curves = results["curves"]
    return [
        *(f"From  {origin}" for origin in dict.fromkeys(curve["origin"] for curve in curves) if origin),
        "",
        f"{'op':<15}{'devices':>8}{'per node':>10}{'points':>8}{'sizes':>22}  interpolation  extrapolation",
        *map(_curve_line, curves),
        f"{'median':<63}{_errors(results)}",
        "",
        "Mean errors on held-out sizes: every fifth, and those above an eighth of the largest.",
    ]


def _curve_line(curve: Results) -> str:
    sizes = f"{format_nbytes(curve['min_nbytes'])} to {format_nbytes(curve['max_nbytes'])}"
    return (
        f"{curve['op']:<15}{curve['devices']:>8}{curve['devices_per_node']:>10}{curve['points']:>8}"
        f"{sizes:>22}{_errors(curve)}"
    )


def _errors(row: Results) -> str:
    return "".join(f"{'-' if row[name] is None else format(row[name], '.1%'):>15}" for name in ERRORS)


def prediction_summary(results: Results) -> list[str]:
    group = "{op} on {devices} devices ({devices_per_node} per node)".format(**results)
    seconds, band = format_seconds(results["seconds"]), ""
    if results["low"] is not None:
        band = f"; band {format_seconds(results['low'])} to {format_seconds(results['high'])}"
    return [f"{group}, {format_nbytes(results['nbytes'])}: {seconds} ({results['source']}{band})"]
