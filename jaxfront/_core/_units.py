"""Sizes and times as summaries print them, to four digits."""


def format_nbytes(nbytes: int) -> str:
    """In the largest binary unit that it fills, as in "1.5 GiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_seconds(seconds: float) -> str:
    """In seconds, milliseconds or microseconds, as in "3.01 ms"."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.4g} {unit}"
