"""A first search for few centroids or few columns, where the work around a product outweighs the product.

Each lane of a vector holds a row, so nothing is summed across lanes and no bound is stored. A row keeps only
its two least bounds. If the centroid of the least, measured in float64, is nearer than the other bound, the
row is decided. The few that are not go on to the screen.

`_packing` derives the bound and prepares the centroids, and `_kernel` is the search.
"""

__all__: list[str] = []
