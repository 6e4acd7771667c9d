"""Sizes a cache from a trace of ids, with no rows and no table.

`_compare` has the public function. `_simulation` runs the table's own CPU kernels and policy on the trace, so
its counts are a table's, and `_optimum` gives Belady's bound.
"""

__all__: list[str] = []
