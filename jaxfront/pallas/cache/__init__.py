"""The embedding cache's kernels, and the layout that all its implementations share.

`_layout` defines the directory and its ops, and `_arithmetic` their hash and order of eviction. `_lookup` and
`_evict` are the kernels, which reach memory through `_lanes` and are started by `_launch`. They know an
eviction policy only as a `Scoring`.
"""

__all__: list[str] = []
