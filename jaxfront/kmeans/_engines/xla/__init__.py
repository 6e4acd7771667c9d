"""The reference engine, in plain JAX.

All but `_engine` and `_threads` hold pure functions, to be called under `jax.enable_x64(True)`. They work on
tiles of one fixed shape, and write sums over columns out pairwise, because XLA's own reductions change their
order with the number of rows and of cores.

- `_chunk`: rows on the device, and the loop over their tiles.
- `_points`: rows as float64 points, their lengths, and the ranges of their columns.
- `_screen`: lower bounds from a float32 product, which decide most labels.
- `_exact`: the labels that those leave in doubt, and all distances, in float64.
- `_sums`: the clusters' integer sums.
- `_gather`: each row's centroid, for the gradient of `assign`.
- `_engine`, `_threads`: the `Engine` that calls them.
"""

__all__: list[str] = []
