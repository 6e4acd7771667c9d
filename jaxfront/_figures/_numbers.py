"""Numbers as a figure writes them: to three digits, and with no exponent."""

import math


def format_number(value: float) -> str:
    """As in "0.00123" or "12,345"."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def format_quantity(value: float, unit: str) -> str:
    """With a decimal prefix, as in "4.8 TB/s", or as in "1.5M" without a unit."""
    from matplotlib.ticker import EngFormatter

    return EngFormatter(unit, sep=" " if unit else "").format_data(float(f"{value:.3g}"))


def format_seconds(seconds: float) -> str:
    return format_quantity(seconds, "s") if seconds < 1 else f"{format_number(seconds)} s"


def format_count(count: float, unit: str = "") -> str:
    """With a binary prefix, as in "32 KiB", or as in "32Ki" without a unit."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    prefix = ("", "Ki", "Mi", "Gi", "Ti")[power]
    return f"{format_number(count / 1024**power)}{' ' if unit else ''}{prefix}{unit}"
