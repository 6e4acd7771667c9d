"""`jaxfront cluster`: fits KMeans to the rows of a file of any size, or labels them with given centroids.

`_input` opens the rows. `_weights` and `_centroids` read what goes with them, through `_side_files`, and line
it up with the rows. `_sources` recognises other runs' workdirs among these paths. `_work` fits or labels, and
`_log` records each of KMeans's steps.
"""

__all__: list[str] = []
