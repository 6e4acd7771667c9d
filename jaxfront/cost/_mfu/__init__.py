"""Model FLOPs utilisation (MFU): the FLOP/s that a model needs, over its devices' dense peak.

`flops` counts the numerator, `peaks` has the denominator, and `monitor` times a running step. `_utilization`
does the division for a run of which only the numbers are known.
"""

__all__: list[str] = []
