"""`jaxfront cluster`: fits KMeans to the rows of a file of any size, or labels them with given centroids.

`_input` opens the rows and what goes beside them, `_sources` takes those from other runs' workdirs, and
`_matching` lines them up. `_work` fits or labels, and `_log` records each of KMeans's steps.
"""

__all__: list[str] = []
