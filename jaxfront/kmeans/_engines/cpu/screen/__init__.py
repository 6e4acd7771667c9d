"""The general search: a bound for each pair of a row and a centroid, and float64 for the few that survive.

`_bounds` derives the bound and computes it, `_packing` prepares the centroids, and `_kernel` is the search.
`_candidates` has its last stages, and `_scratch` what the stages share.
"""

__all__: list[str] = []
