"""The user's data as points to cluster: reading, checking, weighting and adding them up exactly.

A row is what the user's matrix holds. Its point is that row in float64, at length one under the cosine
metric. Rows travel in their working type: float32, or float64 where float32 would round them.

- `_source`: any matrix, as rows of the working type.
- `_rows`: rows as points, and the refusal of those that cannot be one.
- `_metric`: which metric a call uses, and how centroids remember theirs.
- `_weights`: how much each row counts.
- `_fixed_point`: sums that no order of addition can change.
"""

__all__: list[str] = []
