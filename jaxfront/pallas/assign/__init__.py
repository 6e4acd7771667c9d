"""KMeans's assignment kernel: each row's most promising centroids, with no matrix of all distances.

A block multiplies 128 float16 rows with tiles of 128 centroids, through a pipeline of 3 or 4 stages, and
ranks the products in registers. Two blocks share a multiprocessor, so that one ranks while the other
multiplies. A row leaves the kernel as 3 candidates and a lower bound on all its other distances.

- `_kernel`: `shortlist`, and the products by `wgmma` and by `mma`.
- `_plan`: the GPU to write for, and the depth of the pipeline that fits it.
- `_pipeline`: brings operands to shared memory ahead of their use.
- `_ranking`: each row's least bounds, and where they are.
"""

__all__: list[str] = []
