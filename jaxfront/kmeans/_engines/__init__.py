"""The implementations of KMeans's work on a chunk: finding nearest centroids, and adding rows up.

Labels are exact in all of them. A matrix product in low precision, the screen, gives a proven lower bound on
every distance. The centroids that it cannot rule out, a few a row, are measured in float64.

- `_interface`: what an engine must do.
- `_choice`: which engine runs.
- `cpu`: Numba kernels, which screen in int8 or float32.
- `xla`: the reference in plain JAX, which screens in float32.
- `pallas`: the reference's chunks and sums, with a GPU kernel that screens in float16.
"""

__all__: list[str] = []
