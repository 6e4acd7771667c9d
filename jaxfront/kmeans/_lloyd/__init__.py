"""Lloyd's algorithm: label every row, move each centroid to the mean of its rows, and repeat.

A start is one seeding and the iterations that follow it. A step is a seeding or an iteration.

Sums are integers, so their order does not matter, and chunks, threads and meshes change no bit. On a mesh,
an iteration has one all-reduce of them, or two if it refills an empty cluster.

- `_problem`: the checked arguments of `fit`.
- `_starts`: runs each start until it stops, reports its steps, and keeps the best.
- `_iteration`: the two halves of an iteration.
- `_clusters`: each row's label, and each cluster's size and sum.
- `_empty_clusters`: refills a cluster that has lost all its rows.
- `_checkpoint`: the stored form of a fit, and its migration.
"""

__all__: list[str] = []
