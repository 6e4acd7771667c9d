"""Reads one device's program, as HLO text, for what it computes, sends and holds. Nothing here knows a time.

`_parse` turns the text into a graph (`_graph`). On that graph, `_values` finds trip counts and offsets,
`_collectives` what is sent, `_kernels` what is computed, and `_memory` the peak. `_work` adds them up.
"""

__all__: list[str] = []
