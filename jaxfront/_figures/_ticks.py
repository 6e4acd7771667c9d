"""Axes whose ticks are few enough not to touch, and are written in their units."""

import math
from collections.abc import Callable, Sequence
from typing import Any

Writer = Callable[[float], str]


def _scaled(value: float, base: int, units: Sequence[str], first_power: int = 0) -> str:
    power = math.floor(math.log(abs(value), base) + 1e-9) if value else 0
    power = min(max(power, first_power), first_power + len(units) - 1)
    return number(value / base**power) + units[power - first_power]


def number(value: float) -> str:
    """To three digits, and with no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def count(value: float) -> str:
    return _scaled(value, 1000, ["", "k", "M", "G", "T"])


def binary_count(value: float) -> str:
    return _scaled(value, 1024, ["", "Ki", "Mi", "Gi", "Ti"])


def nbytes(value: float) -> str:
    return _scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def seconds(value: float) -> str:
    return _scaled(value, 1000, [" ns", " µs", " ms", " s"], -3)


def rate(value: float, unit: str) -> str:
    return _scaled(value, 1000, [f" {prefix}{unit}/s" for prefix in ("", *"kMGTPE")])


def linear(axis: Any, write: Writer | None = None, *, most: int = 5, whole: bool = False) -> None:
    from matplotlib import ticker

    axis.set_major_locator(ticker.MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1))
    axis.set_major_formatter(
        ticker.FuncFormatter(lambda value, _: write(value) if write else f"{value + 0:,.10g}")
    )


def logarithmic(axis: Any, low: float, high: float, write: Writer, *, base: int = 10, most: int = 6) -> None:
    """Spans `low` to `high`, and widens that until it holds two powers of `base`."""
    first, last = math.log(low, base), math.log(high, base)
    if math.floor(last + 1e-9) - math.ceil(first - 1e-9) < 1:
        first, last = math.floor(first), math.ceil(last)
        first, last = (first - 1, last + 1) if first == last else (first, last)
    margin = 0.04 * (last - first)
    powers = range(math.ceil(first - margin), math.floor(last + margin) + 1)
    stride = -(-len(powers) // most)
    if base == 2 and stride > 2:  # So that 1 Ki and 1 Mi are among them.
        stride = next(each for each in (5, 10, 20, stride) if each >= stride)
    ticks = [float(base) ** power for power in powers if power % stride == 0]
    name = axis.axis_name
    axis.axes.set(**{f"{name}scale": "log"})
    axis.set_ticks(ticks, [write(tick) for tick in ticks])
    tenths = [step * 10.0**power for power in range(powers.start - 1, powers.stop) for step in range(2, 10)]
    axis.set_ticks(tenths if base == 10 and stride == 1 else [], minor=True)
    axis.set_minor_formatter("")
    axis.axes.set(**{f"{name}lim": (base ** (first - margin), base ** (last + margin))})
