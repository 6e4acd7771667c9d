"""The engine of Numba kernels, for `implementation="cpu"`.

A label is always that of measuring every centroid in float64. The time is saved by not measuring those that a
proven bound rules out. A row meets up to three such bounds, the cheapest first:

1. `_hamerly`: the bound from the row's previous search, less the distance that the centroids have moved.
2. `prefilter/`: the row's two least bounds from a matrix product. It runs only for few centroids or columns.
3. `screen/`: a bound for each centroid, from a matrix product in int8 or float32. A few a row survive it.

`_search` chooses among these, and `_workers` shares the rows among the threads. `_points` has the float64
distance, `_products` the matrix product's inner loop, and `_sums` the clusters' fixed-point sums.

The engine's `kernel` names the screen's product:

- `vnni`: int8, summed in 32 bits, on x86 with AVX-512 VNNI or AVX-VNNI.
- `avx2`: int8, summed in 16 bits, on other x86 with AVX2 or AVX-512.
- `portable`: float32, on any other CPU, for 16 columns or fewer, and under `NUMBA_CPU_NAME=generic`.
- `vnni+portable`, `avx2+portable`: int8, and then float32 for the rows for which int8 was too coarse.

A kernel takes named tuples of arrays. In its stages the same tuples hold pointers: see `_numba._pointers`.
"""

__all__: list[str] = []
