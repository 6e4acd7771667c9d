"""Throughput and MFU of a running loop.

`Throughput` takes a caller's own times and counts. `Monitor` finds them itself, in three parts: `_signatures`
counts each call's FLOPs, `_stopwatch` times laps of calls that run asynchronously, and `_history` keeps the
laps. Both classes get their metrics from `_rates`.
"""

__all__: list[str] = []
