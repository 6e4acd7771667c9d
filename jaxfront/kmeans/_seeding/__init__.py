"""Chooses the initial centroids.

Every random choice comes from a hash of the row's number, so chunks, threads and meshes change none.

- `_plus_plus`: greedy k-means++ in batches, and the step that then shrinks the seeds toward the mean.
- `_samples`: the rows for `init="random"`, for k-means++, and for `sample_rows=`.
- `_random`: the random numbers, and weighted sampling from them.
"""

__all__: list[str] = []
