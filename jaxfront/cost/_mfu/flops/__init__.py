"""Counts the FLOPs of a function's matrix products, without running it.

`_trace` makes the function's jaxpr, and `_jaxpr` walks it. XLA's own `cost_analysis` would not do: it counts
a scan's body once, counts recomputation as work, and is per device. A new kind of product is one rule in
`_products`. `_transformer` is the usual formula, which needs no function.
"""

__all__: list[str] = []
